//! The predefined datatypes and operations, and which of them go together.

use tutti_component::ReduceOp::{self, *};
use tutti_component::Scalar;

use self::Category::*;
use self::Operation::*;
use crate::abi::{Constant, handle};

/// The groups into which MPI sorts datatypes to say which operations they take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Category {
    /// C's signed integers.
    Signed,
    Unsigned,
    /// The integers of Fortran and of MPI itself, which take no logical operation.
    Integer,
    Float,
    LongDouble,
    Complex,
    Bool,
    /// Fortran's, whose bits for true depend on the compiler.
    Logical,
    Byte,
    /// A value and an index.
    Pair,
    /// It takes no predefined operation.
    Text,
}

/// What a predefined operation does in a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// One that Tutti has kernels for.
    Arithmetic(ReduceOp),
    /// `MPI_MAXLOC` or `MPI_MINLOC`.
    Location,
    /// Nothing: it is null, or only for one-sided calls.
    Invalid,
}

impl Category {
    /// Whether the standard defines `operation` on it.
    pub const fn takes(self, operation: Operation) -> bool {
        match operation {
            Arithmetic(Sum | Prod) => {
                matches!(self, Signed | Unsigned | Integer | Float | LongDouble | Complex)
            }
            Arithmetic(Max | Min) => matches!(self, Signed | Unsigned | Integer | Float | LongDouble),
            Arithmetic(Land | Lor | Lxor) => matches!(self, Signed | Unsigned | Bool | Logical),
            Arithmetic(Band | Bor | Bxor) => matches!(self, Signed | Unsigned | Integer | Byte),
            Location => matches!(self, Pair),
            _ => false,
        }
    }

    /// Tutti's own type for its member of `size` bytes, if there is one.
    pub const fn scalar(self, size: usize) -> Option<Scalar> {
        Some(match (self, size) {
            (Signed | Integer, 1) => Scalar::Int8,
            (Signed | Integer, 2) => Scalar::Int16,
            (Signed | Integer, 4) => Scalar::Int32,
            (Signed | Integer, 8) => Scalar::Int64,
            (Unsigned | Bool | Byte, 1) => Scalar::Uint8,
            (Unsigned, 2) => Scalar::Uint16,
            (Unsigned, 4) => Scalar::Uint32,
            (Unsigned, 8) => Scalar::Uint64,
            (Float, 4) => Scalar::Float32,
            (Float, 8) => Scalar::Float64,
            (LongDouble, 16) => Scalar::Float128,
            (Complex, 8) => Scalar::Float32Complex,
            (Complex, 16) => Scalar::Float64Complex,
            _ => return None,
        })
    }
}

