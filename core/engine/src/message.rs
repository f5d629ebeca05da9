//! What travels with every message.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use tutti_component::{AlgorithmId, CallName, CollType, Collective, Rank, ReduceOp, Scalar};
use tutti_plan::ALGORITHMS;

/// What a message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub(crate) enum Kind {
    /// Blocks of one segment.
    Data,
    /// Part of a message that is too long for the link, as when one element is.
    Fragment,
    /// The receiver has room for this segment.
    Grant,
    /// Where the receiver can read this segment in the sender's memory.
    Offer,
    /// The receiver has read what was offered.
    Taken,
    /// Flow control between two ranks, outside any call.
    Control,
}

/// What a message is matched on. Links compare it and need not look inside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Key {
    channel: u64,
    sequence: u64,
    segment: u32,
    round: u16,
    kind: u16,
}

impl Key {
    pub(crate) const CONTROL: Self =
        Self::new(CallName { channel: 0, sequence: 0, round: 0 }, 0, Kind::Control);

    /// The segment number may wrap, since only a few segments are ever in flight.
    #[inline]
    pub(crate) const fn new(name: CallName, segment: usize, kind: Kind) -> Self {
        let CallName { channel, sequence, round } = name;
        Self { channel, sequence, segment: segment as u32, round, kind: kind as u16 }
    }

    pub(crate) fn name(&self) -> CallName {
        CallName { channel: self.channel, sequence: self.sequence, round: self.round }
    }

    pub(crate) fn with_kind(self, kind: Kind) -> Self {
        Self { kind: kind as u16, ..self }
    }

    /// Whether it names flow control, which has no data and which the receiver may never read.
    #[inline]
    pub fn is_control(&self) -> bool {
        self.kind == Kind::Control as u16
    }

    /// The number of the message's segment. A link may spread segments over its channels by it.
    pub fn segment(&self) -> u32 {
        self.segment
    }
}

/// The sender's view of the call, which the receiver compares with its own and never matches on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Fingerprint {
    /// The call's size; where counts are private, that of the block between these two ranks.
    pub(crate) bytes: u64,
    root: Rank,
    /// The row of the algorithm table, which also tells the collective.
    algorithm: AlgorithmId,
    datatype: u8,
    op: u8,
}

impl Fingerprint {
    const GENERIC: u8 = u8::MAX;

    #[inline]
    pub(crate) fn new(call: &Collective<'_>, algorithm: AlgorithmId) -> Self {
        let (datatype, op) = match call.datatype.scalar() {
            Some(scalar) => (scalar as u8, call.op as u8),
            None => (Self::GENERIC, (call.datatype.size() % 251) as u8),
        };
        Self { bytes: call.bytes as u64, root: call.root, algorithm, datatype, op }
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(row) = ALGORITHMS.get(self.algorithm as usize) else {
            return f.write_str("an unknown call");
        };
        let kind: CollType = row.info.collective;
        write!(f, "{kind}")?;
        if kind.has_private_counts() {
            write!(f, " with {} bytes between the two", self.bytes)?;
        } else if !kind.is_signal() {
            write!(f, " of {} bytes", self.bytes)?;
        }
        match (Scalar::from_repr(self.datatype), ReduceOp::from_repr(self.op)) {
            _ if !kind.reduces() => {}
            (Some(scalar), Some(op)) => write!(f, " ({op} of {scalar})")?,
            _ => f.write_str(" (of a generic type)")?,
        }
        if kind.is_rooted() {
            write!(f, " with root {}", self.root)?;
        }
        write!(f, " by algorithm {}", row.info.name)
    }
}

/// The 40 bytes that a link carries in front of a message's data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// What it is matched on.
    pub key: Key,
    /// What it is checked against.
    pub fingerprint: Fingerprint,
}
