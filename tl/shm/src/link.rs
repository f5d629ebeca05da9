//! Messages over the rings. Short data travels in its cell; longer data in a slot of the pool.

use tutti_component::{
    Activity, Capabilities, Collective, HostBuffer, Peer, PeerId, Result, Span, TeamShape, bail, error,
};
use tutti_engine::{Arrival, Header, Key, Link, Loan, Pace};

use crate::atomic::Ordering::Relaxed;
use crate::meeting::{Meetings, Theirs};
use crate::pool::{LARGE_SLOT, Pool};
use crate::ring::{BODY, Cell, Consumer, Producer};
use crate::segment::{CELLS, LaneMapping, claim_line};
use crate::{CAN_PULL, defaults, single_copy};

const HEADER_WORDS: usize = size_of::<Header>() / 8;
const INLINE_WORDS: usize = BODY - HEADER_WORDS;
const INLINE_BYTES: usize = INLINE_WORDS * 8;

/// In the place of an offset into the pool: the data is in the lane's reserved slot.
const IN_RESERVE: u64 = u64::MAX;

/// What a published cell keeps busy.
#[derive(Clone, Copy)]
enum Held {
    Nothing,
    Slot(u16),
    Reserve,
}

/// Both directions between this context and one peer.
struct Pair {
    ours: LaneMapping,
    theirs: Theirs,
    producer: Producer<CELLS>,
    consumer: Consumer<CELLS>,
    /// By cell.
    held: [Held; CELLS],
    /// The slots of each class that this peer holds.
    holdings: [u16; 2],
    is_reserve_busy: bool,
}

impl Pair {
    /// Takes back what the peer has finished with. It costs a cache miss, so it waits for a need.
    fn reclaim(&mut self, pool: &mut Pool) {
        let freed = self.producer.reclaim(&self.theirs.lane.lane().finished.0);
        let holds_any = self.holdings != [0; 2] || self.is_reserve_busy;
        for position in if holds_any { freed } else { 0..0 } {
            match std::mem::replace(&mut self.held[position as usize % CELLS], Held::Nothing) {
                Held::Nothing => {}
                Held::Slot(slot) => self.holdings[pool.release(slot)] -= 1,
                Held::Reserve => self.is_reserve_busy = false,
            }
        }
    }

    /// Whether the peer can be sent another cell, with a slot of `class` if that is given.
    #[inline]
    fn has_room(&mut self, pool: &mut Pool, class: Option<usize>) -> bool {
        let fits = |pair: &Self, pool: &Pool| {
            !pair.producer.is_full() && class.is_none_or(|class| pair.holdings[class] < pool.share(class))
        };
        fits(self, pool) || {
            self.reclaim(pool);
            fits(self, pool)
        }
    }

    /// Sends a cell with `data` inside.
    #[inline(always)]
    fn push_inline(&mut self, header: &Header, data: Span) {
        let head: &[u64; HEADER_WORDS] = bytemuck::cast_ref(header);
        let (cells, words) = (&self.ours.lane().cells, data.len().div_ceil(8));
        self.producer.push(cells, data.len() as u32, head, words, |index| data.word(index).to_le());
        self.claim_next_cell();
    }

    /// Sends a cell that points to `len` bytes at `offset`.
    #[inline]
    fn push_staged(&mut self, header: &Header, len: usize, offset: u64, held: Held) {
        self.held[self.producer.tail as usize % CELLS] = held;
        let head: &[u64; HEADER_WORDS] = bytemuck::cast_ref(header);
        self.producer.push(&self.ours.lane().cells, len as u32, head, 1, |_| offset);
        self.claim_next_cell();
    }

    /// The peer will not look at the next cell until its next call, so its line can be had now.
    #[inline(always)]
    fn claim_next_cell(&self) {
        claim_line((&raw const self.ours.lane().cells[self.producer.tail as usize % CELLS]).addr());
    }

    /// Asks the peer to make room, and returns the number of peers sent to: none.
    fn refuse(&self) -> usize {
        let blocked_at = &self.ours.lane().blocked_at.0;
        if blocked_at.load(Relaxed) != self.producer.tail {
            blocked_at.store(self.producer.tail, Relaxed);
        }
        0
    }