/// The datatypes whose reductions Tutti runs. Any other is served like a derived one.
#[rustfmt::skip]
pub static TYPES: &[(Constant, Category)] = &[
    (handle("INT", 0x4c00_0405, "int", 0x209), Signed),
    (handle("LONG", 0x4c00_0807, "long", 0x20a), Signed),
    (handle("SHORT", 0x4c00_0203, "short", 0x208), Signed),
    (handle("SIGNED_CHAR", 0x4c00_0118, "signed_char", 0x244), Signed),
    (handle("LONG_LONG", 0x4c00_0809, "long_long_int", 0x20b), Signed),
    (handle("INT8_T", 0x4c00_0137, "int8_t", 0x240), Signed),
    (handle("INT16_T", 0x4c00_0238, "int16_t", 0x248), Signed),
    (handle("INT32_T", 0x4c00_0439, "int32_t", 0x250), Signed),
    (handle("INT64_T", 0x4c00_083a, "int64_t", 0x258), Signed),
    (handle("UNSIGNED", 0x4c00_0406, "unsigned", 0x20d), Unsigned),
    (handle("UNSIGNED_LONG", 0x4c00_0808, "unsigned_long", 0x20e), Unsigned),
    (handle("UNSIGNED_SHORT", 0x4c00_0204, "unsigned_short", 0x20c), Unsigned),
    (handle("UNSIGNED_CHAR", 0x4c00_0102, "unsigned_char", 0x245), Unsigned),
    (handle("UNSIGNED_LONG_LONG", 0x4c00_0819, "unsigned_long_long", 0x20f), Unsigned),
    (handle("UINT8_T", 0x4c00_013b, "uint8_t", 0x241), Unsigned),
    (handle("UINT16_T", 0x4c00_023c, "uint16_t", 0x249), Unsigned),
    (handle("UINT32_T", 0x4c00_043d, "uint32_t", 0x251), Unsigned),
    (handle("UINT64_T", 0x4c00_083e, "uint64_t", 0x259), Unsigned),
    (handle("INTEGER", 0x4c00_041b, "integer", 0x219), Integer),
    (handle("INTEGER1", 0x4c00_012d, "integer1", 0x2c1), Integer),
    (handle("INTEGER2", 0x4c00_022f, "integer2", 0x2c9), Integer),
    (handle("INTEGER4", 0x4c00_0430, "integer4", 0x2d1), Integer),
    (handle("INTEGER8", 0x4c00_0831, "integer8", 0x2d9), Integer),
    (handle("AINT", 0x4c00_0843, "aint", 0x201), Integer),
    (handle("OFFSET", 0x4c00_0844, "offset", 0x203), Integer),
    (handle("COUNT", 0x4c00_0845, "count", 0x202), Integer),
    (handle("FLOAT", 0x4c00_040a, "float", 0x210), Float),
    (handle("DOUBLE", 0x4c00_080b, "double", 0x214), Float),
    (handle("LONG_DOUBLE", 0x4c00_100c, "long_double", 0x220), LongDouble),
    (handle("REAL", 0x4c00_041c, "real", 0x21a), Float),
    (handle("DOUBLE_PRECISION", 0x4c00_081f, "dblprec", 0x21c), Float),
    (handle("REAL4", 0x4c00_0427, "real4", 0x2d2), Float),
    (handle("REAL8", 0x4c00_0829, "real8", 0x2da), Float),
    (handle("C_FLOAT_COMPLEX", 0x4c00_0840, "c_float_complex", 0x212), Complex),
    (handle("C_DOUBLE_COMPLEX", 0x4c00_1041, "c_double_complex", 0x216), Complex),
    (handle("CXX_FLOAT_COMPLEX", 0x4c00_0834, "cxx_cplex", 0x213), Complex),
    (handle("CXX_DOUBLE_COMPLEX", 0x4c00_1035, "cxx_dblcplex", 0x217), Complex),
    (handle("COMPLEX", 0x4c00_081e, "cplex", 0x21b), Complex),
    (handle("DOUBLE_COMPLEX", 0x4c00_1022, "dblcplex", 0x21d), Complex),
    (handle("COMPLEX8", 0x4c00_0828, "complex8", 0x2db), Complex),
    (handle("COMPLEX16", 0x4c00_102a, "complex16", 0x2e3), Complex),
    (handle("C_BOOL", 0x4c00_013f, "c_bool", 0x238), Bool),
    (handle("CXX_BOOL", 0x4c00_0133, "cxx_bool", 0x239), Bool),
    (handle("LOGICAL", 0x4c00_041d, "logical", 0x218), Logical),
    (Constant::BYTE, Byte),
    (handle("FLOAT_INT", 0x8c00_0000, "float_int", 0x228), Pair),
    (handle("DOUBLE_INT", 0x8c00_0001, "double_int", 0x229), Pair),
    (handle("LONG_INT", 0x8c00_0002, "long_int", 0x22a), Pair),
    (handle("SHORT_INT", 0x8c00_0003, "short_int", 0x22c), Pair),
    (handle("LONG_DOUBLE_INT", 0x8c00_0004, "longdbl_int", 0x22d), Pair),
    (handle("2INT", 0x4c00_0816, "2int", 0x22b), Pair),
    (handle("2INTEGER", 0x4c00_0820, "2integer", 0x232), Pair),
    (handle("2REAL", 0x4c00_0821, "2real", 0x230), Pair),
    (handle("2DOUBLE_PRECISION", 0x4c00_1023, "2dblprec", 0x231), Pair),
    (handle("CHAR", 0x4c00_0101, "char", 0x243), Text),
    (handle("CHARACTER", 0x4c00_011a, "character", 0x21e), Text),
    (handle("PACKED", 0x4c00_010f, "packed", 0x207), Text),
];

/// Every predefined operation. Any other handle is a user's.
#[rustfmt::skip]
pub static OPERATIONS: &[(Constant, Operation)] = &[
    (handle("SUM", 0x5800_0003, "op_sum", 0x21), Arithmetic(Sum)),
    (handle("PROD", 0x5800_0004, "op_prod", 0x24), Arithmetic(Prod)),
    (handle("MAX", 0x5800_0001, "op_max", 0x23), Arithmetic(Max)),
    (handle("MIN", 0x5800_0002, "op_min", 0x22), Arithmetic(Min)),
    (handle("LAND", 0x5800_0005, "op_land", 0x30), Arithmetic(Land)),
    (handle("LOR", 0x5800_0007, "op_lor", 0x31), Arithmetic(Lor)),
    (handle("LXOR", 0x5800_0009, "op_lxor", 0x32), Arithmetic(Lxor)),
    (handle("BAND", 0x5800_0006, "op_band", 0x28), Arithmetic(Band)),
    (handle("BOR", 0x5800_0008, "op_bor", 0x29), Arithmetic(Bor)),
    (handle("BXOR", 0x5800_000a, "op_bxor", 0x2a), Arithmetic(Bxor)),
    (handle("MAXLOC", 0x5800_000c, "op_maxloc", 0x39), Location),
    (handle("MINLOC", 0x5800_000b, "op_minloc", 0x38), Location),
    (handle("REPLACE", 0x5800_000d, "op_replace", 0x3c), Invalid),
    (handle("NO_OP", 0x5800_000e, "op_no_op", 0x3d), Invalid),
    (handle("OP_NULL", 0x1800_0000, "op_null", 0x20), Invalid),
];
