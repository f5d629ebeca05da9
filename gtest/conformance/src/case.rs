//! The description of one collective on all ranks.

use fastrand::Rng;
use tutti_component::CollType::{self, *};
use tutti_component::{ReduceOp, Scalar};

use crate::reference::{Element, Values};

/// A set of a team's ranks: bit *n* stands for rank *n*.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Who(pub u16);

impl Who {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u16::MAX);

    /// None, all, and every other rank.
    pub fn mixes(rng: &mut Rng) -> [Self; 3] {
        [Self::NONE, Self::ALL, Self(0x5555 << rng.u8(..2))]
    }

    pub fn has(self, rank: usize) -> bool {
        self.0 >> rank & 1 == 1
    }
}

/// What displacements count from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    Start,
    /// They are negative.
    End,
    /// They are addresses.
    Null,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub kind: CollType,
    pub ranks: usize,
    pub root: usize,
    /// The elements in a vector or a block; in the longest block if ragged.
    pub count: usize,
    /// Whether the blocks of a v-collective differ in length, down to none.
    pub is_ragged: bool,
    /// Whether blocks that have displacements lie in any order, with gaps.
    pub is_scattered: bool,
    pub base: Base,
    pub is_unaligned: bool,
    pub element: Element,
    pub op: ReduceOp,
    pub values: Values,
    pub in_place: Who,
    /// Whose input, and whose output, is on the device double.
    pub on_device: [Who; 2],
    /// More than one makes the request persistent.
    pub rounds: usize,
    pub seed: u64,
}

impl Case {
    /// A call with about `bytes` in a vector or block, whose root, type and layout are drawn.
    pub fn new(kind: CollType, ranks: usize, bytes: usize, rng: &mut Rng) -> Self {
        use {ReduceOp::*, Scalar::*};
        // Wrapping sums of random integers show any input that is lost, doubled or misplaced.
        let cheap = [(Uint8, Sum), (Int32, Sum), (Uint64, Sum)];
        let varied = [(Uint8, Sum), (Int16, Sum), (Int32, Sum), (Int64, Avg), (Float32, Avg), (Float64, Sum)];
        let (scalar, op) = *rng.choice(if bytes > 4096 { &cheap[1..] } else { &varied }).unwrap();
        let (scalar, op) =
            if bytes.is_multiple_of(scalar.size()) || bytes > 4096 { (scalar, op) } else { cheap[0] };
        let op = if kind.is_scan() { Sum } else { op };
        Self {
            kind,
            ranks,
            root: rng.usize(..ranks),
            count: bytes.div_ceil(scalar.size()),
            is_ragged: rng.u8(..4) > 0,
            is_scattered: rng.u8(..4) > 0,
            base: rng.choice([Base::Start, Base::Start, Base::End, Base::Null]).unwrap(),
            is_unaligned: rng.bool(),
            element: Element::Scalar(scalar),
            op,
            values: Values::Exact,
            in_place: Who::NONE,
            on_device: [Who::NONE; 2],
            rounds: 1,
            seed: rng.u64(..),
        }
    }

    pub fn of(self, count: usize, element: impl Into<Element>, op: ReduceOp) -> Self {
        // A scan has no average.
        let op = if self.kind.is_scan() && op == ReduceOp::Avg { ReduceOp::Sum } else { op };
        Self { count, element: element.into(), op, ..self }
    }

    pub fn has_counts(&self) -> bool {
        matches!(self.kind, Allgatherv | Alltoallv | Gatherv | ReduceScatterv | Scatterv)
    }

    /// The bytes in the block that `from` contributes for `to`.
    pub fn block_len(&self, from: usize, to: usize) -> usize {
        let (first, second) = match self.kind {
            Allgatherv | Gatherv => (from, from),
            ReduceScatterv | Scatterv => (to, to),
            // In place, one array of counts serves both directions.
            _ if self.in_place != Who::NONE => (from.min(to), from.max(to)),
            _ => (from, to),
        };
        let mut rng = Rng::with_seed(self.seed ^ ((first * self.ranks + second) as u64) << 40);
        let count = match rng.u8(..4) {
            _ if !(self.is_ragged && self.has_counts()) => self.count,
            0 => 0,
            1 => self.count,
            _ => rng.usize(..=self.count),
        };
        count * self.element.size()
    }

    /// The lengths of the blocks in the input of `rank`. There are none in a side that is unused.
    pub fn input_lens(&self, rank: usize) -> Vec<usize> {
        match self.kind {
            Barrier | Fanin | Fanout => Vec::new(),
            Bcast | Scatter | Scatterv if rank != self.root => Vec::new(),
            Allgather | Allgatherv | Allreduce | Bcast | Gather | Gatherv | Reduce | Scan | Exscan => {
                vec![self.block_len(rank, rank)]
            }
            _ => (0..self.ranks).map(|to| self.block_len(rank, to)).collect(),
        }
    }

    pub fn output_lens(&self, rank: usize) -> Vec<usize> {
        match self.kind {
            Barrier | Fanin | Fanout => Vec::new(),
            Gather | Gatherv | Reduce if rank != self.root => Vec::new(),
            Exscan if rank == 0 => Vec::new(),
            Allgather | Allgatherv | Alltoall | Alltoallv | Gather | Gatherv => {
                (0..self.ranks).map(|from| self.block_len(from, rank)).collect()
            }
            _ => vec![self.block_len(rank, rank)],
        }
    }
}
