//! Extended precision on the x87 unit: 10 bytes of value and 6 of padding.

use std::arch::asm;
use std::ops;

use super::LongDouble;

pub(super) const SIGNIFICAND_BITS: u32 = 64;
/// The significand's integer bit, which this format stores.
pub(super) const LEADING_BIT: u128 = 1 << 63;

macro_rules! arithmetic {
    ($operator:ident, $method:ident, $instruction:literal) => {
        impl ops::$operator for LongDouble {
            type Output = Self;

            #[inline]
            fn $method(mut self, right: Self) -> Self {
                // SAFETY: both operands are 16 bytes long. The x87 stack is declared as clobbered,
                // so it is empty on entry, and both pushes are popped.
                unsafe {
                    asm!(
                        "fld tbyte ptr [{left}]",
                        "fld tbyte ptr [{right}]",
                        concat!($instruction, " st(1), st"),
                        "fstp tbyte ptr [{left}]",
                        left = in(reg) &raw mut self,
                        right = in(reg) &raw const right,
                        out("st(0)") _, out("st(1)") _, out("st(2)") _, out("st(3)") _,
                        out("st(4)") _, out("st(5)") _, out("st(6)") _, out("st(7)") _,
                        options(nostack),
                    );
                }
                self
            }
        }
    };
}

arithmetic!(Add, add, "faddp");
arithmetic!(Sub, sub, "fsubp");
arithmetic!(Mul, mul, "fmulp");
arithmetic!(Div, div, "fdivp");
