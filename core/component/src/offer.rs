//! What a component is willing to run, and how keenly.

use std::ops::RangeInclusive;

use crate::{AlgorithmId, CollType, MemoryTypes};

/// A bid. The highest wins, and 0 withdraws.
pub type Score = u32;

/// A component's bid for one collective over a range of sizes.
///
/// Among equal scores from one component the earlier offer wins; the later ones are fallbacks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The collective.
    pub collective: CollType,
    /// The memory types that it serves.
    pub memory: MemoryTypes,
    /// The sizes that it serves, measured as [`Collective::bytes`](crate::Collective::bytes).
    pub bytes: RangeInclusive<usize>,
    /// The bid.
    pub score: Score,
    /// The algorithm that would run.
    pub algorithm: AlgorithmId,
}

impl Offer {
    /// A bid for every size and memory type.
    pub const fn always(collective: CollType, score: Score, algorithm: AlgorithmId) -> Self {
        Self { collective, memory: MemoryTypes::ALL, bytes: 0..=usize::MAX, score, algorithm }
    }
}
