//! The element types. Everything else handles bytes.

use bytemuck::bytes_of;
use tutti::{bf16, f16};
use tutti_component::Scalar;

pub struct Number {
    /// Its name in nccl-tests.
    pub name: &'static str,
    pub scalar: Scalar,
    /// It holds every whole number from 0 to this.
    pub exact_to: u32,
    /// Appends a quotient, wrapped or rounded to the type.
    pub push: fn(i128, u32, &mut Vec<u8>),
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
        }
    };
}

macro_rules! float {
    ($name:literal, $scalar:ident, $exact_bits:literal, $narrow:expr) => {
        Number {
            name: $name,
            scalar: Scalar::$scalar,
            exact_to: 1 << $exact_bits,
            push: |value, divisor, bytes| bytes.extend(bytes_of(&$narrow(value as f64 / f64::from(divisor)))),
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
    float!("half", Float16, 11, f16::from_f64),
    float!("float", Float32, 24, |wide| wide as f32),
    float!("double", Float64, 30, f64::from),
    float!("bfloat16", Bfloat16, 8, bf16::from_f64),
];
