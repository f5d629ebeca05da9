//! Reductions of the predefined types.

use std::sync::{Arc, LazyLock};

use fastrand::Rng;
use half::{bf16, f16};
use strum::VariantArray;
use tutti_component::Scalar::{self, *};
use tutti_component::{Executor, ReduceOp, Store};

use crate::{Case, executors, long_double, reference};

static EXECUTORS: LazyLock<Vec<(&str, Arc<dyn Executor>)>> = LazyLock::new(executors);

fn every_operation() -> impl Iterator<Item = (Scalar, ReduceOp)> {
    let pairs =
        Scalar::VARIANTS.iter().flat_map(|&scalar| ReduceOp::VARIANTS.iter().map(move |&op| (scalar, op)));
    pairs.filter(|&(scalar, op)| scalar.supports(op))
}

/// One element. If `is_wild`, it is often an edge case or arbitrary bits.
fn element(random: &mut Rng, scalar: Scalar, is_wild: bool) -> Vec<u8> {
    let size = scalar.size();
    let mut twice = |part| [element(random, part, is_wild), element(random, part, is_wild)].concat();
    match scalar {
        Float32Complex => return twice(Float32),
        Float64Complex => return twice(Float64),
        Float128Complex => return twice(Float128),
        _ => {}
    }
    let bits = |value: u128| value.to_le_bytes()[..size].to_vec();
    let is_edge = is_wild && random.bool();
    if is_wild && random.u8(..4) == 0 {
        return bits(random.u128(..));
    }
    if scalar.is_integer() {
        let edges = [0, 0, 1, u128::MAX, 1 << (8 * size - 1), 1 << random.usize(..8 * size)];
        // Odd numbers keep a long product from reaching zero.
        return bits(if is_edge { random.choice(edges).unwrap() } else { random.u128(..) | 1 });
    }
    let edges = [0.0, 0.0, 0.0, f64::INFINITY, f64::NAN, 6e-8, 1e-40, 1e-310, 65504.0, 3e38, 1e308];
    let magnitude = if is_edge { random.choice(edges).unwrap() } else { (random.f64() - 0.5).exp2() };
    let value = if random.bool() { magnitude } else { -magnitude };
    match scalar {
        Float16 => f16::from_f64(value).to_le_bytes().to_vec(),
        Bfloat16 => bf16::from_f64(value).to_le_bytes().to_vec(),
        Float32 => (value as f32).to_le_bytes().to_vec(),
        Float64 => value.to_le_bytes().to_vec(),
        _ => {
            let mut bytes = long_double::quotient(value, 1.1);
            if cfg!(target_arch = "x86_64") {
                random.fill(&mut bytes[10..]);
            }
            bytes
        }
    }
}

fn inputs(random: &mut Rng, scalar: Scalar, sources: usize, count: usize, is_wild: bool) -> Vec<Vec<u8>> {
    (0..sources).map(|_| (0..count).flat_map(|_| element(random, scalar, is_wild)).collect()).collect()
}

fn random_case(random: &mut Rng, scalar: Scalar, op: ReduceOp, sources: usize) -> Case {
    let step = random.choice([1, scalar.size(), 64]).unwrap();
    Case {
        divisor: random.choice([1, 3, sources as u32, 1000, u32::MAX]).unwrap(),
        store: if random.bool() { Store::Cached } else { Store::Streaming },
        in_place: random.bool().then(|| random.usize(..sources)),
        misalignments: (0..5).map(|_| random.usize(..64) * step % 64).collect(),
        ..Case::new(scalar, op)
    }
}

fn expect(case: &Case, inputs: &[Vec<u8>], expected: &[u8]) {
    for (isa, executor) in EXECUTORS.iter() {
        let result = case.run(&**executor, inputs).unwrap();
        let size = case.datatype.size();
        for (index, (got, wanted)) in result.chunks(size).zip(expected.chunks(size)).enumerate() {
            let operands =
                || inputs.iter().take(9).map(|input| &input[index * size..][..size]).collect::<Vec<_>>();
            let count = result.len() / size;
            assert_eq!(got, wanted, "{isa}, element {index} of {count}, {case:?}, from {:02x?}", operands());
        }
    }
}

fn check(case: &Case, inputs: &[Vec<u8>]) {
    expect(case, inputs, &reference::reduce(case.datatype.scalar().unwrap(), case.op, case.divisor, inputs));
}

