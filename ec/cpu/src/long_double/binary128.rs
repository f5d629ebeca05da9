//! IEEE binary128, through the routines that the compiler's runtime has for C.

use std::arch::aarch64::{vreinterpretq_p128_u8, vreinterpretq_u8_p128};
use std::arch::asm;
use std::ops;

use super::LongDouble;

pub(super) const SIGNIFICAND_BITS: u32 = 112;
/// The significand's integer bit is implied.
pub(super) const LEADING_BIT: u128 = 0;

macro_rules! arithmetic {
    ($operator:ident, $method:ident, $routine:ident) => {
        impl ops::$operator for LongDouble {
            type Output = Self;

            #[inline]
            fn $method(self, right: Self) -> Self {
                // Stable Rust cannot declare the arguments, so only the symbol is used.
                unsafe extern "C" {
                    fn $routine();
                }
                // SAFETY: the routine is a C function of two `long double`s, which the procedure
                // call standard passes in v0 and v1 and returns in v0.
                unsafe {
                    let mut value = vreinterpretq_u8_p128(self.0);
                    asm!(
                        "bl {}",
                        sym $routine,
                        inout("v0") value,
                        in("v1") vreinterpretq_u8_p128(right.0),
                        clobber_abi("C"),
                    );
                    Self(vreinterpretq_p128_u8(value))
                }
            }
        }
    };
}

arithmetic!(Add, add, __addtf3);
arithmetic!(Sub, sub, __subtf3);
arithmetic!(Mul, mul, __multf3);
arithmetic!(Div, div, __divtf3);
