//! What each reduction gives, worked out one element at a time in the plainest way.

use half::{bf16, f16};
use tutti_component::ReduceOp::{self, *};
use tutti_component::Scalar::{self, *};

use crate::long_double;

pub fn reduce(scalar: Scalar, op: ReduceOp, divisor: u32, inputs: &[Vec<u8>]) -> Vec<u8> {
    let divisor = if op == Avg { divisor } else { 1 };
    let mut result = Vec::new();
    for at in (0..inputs[0].len()).step_by(scalar.size()) {
        let column: Vec<&[u8]> = inputs.iter().map(|input| &input[at..at + scalar.size()]).collect();
        result.extend(element(scalar, op, divisor, &column));
    }
    result
}

fn element(scalar: Scalar, op: ReduceOp, divisor: u32, column: &[&[u8]]) -> Vec<u8> {
    macro_rules! read {
        ($type:ty, $bytes:expr) => {
            <$type>::from_le_bytes($bytes.try_into().unwrap())
        };
    }
    macro_rules! write {
        ($type:ty, $value:expr) => {
            if $value.is_nan() { <$type>::NAN } else { $value }.to_le_bytes().to_vec()
        };
    }
    macro_rules! real {
        ($type:ty, $wide:ty, $round:expr) => {{
            // An average of bfloat16 has more range than `f32`.
            let scale: $wide = if (scalar, op) == (Bfloat16, Avg) { 1.0 / 65536.0 } else { 1.0 };
            let values = column.iter().map(|&bytes| <$wide>::from(read!($type, bytes)) * scale);
            let result = values.reduce(|a, b| match op {
                Sum | Avg => a + b,
                Prod => a * b,
                _ if a.is_nan() || b.is_nan() => <$wide>::NAN,
                Max => std::cmp::max_by(a, b, <$wide>::total_cmp),
                _ => std::cmp::min_by(a, b, <$wide>::total_cmp),
            });
            let rounded: $type = $round(result.unwrap() / (divisor as $wide * scale));
            write!($type, rounded)
        }};
    }
    macro_rules! complex {
        ($type:ty) => {{
            let halves = column.iter().map(|bytes| bytes.split_at(size_of::<$type>()));
            let values = halves.map(|(re, im)| (read!($type, re), read!($type, im)));
            let result =
                values.reduce(
                    |(a, b), (c, d)| if op == Prod { (a * c - b * d, a * d + b * c) } else { (a + c, b + d) },
                );
            let (re, im) = result.unwrap();
            let (re, im) = (re / divisor as $type, im / divisor as $type);
            [write!($type, re), write!($type, im)].concat()
        }};
    }
    match scalar {
        Float16 => real!(f16, f32, f16::from_f32),
        Bfloat16 => real!(bf16, f32, bf16::from_f32),
        Float32 => real!(f32, f32, f32::from),
        Float64 => real!(f64, f64, f64::from),
        Float32Complex => complex!(f32),
        Float64Complex => complex!(f64),
        Float128 | Float128Complex => long_double::reduce(op, divisor, column),
        _ => integer(matches!(scalar, Int8 | Int16 | Int32 | Int64 | Int128), op, divisor, column),
    }
}

fn integer(is_signed: bool, op: ReduceOp, divisor: u32, column: &[&[u8]]) -> Vec<u8> {
    let size = column[0].len();
    let extend = |bytes: &[u8]| {
        let mut wide = [if is_signed && bytes[size - 1] >= 0x80 { 0xff } else { 0 }; 16];
        wide[..size].copy_from_slice(&bytes[..size]);
        u128::from_le_bytes(wide)
    };
    let is_less = |a: u128, b: u128| if is_signed { (a as i128) < b as i128 } else { a < b };
    let result = column.iter().map(|bytes| extend(bytes)).reduce(|a, b| match op {
        Sum | Avg => a.wrapping_add(b),
        Prod => a.wrapping_mul(b),
        Max if is_less(a, b) => b,
        Min if is_less(b, a) => b,
        Max | Min => a,
        Land => (a != 0 && b != 0).into(),
        Lor => (a != 0 || b != 0).into(),
        Lxor => ((a != 0) != (b != 0)).into(),
        Band => a & b,
        Bor => a | b,
        Bxor => a ^ b,
        Maxloc | Minloc => unreachable!("{op} is not defined on numbers"),
    });
    let wrapped = extend(&result.unwrap().to_le_bytes());
    let quotient =
        if is_signed { (wrapped as i128 / divisor as i128) as u128 } else { wrapped / divisor as u128 };
    quotient.to_le_bytes()[..size].to_vec()
}
