//! Carries out a program's instructions for one segment. Each returns whether it has finished.

use tutti_component::{Error, PeerId, Rank, ReduceOp, Reduction, Result, Span, Store, Ticket, bail, error};

use crate::layout::Spot;
use crate::message::Kind;
use crate::program::{Instruction, Op, Operand};
use crate::task::{Call, Cursor, Tools};
use crate::{Arrival, Header, Key, Link, Loan, Pace, Received};

/// The sender's address, the witness's address, and the number that the witness holds.
type OfferBody = [u64; 3];

/// Lists that instructions fill afresh, kept so that they do not allocate.
#[derive(Default)]
pub(crate) struct Operands {
    peers: Vec<PeerId>,
    spans: Vec<Span>,
    arrivals: Vec<(PeerId, Arrival)>,
}

pub(crate) struct SegmentRun<'a, 'b, L> {
    pub call: &'a Call,
    pub cursor: &'a mut Cursor,
    pub segment: usize,
    pub scratch: Span,
    pub loan: Loan,
    pub tools: &'a mut Tools<'b, L>,
}

impl<L: Link> SegmentRun<'_, '_, L> {
    /// Runs from the cursor until something has to wait, and says whether the segment is complete.
    pub fn run(mut self, program: &[Instruction]) -> Result<bool> {
        loop {
            if self.cursor.pending != Ticket::DONE {
                if !self.tools.executor.is_done(self.cursor.pending)? {
                    return Ok(false);
                }
                self.cursor.pending = Ticket::DONE;
            }
            let next = program.get(self.cursor.step as usize);
            let needs_loan_back = next.is_none_or(|next| next.overwrites_sent) && !self.cursor.is_placing;
            if L::BORROWS && needs_loan_back && self.tools.mailbox.link.holds(self.loan)? {
                return Ok(false);
            }
            let Some(instruction) = next else { return Ok(true) };
            let store = if instruction.is_last_touch { self.call.final_store } else { Store::Cached };
            let has_finished = match &instruction.op {
                Op::Send { to, spots } => self.send(to, spots),
                Op::Receive { from, spots } => self.receive(*from, spots, store),
                Op::Reduce { dst, sources, is_final } => self.reduce(dst, sources, *is_final, store),
                Op::Copy { dst, src } => self.copy(dst, src, store),
                Op::Offer { to, spot } => self.offer(to, *spot),
                Op::Pull { from, spot } => self.pull(*from, *spot),
                Op::Signal { to, kind, edge } => self.signal(*to, *kind, *edge),
                Op::Await { from, kind, edge } => self.await_signal(*from, *kind, *edge),
            }?;
            if !has_finished {
                return Ok(false);
            }
            (self.cursor.step, self.cursor.peers_done) = (self.cursor.step + 1, 0);
            self.tools.has_moved = true;
        }
    }

    #[inline]
    fn piece(&self, spot: Spot) -> Span {
        self.call.layout.piece(spot, self.segment, self.scratch)
    }

    /// The header of a message about `edge` in `segment`, unless the block has ended before it.
    #[inline]
    fn header(&self, kind: Kind, segment: usize, edge: Option<&Spot>) -> Option<Header> {
        let mut header =
            Header { key: Key::new(self.call.name, segment, kind), fingerprint: self.call.fingerprint };
        let mut segments = self.call.layout.segments;
        if let Some(&edge) = edge.filter(|_| self.call.has_private_counts) {
            header.fingerprint.bytes = self.call.layout.block_len(edge) as u64;
            segments = self.call.layout.block_segments(edge);
        }
        (segment < segments).then_some(header)
    }

    /// Lists the pieces of `spots` in `operands.spans`, joining neighbours, and gives their length.
    #[inline]
    fn gather(&mut self, spots: &[Spot]) -> usize {
        self.tools.operands.spans.clear();
        let mut len = 0;
        for &spot in spots {
            let piece = self.piece(spot);
            let spans = &mut self.tools.operands.spans;
            len += piece.len();
            match spans.last_mut().and_then(|last| Some((last.join(piece)?, last))) {
                Some((joined, last)) => *last = joined,
                None if piece.is_empty() => {}
                None => spans.push(piece),
            }
        }
        len
    }

    #[inline]
    fn send(&mut self, to: &[Rank], spots: &[Spot]) -> Result<bool> {
        let Some(header) = self.header(Kind::Data, self.segment, spots.first()) else { return Ok(true) };
        match self.gather(spots) {
            len if len > self.tools.mailbox.link.max_message() => self.send_fragments(to, header, len),
            _ => self.transmit(to, &header),
        }
    }

