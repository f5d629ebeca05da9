//! Keeps finalized requests, so that a client that repeats a call does not pay to prepare it again.

use tutti_component::{CollType, Rank, TaskId};

use super::tasks::{Phase, Task, Tasks};
use super::{Arguments, Which};

const SLOTS: usize = 256;

/// Everything that preparing a call depends on.
#[derive(Clone, Copy, Default)]
pub(super) struct MemoKey {
    incarnation: u64,
    call: u64,
    src: [u64; 3],
    dst: [u64; 3],
}

impl MemoKey {
    /// The key of a call on contiguous buffers of predefined types. It reads only valid fields.
    #[inline(always)]
    pub fn new(incarnation: u64, arguments: &impl Arguments, root: Rank, is_root: bool) -> Option<Self> {
        use CollType::*;
        let (kind, is_apart) = (arguments.kind(), !arguments.in_place());
        let (has_src, has_dst) = match kind {
            Barrier | Fanin | Fanout => (false, false),
            Bcast => (true, false),
            Allreduce | Allgather | Alltoall | ReduceScatter | Scan => (is_apart, true),
            // An unrooted call has root 0, which is the rank that has no output here.
            Exscan => (is_apart, !is_apart || !is_root),
            Reduce | Gather => (is_apart || !is_root, is_root),
            Scatter => (is_root, is_apart || !is_root),
            Allgatherv | Alltoallv | Gatherv | Scatterv | ReduceScatterv => return None,
        };
        let src = if has_src { arguments.digest(Which::Src)? } else { [0; 3] };
        let dst = if has_dst { arguments.digest(Which::Dst)? } else { [0; 3] };
        let op = if kind.reduces() { arguments.op().ok()? as u64 } else { 0 };
        let call = kind as u64 | u64::from(is_apart) << 8 | op << 16 | u64::from(root) << 32;
        Some(Self { incarnation, call, src, dst })
    }

    /// The two addresses.
    pub fn addresses(&self) -> [usize; 2] {
        [self.src[0] as usize, self.dst[0] as usize]
    }

    #[inline(always)]
    fn equals(&self, other: &Self) -> bool {
        let differ = |left: [u64; 3], right: [u64; 3]| {
            (left[0] ^ right[0]) | (left[1] ^ right[1]) | (left[2] ^ right[2])
        };
        (self.incarnation ^ other.incarnation)
            | (self.call ^ other.call)
            | differ(self.src, other.src)
            | differ(self.dst, other.dst)
            == 0
    }

    /// The first of the two neighbouring slots that it may be in.
    #[inline(always)]
    pub fn slot(&self) -> usize {
        let sum = self.incarnation
            ^ self.call
            ^ self.src[0]
            ^ self.dst[0] << 3
            ^ (self.src[1] ^ self.dst[1] << 1) << 20;
        (sum.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as usize
    }
}

/// The kept tasks, in use or parked.
pub(super) struct Memo {
    pub slots: [Option<TaskId>; SLOTS],
    turn: usize,
}

impl Default for Memo {
    fn default() -> Self {
        Self { slots: [None; SLOTS], turn: 0 }
    }
}

impl Memo {
    /// A parked task of the very same call.
    #[inline(always)]
    pub fn recall<'a>(&self, key: &MemoKey, tasks: &'a mut Tasks) -> Option<&'a mut Task> {
        let parked_in = |slot: usize| {
            self.slots[slot].filter(|&id| tasks[id].phase == Phase::Parked && tasks[id].memo_key.equals(key))
        };
        let id = parked_in(key.slot()).or_else(|| parked_in(key.slot() ^ 1))?;
        Some(&mut tasks[id])
    }

    /// 0 and 1 by turns.
    pub fn take_turn(&mut self) -> usize {
        self.turn ^= 1;
        self.turn
    }
}