    #[inline(always)]
    fn find(&self, is_wanted: impl Fn(&Cell) -> bool) -> Result<Option<Arrival>> {
        let Theirs { lane, pool, .. } = &self.theirs;
        let Some((handle, len, cell)) = self.consumer.find(&lane.lane().cells, is_wanted) else {
            return Ok(None);
        };
        let header: [u64; HEADER_WORDS] = std::array::from_fn(|word| cell.body[word].load(Relaxed));
        let (len, rest) = (len as usize, &cell.body[HEADER_WORDS..]);
        let data = match rest[0].load(Relaxed) {
            _ if len <= INLINE_BYTES => lane.lend(rest, len),
            IN_RESERVE if len <= LARGE_SLOT => lane.reserved_slot().slice(0, len),
            offset if offset.saturating_add(len as u64) <= pool.span().len() as u64 => {
                pool.span().slice(offset as usize, len)
            }
            _ => bail!(Failed, "its message lies outside its shared memory"),
        };
        Ok(Some(Arrival { header: bytemuck::cast(header), data, handle }))
    }
}

pub struct ShmLink {
    /// Indexed by peer.
    pairs: Vec<Option<Pair>>,
    /// Made once there is a local peer, and so a need.
    pool: Option<Pool>,
    meetings: Meetings,
    /// Where the parts of a short message are put together.
    joined: HostBuffer,
}

#[inline(always)]
fn pair(pairs: &mut [Option<Pair>], peer: PeerId) -> &mut Pair {
    pairs[peer as usize].as_mut().expect("the ranks of a team on one node are connected")
}

#[inline]
fn concatenate(dst: Span, parts: &[Span]) {
    let mut offset = 0;
    for &part in parts {
        dst.slice(offset, part.len()).copy_from(part);
        offset += part.len();
    }
}

impl ShmLink {
    pub fn new(endpoint: u64, tries_single_copy: bool) -> Result<Self> {
        let (meetings, joined) =
            (Meetings::new(endpoint, tries_single_copy)?, HostBuffer::new(INLINE_BYTES)?);
        Ok(Self { pairs: Vec::new(), pool: None, meetings, joined })
    }

    #[inline(never)]
    fn multicast_inline(&mut self, to: &[PeerId], header: Header, data: Span) -> usize {
        for (sent, &peer) in to.iter().enumerate() {
            match pair(&mut self.pairs, peer) {
                pair if !pair.producer.is_full() => pair.push_inline(&header, data),
                _ => return sent + self.send_slowly(&to[sent..], header, &[data]),
            }
        }
        to.len()
    }

    /// Sends what needs a slot, comes in parts, or meets a ring that looks full.
    #[inline(never)]
    fn send_slowly(&mut self, to: &[PeerId], header: Header, data: &[Span]) -> usize {
        let (pairs, pool) = (&mut self.pairs[..], self.pool.as_mut().expect("there is a peer"));
        let len = data.iter().map(|part| part.len()).sum();
        let class = (len > INLINE_BYTES).then(|| Pool::class_for(len));
        let ready = to.iter().take_while(|&&peer| pair(pairs, peer).has_room(pool, class)).count();
        if ready == 0 {
            return pair(pairs, to[0]).refuse();
        }
        let Some(class) = class else {
            let joined = self.joined.span().slice(0, len);
            concatenate(joined, data);
            to[..ready].iter().for_each(|&peer| pair(pairs, peer).push_inline(&header, joined));
            return ready;
        };

        if !pool.has_free(class) {
            pairs
                .iter_mut()
                .flatten()
                .filter(|pair| pair.holdings[class] > 0)
                .for_each(|pair| pair.reclaim(pool));
        }
        if let Some((slot, offset, memory)) = pool.take(len, ready) {
            concatenate(memory, data);
            for &peer in &to[..ready] {
                let pair = pair(pairs, peer);
                pair.holdings[class] += 1;
                pair.push_staged(&header, len, offset, Held::Slot(slot));
            }
            return ready;
        }

        // Whoever holds the pool, one message to this peer depends on this peer alone.
        let pair = pair(pairs, to[0]);
        pair.reclaim(pool);
        if std::mem::replace(&mut pair.is_reserve_busy, true) {
            return pair.refuse();
        }
        concatenate(pair.ours.reserved_slot(), data);
        pair.push_staged(&header, len, IN_RESERVE, Held::Reserve);
        1
    }
}

impl Link for ShmLink {
    const BORROWS: bool = false;

    fn address(&self) -> Vec<u8> {
        self.meetings.address()
    }