    /// Sends `operands.spans` to the ranks that have not had it yet.
    #[inline]
    fn transmit(&mut self, to: &[Rank], header: &Header) -> Result<bool> {
        let Tools { mailbox, peers, operands, has_moved, .. } = &mut *self.tools;
        while let rest @ [first, ..] = &to[self.cursor.peers_done as usize..] {
            let rest = if let [only] = rest {
                std::slice::from_ref(&peers[*only as usize])
            } else {
                operands.peers.clear();
                operands.peers.extend(rest.iter().map(|&rank| peers[rank as usize]));
                &operands.peers
            };
            match mailbox.send(rest, header, &operands.spans, self.loan).map_err(blame(*first))? {
                0 => return Ok(false),
                sent => self.cursor.peers_done += sent as u32,
            }
            *has_moved = true;
        }
        Ok(true)
    }

    #[cold]
    fn send_fragments(&mut self, to: &[Rank], mut header: Header, len: usize) -> Result<bool> {
        header.key = header.key.with_kind(Kind::Fragment);
        let Tools { mailbox, peers, operands, has_moved, .. } = &mut *self.tools;
        while let Some(&rank) = to.get(self.cursor.peers_done as usize) {
            let (start, mut offset) = (self.cursor.bytes_done, 0);
            let end = len.min(start + mailbox.link.max_message());
            let clip = |span: &Span| {
                let (from, until) =
                    (start.max(offset) - offset, end.clamp(offset, offset + span.len()) - offset);
                offset += span.len();
                (from < until).then(|| span.slice(from, until - from))
            };
            let fragment: Vec<_> = operands.spans.iter().filter_map(clip).collect();
            if mailbox.send(&[peers[rank as usize]], &header, &fragment, self.loan).map_err(blame(rank))? == 0
            {
                return Ok(false);
            }
            *has_moved = true;
            self.cursor.bytes_done = end % len;
            self.cursor.peers_done += u32::from(end == len);
        }
        Ok(true)
    }

    #[inline]
    fn receive(&mut self, from: Rank, spots: &[Spot], store: Store) -> Result<bool> {
        let Some(expected) = self.header(Kind::Data, self.segment, spots.first()) else { return Ok(true) };
        let (len, peer) = (self.gather(spots), self.tools.peers[from as usize]);
        let Tools { mailbox, operands, executor, .. } = &mut *self.tools;
        let received = match L::BORROWS && self.cursor.is_placing {
            true => mailbox.link.receive(peer, &expected, &operands.spans, self.loan),
            false => mailbox.receive(peer, &expected, &operands.spans, len, self.loan),
        };
        let received = received.map_err(blame(from))?;
        self.cursor.is_placing = matches!(received, Received::Placing);
        let Received::Lent(arrival) = received else { return Ok(matches!(received, Received::Placed)) };
        check(self.call, from, &arrival, &expected, len)?;
        let mut offset = 0;
        for &dst in &operands.spans {
            let src = arrival.data.slice(offset, dst.len());
            offset += dst.len();
            // Only host memory is received into, whatever the call's executor is.
            match store {
                Store::Streaming => _ = executor.copy(dst, src, store)?,
                Store::Cached => dst.copy_from(src),
            }
        }
        mailbox.release(peer, &arrival);
        Ok(true)
    }

    /// The checked message from `from`, if it has arrived.
    #[inline]
    fn find(&mut self, from: Rank, expected: &Header, len: usize) -> Result<Option<(PeerId, Arrival)>> {
        let peer = self.tools.peers[from as usize];
        let Some(arrival) = self.tools.mailbox.find(peer, &expected.key, len).map_err(blame(from))? else {
            return Ok(None);
        };
        check(self.call, from, &arrival, expected, len)?;
        Ok(Some((peer, arrival)))
    }

    #[inline]
    fn reduce(&mut self, dst: &[Spot], sources: &[Operand], is_final: bool, store: Store) -> Result<bool> {
        let expected = Header {
            key: Key::new(self.call.name, self.segment, Kind::Data),
            fingerprint: self.call.fingerprint,
        };
        let len = dst.iter().map(|&spot| self.piece(spot).len()).sum();
        // While one source is late, the ones before it are not looked up again and again.
        if let Some(&Operand::Arriving(late)) = sources.get(self.cursor.peers_done as usize)
            && self.cursor.peers_done > 1
            && self.find(late, &expected, len)?.is_none()
        {
            return Ok(false);
        }
        self.tools.operands.arrivals.clear();
        for (position, source) in sources.iter().enumerate() {
            if let Operand::Arriving(from) = *source {
                let Some(arrival) = self.find(from, &expected, len)? else {
                    self.cursor.peers_done = position as u32;
                    return Ok(false);
                };
                self.tools.operands.arrivals.push(arrival);
            }
        }

        let Call { layout, datatype, op, .. } = self.call;
        let Tools { mailbox, operands: Operands { spans, arrivals, .. }, executor, peers, .. } =
            &mut *self.tools;
        let divisor = if is_final && *op == ReduceOp::Avg { peers.len() as u32 } else { 1 };
        let mut offset = 0;
        for (index, &spot) in dst.iter().enumerate() {
            let dst = layout.piece(spot, self.segment, self.scratch);
            let mut arrived = arrivals.iter().map(|(_, arrival)| arrival.data.slice(offset, dst.len()));
            spans.clear();
            spans.extend(sources.iter().map(|source| match source {
                Operand::Local(spots) => layout.piece(spots[index], self.segment, self.scratch),
                Operand::Arriving(_) => arrived.next().unwrap_or_default(),
            }));
            offset += dst.len();
            if !dst.is_empty() {
                self.cursor.pending =
                    executor.reduce(&Reduction { dst, sources: spans, datatype, op: *op, divisor, store })?;
            }
        }
        arrivals.iter().for_each(|(peer, arrival)| mailbox.release(*peer, arrival));
        Ok(true)
    }

