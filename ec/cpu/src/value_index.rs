//! `maxloc` and `minloc` on pairs of a value and an index.

use std::cmp::Ordering;

use tutti_component::{ReduceOp, Scalar, UserReduce};

/// MPI's pair types, such as `MPI_DOUBLE_INT`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Pair<T> {
    value: T,
    index: i32,
}

/// The kernel of `op` on pairs whose value is of type `value`, if there is one.
pub(crate) fn kernel(value: Scalar, op: ReduceOp) -> Option<UserReduce> {
    match value {
        Scalar::Int16 => kernel_of::<i16>(op),
        Scalar::Int32 => kernel_of::<i32>(op),
        Scalar::Int64 => kernel_of::<i64>(op),
        Scalar::Float32 => kernel_of::<f32>(op),
        Scalar::Float64 => kernel_of::<f64>(op),
        _ => None,
    }
}

fn kernel_of<T: Copy + PartialOrd>(op: ReduceOp) -> Option<UserReduce> {
    match op {
        ReduceOp::Maxloc => Some(UserReduce { combine: combine::<T, true>, context: 0 }),
        ReduceOp::Minloc => Some(UserReduce { combine: combine::<T, false>, context: 0 }),
        _ => None,
    }
}

/// A NaN beats any number, as in `max` and `min`, and a tie goes to the lower index.
#[inline(always)]
fn beats<T: PartialOrd, const IS_MAX: bool>(pair: Pair<T>, other: Pair<T>) -> bool {
    let is_nan = |value: &T| value.partial_cmp(value).is_none();
    let by_value = match pair.value.partial_cmp(&other.value) {
        Some(order) if IS_MAX => order,
        Some(order) => order.reverse(),
        None => is_nan(&pair.value).cmp(&is_nan(&other.value)),
    };
    by_value.then(other.index.cmp(&pair.index)) == Ordering::Greater
}

/// # Safety
/// Each pointer has `count` pairs behind it, at any alignment. `dst` may be `left`.
unsafe extern "C" fn combine<T: Copy + PartialOrd, const IS_MAX: bool>(
    _: usize,
    dst: *mut u8,
    left: *const u8,
    right: *const u8,
    count: usize,
) -> i32 {
    for offset in (0..count).map(|index| index * size_of::<Pair<T>>()) {
        // SAFETY: the pair is inside all three, and any bits are a valid value and index. The winner is
        // copied as bytes, because a copy of a `Pair` would leave its padding undefined.
        unsafe {
            let [left, right] = [left.add(offset), right.add(offset)];
            let read = |pair: *const u8| pair.cast::<Pair<T>>().read_unaligned();
            let winner = if beats::<T, IS_MAX>(read(right), read(left)) { right } else { left };
            winner.copy_to(dst.add(offset), size_of::<Pair<T>>());
        }
    }
    0
}
