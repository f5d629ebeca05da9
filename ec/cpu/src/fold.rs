//! The operations on types that fit a SIMD lane, written once for every instruction set.
//!
//! Everything here is inlined by force, and uses no closure, because only the kernel that it
//! ends up in is compiled for the instruction set.

use std::marker::PhantomData;

use crate::vector::Vector;

/// An operation, applied to every lane of a vector.
pub(crate) trait Fold {
    /// A partial result.
    type Partial<V: Vector>: Copy;

    /// A vector of one source as a partial result.
    fn lift<V: Vector>(source: V) -> Self::Partial<V>;

    fn combine<V: Vector>(left: Self::Partial<V>, right: Self::Partial<V>) -> Self::Partial<V>;

    /// The vector to store. Only a sum of floats looks at `divisor`.
    fn finish<V: Vector>(partial: Self::Partial<V>, divisor: u32) -> V;
}

/// Implements a [`Fold`] whose partial result is one vector. `$x` is the operand of each step.
macro_rules! fold {
    ($fold:ty, |$x:ident, $right:ident, $divisor:tt| $lift:expr, $combine:expr, $finish:expr) => {
        impl Fold for $fold {
            type Partial<V: Vector> = V;

            #[inline(always)]
            fn lift<V: Vector>($x: V) -> V {
                $lift
            }

            #[inline(always)]
            fn combine<V: Vector>($x: V, $right: V) -> V {
                $combine
            }

            #[inline(always)]
            fn finish<V: Vector>($x: V, $divisor: u32) -> V {
                $finish
            }
        }
    };
    ($fold:ty, $method:ident) => {
        fold!($fold, |x, y, _| x, x.$method(y), x);
    };
}

pub(crate) struct And;
pub(crate) struct Or;
pub(crate) struct Xor;

fold!(And, and);
fold!(Or, or);
fold!(Xor, xor);

pub(crate) struct Add<T>(PhantomData<T>);
pub(crate) struct Multiply<T>(PhantomData<T>);
pub(crate) struct Greatest<T>(PhantomData<T>);
pub(crate) struct Least<T>(PhantomData<T>);
pub(crate) struct All<T>(PhantomData<T>);
pub(crate) struct Any<T>(PhantomData<T>);
pub(crate) struct Odd<T>(PhantomData<T>);

macro_rules! unsigned {
    ($lane:ty, $add:ident, $multiply:ident, $max:ident, $min:ident) => {
        fold!(Add<$lane>, $add);
        fold!(Multiply<$lane>, $multiply);
        fold!(Greatest<$lane>, $max);
        fold!(Least<$lane>, $min);
        // The truth of an unsigned number is the lesser of it and 1.
        fold!(All<$lane>, |x, y, _| x, x.$min(y), x.$min(x.splat::<$lane>(1)));
        fold!(Any<$lane>, |x, y, _| x, x.or(y), x.$min(x.splat::<$lane>(1)));
        fold!(Odd<$lane>, |x, y, _| x.$min(x.splat::<$lane>(1)), x.xor(y), x);
    };
}

unsigned!(u8, add_u8, mul_u8, max_u8, min_u8);
unsigned!(u16, add_u16, mul_u16, max_u16, min_u16);
unsigned!(u32, add_u32, mul_u32, max_u32, min_u32);
unsigned!(u64, add_u64, mul_u64, max_u64, min_u64);

fold!(Greatest<i8>, max_i8);
fold!(Greatest<i16>, max_i16);
fold!(Greatest<i32>, max_i32);
fold!(Greatest<i64>, max_i64);
fold!(Least<i8>, min_i8);
fold!(Least<i16>, min_i16);
fold!(Least<i32>, min_i32);
fold!(Least<i64>, min_i64);

pub(crate) struct FloatAdd<T>(PhantomData<T>);
pub(crate) struct FloatMultiply<T>(PhantomData<T>);
pub(crate) struct FloatGreatest<T>(PhantomData<T>);
pub(crate) struct FloatLeast<T>(PhantomData<T>);

/// The NaNs that results hold. Processors differ in which NaN their arithmetic gives.
pub(crate) const NAN_F32: f32 = f32::from_bits(0x7fc0 << 16);
pub(crate) const NAN_F64: f64 = f64::from_bits(0x7ff8 << 48);