    #[inline]
    fn copy(&mut self, dst: &[Spot], src: &[Spot], store: Store) -> Result<bool> {
        for (&dst, &src) in dst.iter().zip(src) {
            let (dst, src) = (self.piece(dst), self.piece(src));
            if !dst.is_empty() && dst != src {
                self.cursor.pending = self.tools.executor.copy(dst, src, store)?;
            }
        }
        Ok(true)
    }

    fn offer(&mut self, to: &[Rank], spot: Spot) -> Result<bool> {
        let Some(header) = self.header(Kind::Offer, self.segment, Some(&spot)) else { return Ok(true) };
        let witness = self.call.witness.as_ref().expect("a pulling task has a witness").span();
        let (number, body) = (witness.slice(0, 8), witness.slice(8, size_of::<OfferBody>()));
        let mut words: OfferBody = [self.piece(spot).address() as u64, number.address() as u64, 0];
        number.read(bytemuck::bytes_of_mut(&mut words[2]));
        body.write(bytemuck::bytes_of(&words));
        self.tools.operands.spans.clear();
        self.tools.operands.spans.push(body);
        self.transmit(to, &header)
    }

    fn pull(&mut self, from: Rank, spot: Spot) -> Result<bool> {
        let Some(expected) = self.header(Kind::Offer, self.segment, Some(&spot)) else { return Ok(true) };
        let Some((peer, offer)) = self.find(from, &expected, size_of::<OfferBody>())? else {
            return Ok(false);
        };
        let mut words = OfferBody::default();
        offer.data.read(bytemuck::bytes_of_mut(&mut words));
        self.tools.mailbox.release(peer, &offer);
        let ([address, witness, number], dst) = (words, self.piece(spot));
        if self.tools.mailbox.link.pull(peer, address, dst, witness).map_err(blame(from))? != number {
            bail!(Failed, "rank {from} gave up the call before its data had been read");
        }
        Ok(true)
    }

    fn signal(&mut self, to: Rank, kind: Kind, edge: Spot) -> Result<bool> {
        let segment = self.segment + if kind == Kind::Grant { Pace::CREDIT } else { 0 };
        let Some(header) = self.header(kind, segment, Some(&edge)) else { return Ok(true) };
        self.tools.operands.spans.clear();
        self.transmit(&[to], &header)
    }

    fn await_signal(&mut self, from: Rank, kind: Kind, edge: Spot) -> Result<bool> {
        let is_due = kind != Kind::Grant || self.segment >= Pace::CREDIT;
        let Some(expected) = self.header(kind, self.segment, Some(&edge)).filter(|_| is_due) else {
            return Ok(true);
        };
        let signal = self.find(from, &expected, 0)?;
        Ok(signal.inspect(|(peer, arrival)| self.tools.mailbox.release(*peer, arrival)).is_some())
    }
}

fn blame(rank: Rank) -> impl FnOnce(Error) -> Error {
    move |error| error.during(format_args!("rank {rank}"))
}

/// Refuses a message that its sender made for a different call than this rank's.
#[inline]
fn check(call: &Call, from: Rank, arrival: &Arrival, expected: &Header, len: usize) -> Result<()> {
    if arrival.header.fingerprint == expected.fingerprint && arrival.data.len() == len {
        return Ok(());
    }
    Err(mismatch(call.rank, from, arrival, expected, len))
}

#[cold]
fn mismatch(rank: Rank, from: Rank, arrival: &Arrival, expected: &Header, len: usize) -> Error {
    let (ours, theirs) = (expected.fingerprint, arrival.header.fingerprint);
    if ours == theirs {
        let sent = arrival.data.len();
        error!(
            InvalidParam,
            "mismatched counts in {ours}: rank {from} sent {sent} bytes where rank {rank} expects {len}"
        )
    } else {
        error!(InvalidParam, "mismatched calls: rank {rank} called {ours}, but rank {from} called {theirs}")
    }
}
