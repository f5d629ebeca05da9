//! The element types. Everything else in `perf` handles bytes.

use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut};
use tutti::{Element, InPlace, Input, Team, bf16, f16};
use tutti_component::{CollType::*, ReduceOp, Scalar};

use super::Case;

/// A collective to run some times over.
pub struct Runs<'a> {
    pub team: &'a Team,
    pub case: &'a Case,
    /// The counts of a v-collective.
    pub counts: &'a [usize],
    pub times: u32,
}

/// Runs from an input, or else in place, into an output.
type Runner = fn(&Runs<'_>, Option<&[u8]>, &mut [u8]) -> tutti::Result<()>;

pub struct Number {
    /// Its name in nccl-tests.
    pub name: &'static str,
    pub scalar: Scalar,
    /// It holds every whole number from 0 to this.
    pub exact_to: u32,
    /// Appends a quotient, wrapped or rounded to the type.
    pub push: fn(i128, u32, &mut Vec<u8>),
    pub run: Runner,
}

macro_rules! integer {
    ($type:ty, $name:literal, $scalar:ident) => {
        Number {
            name: $name,
            scalar: Scalar::$scalar,
            exact_to: if size_of::<$type>() < 4 { <$type>::MAX as u32 } else { i32::MAX as u32 },
            push: |value, divisor, bytes| {
                bytes.extend(((value / i128::from(divisor)) as $type).to_ne_bytes())
            },
            run: run::<$type>,
        }
    };
}

macro_rules! float {
    ($type:ty, $name:literal, $scalar:ident, $exact_bits:literal, $narrow:expr) => {
        Number {
            name: $name,
            scalar: Scalar::$scalar,
            exact_to: 1 << $exact_bits,
            push: |value, divisor, bytes| bytes.extend(bytes_of(&$narrow(value as f64 / f64::from(divisor)))),
            run: run::<$type>,
        }
    };
}

pub const NUMBERS: &[Number] = &[
    integer!(i8, "int8", Int8),
    integer!(u8, "uint8", Uint8),
    integer!(i16, "int16", Int16),
    integer!(u16, "uint16", Uint16),
    integer!(i32, "int32", Int32),
    integer!(u32, "uint32", Uint32),
    integer!(i64, "int64", Int64),
    integer!(u64, "uint64", Uint64),
    integer!(i128, "int128", Int128),
    integer!(u128, "uint128", Uint128),
    float!(f16, "half", Float16, 11, f16::from_f64),
    float!(f32, "float", Float32, 24, |wide| wide as f32),
    float!(f64, "double", Float64, 30, f64::from),
    float!(bf16, "bfloat16", Bfloat16, 8, bf16::from_f64),
];

fn run<T: Element + Pod>(runs: &Runs<'_>, input: Option<&[u8]>, output: &mut [u8]) -> tutti::Result<()> {
    match input {
        Some(input) => repeat(runs, cast_slice::<_, T>(input), cast_slice_mut::<_, T>(output)),
        None => repeat(runs, InPlace, cast_slice_mut::<_, T>(output)),
    }
}

fn repeat<T: Element>(runs: &Runs<'_>, input: impl Input<T> + Copy, output: &mut [T]) -> tutti::Result<()> {
    let Runs { team, case, counts, times } = *runs;
    let (op, root) = (case.op.unwrap_or(ReduceOp::Sum), case.root.unwrap_or(0));
    (0..times).try_for_each(|_| {
        let output = &mut *output;
        let call = match case.kind {
            Barrier => return team.barrier().run(),
            Fanin => return team.fanin(root).run(),
            Fanout => return team.fanout(root).run(),
            Bcast => return team.bcast(output, root).run(),
            Allgather => team.allgather(input, output),
            Allgatherv => team.allgatherv(input, output, counts),
            Allreduce => team.allreduce(input, output, op),
            Alltoall => team.alltoall(input, output),
            Alltoallv => team.alltoallv(input, counts, output, counts),
            Gather => team.gather(input, output, root),
            Gatherv => team.gatherv(input, output, counts, root),
            Reduce => team.reduce(input, output, op, root),
            ReduceScatter => team.reduce_scatter(input, output, op),
            ReduceScatterv => team.reduce_scatterv(input, counts, output, op),
            Scatter => team.scatter(input, output, root),
            Scatterv => team.scatterv(input, counts, output, root),
        };
        call.run()
    })
}