macro_rules! float {
    ($lane:ty, $nan:ident, $add:ident, $multiply:ident, $divide:ident, $min:ident, $nan_to:ident) => {
        fold!(FloatAdd<$lane>, |x, y, divisor| x, x.$add(y), {
            let quotient = if divisor == 1 { x } else { x.$divide(x.splat(divisor as $lane)) };
            quotient.$nan_to(x.splat($nan))
        });
        fold!(FloatMultiply<$lane>, |x, y, _| x, x.$multiply(y), x.$nan_to(x.splat($nan)));
        fold!(FloatLeast<$lane>, |x, y, _| x, x.$min(y), x.$nan_to(x.splat($nan)));
        // The greatest is the negated least of the negated values.
        fold!(
            FloatGreatest<$lane>,
            |x, y, _| x.xor(x.splat::<$lane>(-0.0)),
            x.$min(y),
            x.xor(x.splat::<$lane>(-0.0)).$nan_to(x.splat($nan))
        );
    };
}

float!(f32, NAN_F32, add_f32, mul_f32, div_f32, min_f32, nan_to_f32);
float!(f64, NAN_F64, add_f64, mul_f64, div_f64, min_f64, nan_to_f64);

/// The average of bfloat16 values in `f32`. The two have one range, so the sum is scaled down to fit.
/// That changes no bit of it, since `f32` has 16 more bits below those of the least bfloat16.
pub(crate) struct ScaledAverage;

const SCALE: f32 = 1.0 / 65536.0;

fold!(ScaledAverage, |x, y, divisor| x.mul_f32(x.splat(SCALE)), x.add_f32(y), {
    x.div_f32(x.splat(divisor as f32 * SCALE)).nan_to_f32(x.splat(NAN_F32))
});

/// A 16-bit float format.
pub(crate) trait Narrow {
    /// The values as `f32`, in any order that `narrow` undoes.
    fn widen<V: Vector>(narrow: V) -> [V; 2];

    /// Rounds to nearest, ties to even. Any NaN is [`NAN_F32`].
    fn narrow<V: Vector>(wide: [V; 2]) -> V;
}

pub(crate) struct F16;
pub(crate) struct Bf16;

impl Narrow for F16 {
    #[inline(always)]
    fn widen<V: Vector>(narrow: V) -> [V; 2] {
        narrow.widen_f16()
    }

    #[inline(always)]
    fn narrow<V: Vector>([first, second]: [V; 2]) -> V {
        first.narrow_f16(second)
    }
}

impl Bf16 {
    const UPPER_HALF: u32 = 0xffff_0000;

    /// Leaves the rounded value in the upper half of each lane.
    #[inline(always)]
    fn round<V: Vector>(wide: V) -> V {
        let odd = wide.shr_u32(16).and(wide.splat(1_u32));
        wide.add_u32(wide.splat(0x7fff_u32)).add_u32(odd)
    }
}

/// A bfloat16 is the upper half of an `f32`, so even and odd elements part without a shuffle.
impl Narrow for Bf16 {
    #[inline(always)]
    fn widen<V: Vector>(narrow: V) -> [V; 2] {
        [narrow.shl_u32(16), narrow.and(narrow.splat(Self::UPPER_HALF))]
    }

    #[inline(always)]
    fn narrow<V: Vector>([even, odd]: [V; 2]) -> V {
        Self::round(even).shr_u32(16).or(Self::round(odd).and(odd.splat(Self::UPPER_HALF)))
    }
}

/// The `f32` operation `F` on elements of format `N`, rounded once at the end.
pub(crate) struct Widened<N, F>(PhantomData<(N, F)>);

impl<N: Narrow, F: Fold> Fold for Widened<N, F> {
    type Partial<V: Vector> = [F::Partial<V>; 2];

    #[inline(always)]
    fn lift<V: Vector>(source: V) -> Self::Partial<V> {
        let [first, second] = N::widen(source);
        [F::lift(first), F::lift(second)]
    }

    #[inline(always)]
    fn combine<V: Vector>(left: Self::Partial<V>, right: Self::Partial<V>) -> Self::Partial<V> {
        [F::combine::<V>(left[0], right[0]), F::combine::<V>(left[1], right[1])]
    }

    #[inline(always)]
    fn finish<V: Vector>([first, second]: Self::Partial<V>, divisor: u32) -> V {
        N::narrow([F::finish(first, divisor), F::finish(second, divisor)])
    }
}
