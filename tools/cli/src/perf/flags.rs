//! nccl-tests' flags, and the cases that they ask for.

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use strum::VariantArray;
use tutti::ReduceOp;
use tutti_component::CollType;

use super::number::{NUMBERS, Number};
use super::{Case, layout};
use crate::run::MAX_LOCAL_RANKS;
use crate::words;

const MAX_ROWS: usize = 1_000_000;

/// Times a collective over a range of sizes, checks its results, and prints nccl-tests' table.
#[derive(Args)]
pub struct Flags {
    /// allreduce, allgather, bcast, barrier or any other collective.
    #[arg(value_parser = words::collective)]
    pub collective: CollType,
    /// The ranks to start on this host [default: the launcher's job, or else 2].
    #[arg(long, value_parser = value_parser!(u32).range(1..=MAX_LOCAL_RANKS))]
    pub ranks: Option<u32>,
    /// Leave those ranks free to run on any core.
    #[arg(long)]
    pub no_bind: bool,
    /// The first size.
    #[arg(short = 'b', long, default_value = "32M", value_parser = words::size)]
    pub minbytes: usize,
    /// The last size.
    #[arg(short = 'e', long, default_value = "32M", value_parser = words::size)]
    pub maxbytes: usize,
    /// What each step adds to the size.
    #[arg(short = 'i', long, default_value = "1M", value_parser = words::size)]
    pub stepbytes: usize,
    /// If above 1, what each step multiplies the size by instead.
    #[arg(short = 'f', long, default_value_t = 1)]
    pub stepfactor: usize,
    /// Timed runs of each case.
    #[arg(short = 'n', long, default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    pub iters: u32,
    /// Untimed runs before them.
    #[arg(short = 'w', long = "warmup_iters", default_value_t = 1)]
    pub warmup_iters: u32,
    /// Checked runs of each case; 0 checks nothing.
    #[arg(short = 'c', long, default_value_t = 1)]
    pub check: u32,
    /// int8, uint8 and so on to 128 bits, half, bfloat16, float, double, or all.
    #[arg(short = 'd', long, default_value = "float", value_parser = numbers)]
    datatype: &'static [Number],
    /// sum, prod, max, min, avg, land, lor, lxor, band, bor, bxor, or all.
    #[arg(short = 'o', long, default_value = "sum", value_parser = ops)]
    op: &'static [ReduceOp],
    /// The root; -1 runs each rank as the root.
    #[arg(short = 'r', long, default_value_t = 0, allow_negative_numbers = true)]
    #[arg(value_parser = value_parser!(i32).range(-1..))]
    root: i32,
}

fn numbers(text: &str) -> Result<&'static [Number], String> {
    let is_named =
        |number: &Number| text.eq_ignore_ascii_case(number.name) || text.parse() == Ok(number.scalar);
    let names = || words::listed(NUMBERS.iter().map(|number| number.name));
    one_or_all(NUMBERS, text, is_named).ok_or_else(|| format!("the types are {}, and all", names()))
}

fn ops(text: &str) -> Result<&'static [ReduceOp], String> {
    let found = one_or_all(ReduceOp::VARIANTS, text, |&op| text.parse() == Ok(op));
    found.ok_or_else(|| format!("the operations are {}, and all", words::listed(ReduceOp::VARIANTS)))
}

fn one_or_all<T>(all: &'static [T], text: &str, is_named: impl Fn(&T) -> bool) -> Option<&'static [T]> {
    if text == "all" { Some(all) } else { all.iter().find(|item| is_named(item)).map(std::slice::from_ref) }
}

impl Flags {
    /// Every case, with the size changing fastest.
    pub(super) fn cases(&self, ranks: usize) -> Result<Vec<Case>> {
        let kind = self.collective;
        let roots: Vec<_> = match usize::try_from(self.root) {
            _ if !kind.is_rooted() => vec![None],
            Ok(root) => vec![Some(root)],
            Err(_) => (0..ranks).map(Some).collect(),
        };
        ensure!(roots[0] < Some(ranks), "root {} is outside a job of {ranks} ranks", self.root);
        if kind.is_signal() {
            let case = |root| Case { kind, number: &NUMBERS[0], op: None, root, count: 0 };
            return Ok(roots.into_iter().map(case).collect());
        }
        ensure!(self.minbytes <= self.maxbytes, "-b {} is above -e {}", self.minbytes, self.maxbytes);
        let mut cases = Vec::new();
        for number in self.datatype {
            let ops = self.op.iter().filter(|&&op| number.scalar.supports(op)).map(|&op| Some(op));
            for op in if kind.reduces() { ops.collect() } else { vec![None] } {
                for (&root, bytes) in
                    roots.iter().flat_map(|root| self.sizes().map(move |bytes| (root, bytes)))
                {
                    ensure!(cases.len() < MAX_ROWS, "that makes over {MAX_ROWS} rows; raise -i or use -f");
                    let count = layout::count(kind, bytes, number.scalar.size(), ranks);
                    cases.push(Case { kind, number, op, root, count });
                }
            }
        }
        ensure!(!cases.is_empty(), "operation {} is not defined on {}", self.op[0], self.datatype[0].name);
        Ok(cases)
    }

    fn sizes(&self) -> impl Iterator<Item = usize> {
        let next = |&bytes: &usize| match self.stepfactor {
            0 | 1 => bytes.checked_add(self.stepbytes),
            factor => Some(bytes.checked_mul(factor)?.max(1)),
        };
        let rising = std::iter::successors(Some(self.minbytes), move |bytes| {
            next(bytes).filter(|_| *bytes < self.maxbytes)
        });
        rising.take_while(|&bytes| bytes <= self.maxbytes)
    }
}
