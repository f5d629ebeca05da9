//! A program resolved for one segment: every block is a span and every rank a peer.
//!
//! Resolving apart from running keeps the running tight, and lets a task of one segment that is
//! posted again skip it.

use std::ops::Range;

use tutti_component::{PeerId, Rank, ReduceOp, Span, Store};

use crate::layout::Spot;
use crate::message::Kind;
use crate::program::{Instruction, Op, Operand};
use crate::task::Call;
use crate::{Header, Pace};

/// The shortest message that is lent. Below it, the wait for its return costs more than a copy.
pub(crate) const LEND_FROM: usize = 4 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Verb {
    /// Sends the spans to the peers.
    Send,
    /// Lets the peers read the span where it is.
    Lend,
    /// Waits until they have read all that was lent.
    Reclaim,
    /// Stores a peer's message in the spans.
    Receive,
    /// The spans are, for each block, the result and then `width` operands.
    Reduce,
    /// The spans are pairs of destination and source.
    #[default]
    Copy,
    /// Tells the peers where the span is.
    Offer,
    /// Reads what a peer offered into the span.
    Pull,
}

#[derive(Default)]
pub(crate) struct Action {
    pub verb: Verb,
    pub store: Store,
    /// It writes memory that an earlier send may still be reading.
    pub overwrites_sent: bool,
    /// Its messages are longer than the link allows, and travel in fragments.
    pub is_overlong: bool,
    pub width: u32,
    pub divisor: u32,
    /// Of its messages, but for the call's name.
    pub header: Header,
    /// The bytes in each of its messages.
    pub len: usize,
    pub spans: Range<usize>,
    pub peers: Range<usize>,
}

/// The operand of a reduction that a peer's message fills.
#[derive(Clone, Copy, Default)]
pub(crate) struct Hole {
    pub position: usize,
    /// The link's name for the message, once it has been found.
    pub handle: u64,
}

#[derive(Default)]
pub(crate) struct Script {
    pub actions: Vec<Action>,
    pub spans: Vec<Span>,
    pub peers: Vec<PeerId>,
    /// One for each of `peers`; only a reduction uses its own.
    pub holes: Vec<Hole>,
}

impl Script {
    pub fn resolve(&mut self, call: &Call, segment: usize, scratch: Span) {
        self.actions.clear();
        self.spans.clear();
        self.peers.clear();
        self.holes.clear();
        let program =
            if call.layout.segments > Pace::CREDIT { &call.program.long } else { &call.program.short };
        let mut writer = Writer { script: self, call, segment, scratch };
        program.iter().for_each(|instruction| writer.write(instruction));
        if self.actions.iter().any(|action| action.verb == Verb::Lend) {
            self.actions.push(Action { verb: Verb::Reclaim, ..Action::default() });
        }
    }
}

struct Writer<'a> {
    script: &'a mut Script,
    call: &'a Call,
    segment: usize,
    scratch: Span,
}

