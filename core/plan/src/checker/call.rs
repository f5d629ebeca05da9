//! What each collective means. It shares nothing with the builder, so that one checks the other.

use tutti_component::CollType::{self, *};
use tutti_component::Rank;

use crate::{Place, Storage};

/// The length of a block, as far as it is known without the counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Length {
    Uniform,
    OfBlock(u32),
    Between { from: Rank, to: Rank },
}

#[derive(Clone, Copy)]
pub(super) struct Call {
    pub(super) collective: CollType,
    pub(super) size: Rank,
    pub(super) root: Rank,
    /// How many block numbers there are.
    pub(super) blocks: u32,
}

impl Call {
    pub(super) fn new(collective: CollType, size: Rank, root: Rank, cut: u32) -> Self {
        let blocks = match collective {
            Barrier | Fanin | Fanout => 0,
            Allreduce | Bcast | Reduce | Scan | Exscan => cut,
            _ => size,
        };
        Self { collective, size, root, blocks }
    }

    pub(super) fn has_input(self, rank: Rank, block: u32) -> bool {
        match self.collective {
            Bcast => false,
            Allgather | Allgatherv | Gather | Gatherv => block == rank,
            Scatter | Scatterv => rank == self.root,
            _ => true,
        }
    }

    pub(super) fn has_output(self, rank: Rank, block: u32) -> bool {
        match self.collective {
            Gather | Gatherv | Reduce => rank == self.root,
            ReduceScatter | ReduceScatterv | Scatter | Scatterv => block == rank,
            Exscan => rank > 0,
            _ => true,
        }
    }

    /// The result of a reduction on `rank` holds the inputs of this many ranks, from rank 0 on.
    pub(super) fn inputs_due(self, rank: Rank) -> u32 {
        match self.collective {
            Scan => rank + 1,
            Exscan => rank,
            _ => self.size,
        }
    }

    /// Whether the output of `rank` is what it contributes.
    pub(super) fn sends_its_output(self, rank: Rank) -> bool {
        self.collective == Bcast && rank == self.root
    }

    /// The rank and block that `block` of the output of `rank` is a copy of, if nothing is reduced.
    pub(super) fn origin(self, rank: Rank, block: u32) -> (Rank, u32) {
        match self.collective {
            Alltoall | Alltoallv => (block, rank),
            Bcast | Scatter | Scatterv => (self.root, block),
            _ => (block, block),
        }
    }

    /// Whether `rank` may leave only after `other` has entered.
    pub(super) fn waits_for(self, rank: Rank, other: Rank) -> bool {
        match self.collective {
            Barrier => true,
            Fanin => rank == self.root,
            Fanout => other == self.root,
            _ => false,
        }
    }

    pub(super) fn length(self, rank: Rank, Place { storage, block }: Place) -> Length {
        match self.collective {
            Allgather | Alltoall | Gather | ReduceScatter | Scatter => Length::Uniform,
            Alltoallv if storage == Storage::Input => Length::Between { from: rank, to: block },
            Alltoallv => Length::Between { from: block, to: rank },
            _ => Length::OfBlock(block),
        }
    }
}