#[test]
fn every_operation_matches_the_reference() {
    let mut random = Rng::with_seed(2);
    for (scalar, op) in every_operation() {
        for round in 0..40 {
            let sources = random.choice([2, 2, 3, 4, 5, 8, 11]).unwrap();
            let count = random.usize(..[600, 1500, 1500, 9000][round % 4]) / scalar.size();
            let inputs = inputs(&mut random, scalar, sources, count, round % 3 > 0);
            check(&random_case(&mut random, scalar, op, sources), &inputs);
        }
    }
}

#[test]
fn every_short_length_matches_the_reference() {
    let mut random = Rng::with_seed(3);
    for (scalar, op) in every_operation() {
        for count in 0..=160 / scalar.size() {
            let inputs = inputs(&mut random, scalar, 3, count, true);
            check(&random_case(&mut random, scalar, op, 3), &inputs);
        }
    }
}

#[test]
fn thousands_of_sources_fold_in_order() {
    let mut random = Rng::with_seed(4);
    for scalar in [Int8, Uint64, Int128, Float16, Bfloat16, Float32, Float64Complex, Float128] {
        let inputs = inputs(&mut random, scalar, 3000, 700 / scalar.size(), false);
        for op in [ReduceOp::Sum, ReduceOp::Prod, ReduceOp::Avg] {
            check(&random_case(&mut random, scalar, op, inputs.len()), &inputs);
        }
    }
}

#[test]
fn every_16_bit_float_converts_and_rounds_like_the_reference() {
    let mut random = Rng::with_seed(5);
    let all: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    for scalar in [Float16, Bfloat16] {
        // Halving the sum of neighbours lands on every tie.
        let next = all.iter().cycle().skip(2).take(all.len()).copied().collect();
        check(&Case { divisor: 2, ..Case::new(scalar, ReduceOp::Avg) }, &[all.clone(), next]);
        for op in [ReduceOp::Sum, ReduceOp::Prod, ReduceOp::Max] {
            check(&Case::new(scalar, op), &[all.clone(), all.iter().map(|_| random.u8(..)).collect()]);
        }
    }
}

/// Checks that `operands` give `expected`, both alone and repeated to fill many vectors.
fn known<const SIZE: usize>(case: Case, operands: &[[u8; SIZE]], expected: [u8; SIZE]) {
    for count in [1, 333] {
        let inputs: Vec<_> = operands.iter().map(|operand| operand.repeat(count)).collect();
        expect(&case, &inputs, &expected.repeat(count));
    }
}

#[test]
fn narrow_floats_are_rounded_once() {
    let half = |value| f16::from_f32(value).to_le_bytes();
    let brain = |value| bf16::from_f32(value).to_le_bytes();
    // Rounding after each addition would lose both ones, and overflow before the division.
    known(Case::new(Float16, ReduceOp::Sum), &[2048.0, 1.0, 1.0].map(half), half(2050.0));
    known(Case::new(Bfloat16, ReduceOp::Sum), &[256.0, 1.0, 1.0].map(brain), brain(258.0));
    known(Case { divisor: 3, ..Case::new(Float16, ReduceOp::Avg) }, &[half(65504.0); 3], half(65504.0));
    for value in [bf16::MAX, bf16::MIN_POSITIVE_SUBNORMAL].map(bf16::to_le_bytes) {
        known(Case { divisor: 3, ..Case::new(Bfloat16, ReduceOp::Avg) }, &[value; 3], value);
    }
}

#[test]
fn an_integer_average_divides_the_wrapped_sum_towards_zero() {
    let average = Case { divisor: 2, ..Case::new(Int8, ReduceOp::Avg) };
    known(average, &[100, 101].map(i8::to_le_bytes), (-27_i8).to_le_bytes());
}

#[test]
fn max_and_min_order_zeros_and_keep_one_nan() {
    let nan = f32::from_bits(0x7fc0_0000);
    let odd_nan = f32::from_bits(0xff80_0123);
    for (a, b, max, min) in [(0.0, -0.0, 0.0, -0.0), (odd_nan, 1.0, nan, nan)] {
        for operands in [[a, b], [b, a]] {
            known(Case::new(Float32, ReduceOp::Max), &operands.map(f32::to_le_bytes), max.to_le_bytes());
            known(Case::new(Float32, ReduceOp::Min), &operands.map(f32::to_le_bytes), min.to_le_bytes());
        }
    }
}