impl Writer<'_> {
    fn write(&mut self, instruction: &Instruction) {
        let (call, segment) = (self.call, self.segment);
        let (first_span, first_peer) = (self.script.spans.len(), self.script.peers.len());
        let (mut width, mut divisor) = (0, 1);
        let (verb, header, len) = match &instruction.op {
            Op::Send { to, spots } => {
                (Verb::Send, self.message(Kind::Data, segment, spots.first(), to), self.gather(spots))
            }
            Op::Receive { from, spots } => (
                Verb::Receive,
                self.message(Kind::Data, segment, spots.first(), &[*from]),
                self.gather(spots),
            ),
            Op::Reduce { dst, sources, is_final } => {
                width = sources.len() as u32;
                divisor = if *is_final && call.op == ReduceOp::Avg { call.peers.len() as u32 } else { 1 };
                (Verb::Reduce, self.message(Kind::Data, segment, None, &[]), self.operands(dst, sources))
            }
            Op::Copy { dst, src } => {
                for (&dst, &src) in dst.iter().zip(src) {
                    let pair = [self.piece(dst), self.piece(src)];
                    if !pair[0].is_empty() && pair[0] != pair[1] {
                        self.script.spans.extend(pair);
                    }
                }
                (Verb::Copy, Some(Header::default()), 0)
            }
            Op::Offer { to, spot } => {
                (Verb::Offer, self.message(Kind::Offer, segment, Some(spot), to), self.whole(*spot))
            }
            Op::Pull { from, spot } => {
                (Verb::Pull, self.message(Kind::Offer, segment, Some(spot), &[*from]), self.whole(*spot))
            }
            Op::Signal { to, kind, edge } => {
                let about = segment + if *kind == Kind::Grant { Pace::CREDIT } else { 0 };
                (Verb::Send, self.message(*kind, about, Some(edge), &[*to]), 0)
            }
            Op::Await { kind: Kind::Grant, .. } if segment < Pace::CREDIT => return,
            Op::Await { from, kind, edge } => {
                (Verb::Receive, self.message(*kind, segment, Some(edge), &[*from]), 0)
            }
        };
        let is_overlong = len > call.max_message && !matches!(verb, Verb::Offer | Verb::Pull);
        let is_lent = len >= LEND_FROM
            && !is_overlong
            && self.script.spans.len() == first_span + 1
            && instruction.lendable.is_some_and(|home| call.can_lend(home));
        let verb = if is_lent { Verb::Lend } else { verb };
        // An action that is left out still has to wait, on behalf of the ones after it.
        let (verb, header, first_span) = match header {
            Some(header) => (verb, header, first_span),
            None => (Verb::Copy, Header::default(), self.script.spans.len()),
        };
        self.script.actions.push(Action {
            verb,
            store: if instruction.is_last_touch { call.final_store } else { Store::Cached },
            overwrites_sent: instruction.overwrites_sent,
            is_overlong,
            width,
            divisor,
            header,
            len,
            spans: first_span..self.script.spans.len(),
            peers: first_peer..self.script.peers.len(),
        });
    }

    #[inline]
    fn piece(&self, spot: Spot) -> Span {
        self.call.layout.piece(spot, self.segment, self.scratch)
    }

    #[inline]
    fn add_peer(&mut self, rank: Rank, position: usize) {
        self.script.peers.push(self.call.peers[rank as usize]);
        self.script.holes.push(Hole { position, handle: 0 });
    }

    /// The header of a message about `edge` in `segment`, unless the block has ended before it.
    #[inline]
    fn message(&mut self, kind: Kind, segment: usize, edge: Option<&Spot>, ranks: &[Rank]) -> Option<Header> {
        let Call { layout, has_private_counts, fingerprint, .. } = self.call;
        let (fingerprint, segments) = match edge {
            Some(&edge) if *has_private_counts => {
                (fingerprint.with_bytes(layout.block_len(edge)), layout.block_segments(edge))
            }
            _ => (*fingerprint, layout.segments),
        };
        ranks.iter().for_each(|&rank| self.add_peer(rank, 0));
        (segment < segments).then(|| Header::unnamed(segment, kind, fingerprint))
    }

    /// Lists the piece of `spot`, even if it is empty, and gives its length.
    fn whole(&mut self, spot: Spot) -> usize {
        let piece = self.piece(spot);
        self.script.spans.push(piece);
        piece.len()
    }

    /// Lists the pieces of `spots`, joining neighbours, and gives their length.
    #[inline]
    fn gather(&mut self, spots: &[Spot]) -> usize {
        let mut len = 0;
        for &spot in spots {
            let piece = self.piece(spot);
            match self
                .script
                .spans
                .last_mut()
                .filter(|_| len > 0)
                .and_then(|last| Some((last.join(piece)?, last)))
            {
                Some((joined, last)) => *last = joined,
                None if piece.is_empty() => {}
                None => self.script.spans.push(piece),
            }
            len += piece.len();
        }
        len
    }

    /// Lists a reduction's spans, with gaps for what will arrive, and gives a message's length.
    fn operands(&mut self, dst: &[Spot], sources: &[Operand]) -> usize {
        for (position, source) in sources.iter().enumerate() {
            if let Operand::Arriving(from) = *source {
                self.add_peer(from, 1 + position);
            }
        }
        let mut len = 0;
        for (index, &spot) in dst.iter().enumerate() {
            let result = self.piece(spot);
            if !result.is_empty() {
                len += result.len();
                self.script.spans.push(result);
                for source in sources {
                    let span = if let Operand::Local(spots) = source {
                        self.piece(spots[index])
                    } else {
                        Span::EMPTY
                    };
                    self.script.spans.push(span);
                }
            }
        }
        len
    }
}
