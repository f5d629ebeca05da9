//! What each collective takes and gives on one rank, and nccl-tests' rules for sizes.

use tutti_component::CollType::{self, *};

use super::Case;

/// Whose values a block holds.
#[derive(Clone, Copy)]
pub enum Source {
    Rank(usize),
    /// Those of all ranks, combined.
    Reduced,
}

/// A block of [`Case::count`] elements: the one with this index in its source's input.
#[derive(Clone, Copy)]
pub struct Block {
    pub source: Source,
    pub index: usize,
}

/// One rank's buffers, in blocks.
pub struct Layout {
    pub input: Vec<Block>,
    pub output: Vec<Block>,
    /// In place, the block at which the input starts.
    pub input_at: usize,
    /// In place, the block at which the output starts.
    pub output_at: usize,
}

impl Layout {
    pub fn new(case: &Case, rank: usize, ranks: usize) -> Self {
        let root = case.root.unwrap_or(rank);
        let is_root = rank == root;
        let of = |rank, index| Block { source: Source::Rank(rank), index };
        let reduced = |index| vec![Block { source: Source::Reduced, index }];
        let own = |blocks| (0..blocks).map(|index| of(rank, index)).collect();
        let from_each = |index| (0..ranks).map(|rank| of(rank, index)).collect();
        let (input, output, input_at, output_at) = match case.kind {
            Barrier | Fanin | Fanout => (vec![], vec![], 0, 0),
            Bcast => (own(is_root.into()), vec![of(root, 0)], 0, 0),
            Allreduce | Reduce if is_root => (own(1), reduced(0), 0, 0),
            Allgather | Allgatherv | Gather | Gatherv if is_root => (own(1), from_each(0), rank, 0),
            Allreduce | Reduce | Allgather | Allgatherv | Gather | Gatherv => (own(1), vec![], 0, 0),
            Scatter | Scatterv if is_root => (own(ranks), vec![of(root, rank)], 0, rank),
            Scatter | Scatterv => (vec![], vec![of(root, rank)], 0, 0),
            ReduceScatter | ReduceScatterv => (own(ranks), reduced(rank), 0, rank),
            Alltoall | Alltoallv => (own(ranks), from_each(rank), 0, 0),
        };
        Self { input, output, input_at, output_at }
    }

    /// The blocks in the one buffer of a call in place.
    pub fn blocks_in_place(&self) -> usize {
        self.input.len().max(self.output.len())
    }
}

/// The blocks in the whole vector.
pub fn blocks(kind: CollType, ranks: usize) -> usize {
    if matches!(kind, Allreduce | Reduce | Bcast) { 1 } else { ranks }
}

/// The elements in a block, for a vector of about `bytes`. A rank's share is a multiple of 16 bytes.
pub fn count(kind: CollType, bytes: usize, width: usize, ranks: usize) -> usize {
    if matches!(kind, Allreduce | Reduce | Bcast) { bytes / width } else { bytes / ranks / 16 * 16 / width }
}

/// Bus bandwidth over algorithm bandwidth.
pub fn bus_factor(kind: CollType, ranks: usize) -> f64 {
    let others = (ranks - 1) as f64 / ranks as f64;
    match kind {
        Allreduce => 2.0 * others,
        Bcast | Reduce => 1.0,
        _ => others,
    }
}
