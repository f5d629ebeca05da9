//! Reductions through a user's callback.

use fastrand::Rng;
use tutti_component::{Datatype, ReduceOp, Status, UserReduce};

use crate::{Case, open};

/// Neither commutative nor associative, so that any other order shows.
fn mix(left: u8, right: u8) -> u8 {
    left.wrapping_mul(3).wrapping_sub(right)
}

/// Its context is the element size. It refuses operands that it is not promised to cope with.
unsafe extern "C" fn combine(
    size: usize,
    dst: *mut u8,
    left: *const u8,
    right: *const u8,
    count: usize,
) -> i32 {
    let alignment = 1 << size.trailing_zeros().min(6);
    if right == dst || !(dst.addr() | left.addr() | right.addr()).is_multiple_of(alignment) {
        return -3;
    }
    for at in 0..count * size {
        // SAFETY: each operand holds `count` elements.
        unsafe { *dst.add(at) = mix(*left.add(at), *right.add(at)) }
    }
    0
}

fn datatype(size: usize) -> Datatype {
    Datatype::Generic { size, reduce: Some(UserReduce { combine, context: size }) }
}

#[test]
fn sources_fold_in_order_whichever_is_the_output() {
    let (executor, mut random) = (open("auto"), Rng::with_seed(6));
    for (size, count) in [(1, 0), (3, 1), (24, 2000), (64, 257), (16 << 10, 3), (2 << 20, 2)] {
        for sources in [2, 4] {
            let mut inputs = vec![vec![0; size * count]; sources];
            inputs.iter_mut().for_each(|input| random.fill(input));
            let column = |at: usize| inputs.iter().map(|input| input[at]).reduce(mix).unwrap();
            let expected: Vec<u8> = (0..size * count).map(column).collect();
            for in_place in (0..sources).map(Some).chain([None]) {
                let case = Case { in_place, divisor: 4, ..Case::new(datatype(size), ReduceOp::Avg) };
                assert!(case.run(&*executor, &inputs).unwrap() == expected, "{sources} sources, {case:?}");
            }
        }
    }
}

#[test]
fn a_failing_callback_is_an_error() {
    let misaligned = Case { misalignments: vec![1], ..Case::new(datatype(8), ReduceOp::Sum) };
    let error = misaligned.run(&*open("auto"), &[vec![0; 8], vec![0; 8]]).unwrap_err();
    assert_eq!(error.status(), Status::Failed);
    assert!(error.message().ends_with("returned status -3"), "{error}");
}