    fn connect(&mut self, group: &[Peer<'_>]) -> Result<()> {
        let known = group.iter().map(|peer| peer.id as usize + 1).fold(self.pairs.len(), usize::max);
        self.pairs.resize_with(known, || None);
        let is_new =
            |peer: &&Peer<'_>| peer.is_local && peer.id != 0 && self.pairs[peer.id as usize].is_none();
        let strangers: Vec<_> = group.iter().filter(is_new).collect();
        let mut pool = Ok(());
        if self.pool.is_none() && !strangers.is_empty() {
            pool = self.meetings.make_pool(strangers.len() + 1).map(|pool| self.pool = Some(pool));
        }
        strangers.into_iter().try_for_each(|peer| self.meetings.invite(peer, pool.as_ref().copied()))
    }

    fn poll_connect(&mut self) -> Result<bool> {
        Ok(self.meetings.poll())
    }

    fn finish_connect(&mut self, group: &[PeerId]) -> Result<Capabilities> {
        self.meetings.poll();
        let mut outcome = Ok(CAN_PULL);
        for &peer in group {
            match self.meetings.admit(peer) {
                Some(Ok((ours, theirs))) => {
                    let (producer, consumer, holdings) = Default::default();
                    let held = [Held::Nothing; CELLS];
                    self.pairs[peer as usize] = Some(Pair {
                        ours,
                        theirs,
                        producer,
                        consumer,
                        held,
                        holdings,
                        is_reserve_busy: false,
                    });
                }
                Some(Err(error)) => outcome = outcome.and(Err(error)),
                None => {}
            }
            if self.pairs[peer as usize].as_ref().is_some_and(|pair| pair.theirs.readable.is_none()) {
                outcome = outcome.and(Ok(0));
            }
        }
        outcome
    }

    #[inline]
    fn max_message(&self) -> usize {
        LARGE_SLOT
    }

    #[inline]
    fn pace(shape: &TeamShape, call: &Collective<'_>, is_pulling: bool) -> Pace {
        defaults::pace(shape, call, is_pulling)
    }

    #[inline(always)]
    fn send(&mut self, to: &[PeerId], header: &Header, data: &[Span], _: Loan) -> Result<usize> {
        let inline = match *data {
            [] => Span::EMPTY,
            [only] if only.len() <= INLINE_BYTES => only,
            _ => return Ok(self.send_slowly(to, *header, data)),
        };
        if let [peer] = *to
            && let pair = pair(&mut self.pairs, peer)
            && !pair.producer.is_full()
        {
            pair.push_inline(header, inline);
            return Ok(1);
        }
        Ok(self.multicast_inline(to, *header, inline))
    }

    #[inline(always)]
    fn find(&mut self, from: PeerId, key: &Key) -> Result<Option<Arrival>> {
        let key: [u64; 3] = bytemuck::cast(*key);
        let differs = |cell: &Cell, word: usize| cell.body[word].load(Relaxed) ^ key[word];
        pair(&mut self.pairs, from).find(|cell| differs(cell, 0) | differs(cell, 1) | differs(cell, 2) == 0)
    }

    #[inline(always)]
    fn poll(&mut self) -> Activity {
        if let Some(pool) = &mut self.pool {
            pool.warm_up();
        }
        Activity::Idle
    }

    fn oldest(&mut self, from: PeerId) -> Result<Option<Arrival>> {
        pair(&mut self.pairs, from).find(|_| true)
    }

    #[inline(always)]
    fn release(&mut self, from: PeerId, handle: u64) {
        let pair = pair(&mut self.pairs, from);
        pair.consumer.finish(handle, &pair.ours.lane().finished.0);
    }

    fn senders(&mut self, peers: &mut Vec<PeerId>) {
        peers.extend((0..).zip(&self.pairs).filter(|(_, pair)| pair.is_some()).map(|(peer, _)| peer));
    }

    fn needs_room(&mut self, from: PeerId) -> bool {
        let pair = pair(&mut self.pairs, from);
        pair.theirs.lane.lane().blocked_at.0.load(Relaxed) > pair.consumer.head
    }

    fn can_pull(capabilities: Capabilities) -> bool {
        capabilities & CAN_PULL != 0
    }

    fn pull(&mut self, from: PeerId, address: u64, dst: Span, witness: u64) -> Result<u64> {
        let pid = pair(&mut self.pairs, from).theirs.readable.expect("all ranks agreed that they can pull");
        single_copy::pull(pid, address, dst, witness).map_err(|cause| {
            error!(
                Failed,
                "cannot read the memory of process {pid}: {cause}; UCC_TL_SHM_SINGLE_COPY=n avoids that"
            )
        })
    }
}
