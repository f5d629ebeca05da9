//! NCCL's words, numbered as in its tuner ABI.

use tutti_component::CollType::{self, Allgather, Allreduce, Bcast, Reduce, ReduceScatter};

/// The collectives that NCCL asks a tuner about, with its names for them.
pub const COLLECTIVES: [(CollType, &str); 5] = [
    (Bcast, "broadcast"),
    (Reduce, "reduce"),
    (Allgather, "allgather"),
    (ReduceScatter, "reducescatter"),
    (Allreduce, "allreduce"),
];

/// One of NCCL's algorithms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
#[allow(missing_docs)]
pub enum Algorithm {
    Tree,
    Ring,
    CollnetDirect,
    CollnetChain,
    Nvls,
    NvlsTree,
    Pat,
}

/// One of NCCL's protocols.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum Protocol {
    Ll,
    Ll128,
    Simple,
}

impl Algorithm {
    /// Whether NCCL has it for one of its [`COLLECTIVES`].
    pub(crate) fn runs(self, collective: CollType) -> bool {
        match collective {
            Allreduce => self != Self::Pat,
            Allgather | ReduceScatter => {
                matches!(self, Self::Ring | Self::Pat | Self::Nvls | Self::CollnetDirect)
            }
            _ => self == Self::Ring,
        }
    }

    pub(crate) fn needs_simple(self) -> bool {
        matches!(self, Self::Nvls | Self::NvlsTree | Self::Pat)
    }
}
