//! The engine's messages over channels.

use tutti_component::{Activity, Capabilities, Collective, Peer, PeerId, Result, Settings, Span, TeamShape};
use tutti_engine::{Arrival, Header, Key, Link, Loan, Pace, Received};

use crate::channel::State;
use crate::inbox::{Place, Wish};
use crate::network::{ChannelId, Network};
use crate::socket;
use crate::spans::total;
use crate::wire::MAX_MESSAGE;
use crate::workspace::Workspace;

/// The engine listens for flow control when a send is refused. A receiver that keeps making room
/// would never cause that, so a send is refused whenever this many bytes have gone.
const BYTES_PER_REFUSAL: usize = 4 << 20;
/// What a message counts for beyond its data.
const MESSAGE_COST: usize = 512;
/// The reads that clear a socket of what failed calls have left in it, at most.
const CLEARING_READS: usize = 1024;

pub struct TcpLink {
    network: Network,
    workspace: Workspace,
    /// The channels whose outboxes may hold something.
    backlog: Vec<ChannelId>,
    /// By peer.
    sent_since_refusal: Vec<usize>,
    /// A forked child shares the sockets, and must leave their bytes alone.
    owner: u32,
}

impl TcpLink {
    pub fn open(endpoint: u64, settings: &Settings) -> Result<Self> {
        Ok(Self {
            network: Network::open(endpoint, settings)?,
            workspace: Workspace::new()?,
            backlog: Vec::new(),
            sent_since_refusal: Vec::new(),
            owner: std::process::id(),
        })
    }

    #[inline]
    fn channel_for(&mut self, peer: PeerId, key: &Key) -> ChannelId {
        (peer, self.network.remote(peer).channel_for(key))
    }

    /// Says whether the message was taken.
    #[inline]
    fn send_to(&mut self, peer: PeerId, header: &Header, data: &[Span], loan: Loan) -> Result<bool> {
        let (id, len) = (self.channel_for(peer, &header.key), total(data));
        let (channel, sent) = (self.network.need(id), &mut self.sent_since_refusal[peer as usize]);
        let was_empty = channel.outbox.is_empty();
        // No task waits for flow control to leave, so it is not queued.
        let must_wait = match header.key.is_control() {
            true => !(was_empty && matches!(channel.state, State::Open(_))),
            false => channel.outbox.is_full() || *sent > BYTES_PER_REFUSAL,
        };
        if must_wait {
            *sent = 0;
            return channel.check_outgoing().map(|()| false);
        }
        *sent += len + MESSAGE_COST;
        channel.send(header, data, len, loan, self.workspace.staging())?;
        if was_empty && !channel.outbox.is_empty() && !self.backlog.contains(&id) {
            self.backlog.push(id);
        }
        Ok(true)
    }

    /// Flow control comes unasked, so this neither dials nor fails.
    #[cold]
    fn find_control(&mut self, id: ChannelId, key: &Key) -> Option<Arrival> {
        if self.network.channel(id).socket().is_none() {
            self.network.attend();
        }
        let channel = self.network.channel(id);
        channel.read(Wish::Borrow(key), &mut self.workspace);
        channel.inbox.find(Some(key))
    }
}

/// An arrival whose handle also tells its channel.
#[inline]
fn from_channel(index: usize, arrival: Arrival) -> Arrival {
    Arrival { handle: arrival.handle << 8 | index as u64, ..arrival }
}

impl Link for TcpLink {
    const BORROWS: bool = true;

    fn address(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.network.card()).expect("a card is plain data")
    }

    fn connect(&mut self, group: &[Peer<'_>]) -> Result<()> {
        let known =
            group.iter().map(|peer| peer.id as usize + 1).fold(self.sent_since_refusal.len(), usize::max);
        self.sent_since_refusal.resize(known, 0);
        self.network.meet(group)
    }

    fn finish_connect(&mut self, _: &[PeerId]) -> Result<Capabilities> {
        Ok(0)
    }

    #[inline]
    fn max_message(&self) -> usize {
        MAX_MESSAGE
    }

    #[inline]
    fn pace(shape: &TeamShape, _: &Collective<'_>, _: bool) -> Pace {
        match shape.nodes {
            // Here a message has no way to travel and costs only the kernel's work, so few and long ones win.
            1 => Pace { segment: 512 << 10, window: 2 },
            _ => Pace { segment: 256 << 10, window: Pace::CREDIT },
        }
    }

    #[inline]
    fn min_window(&self) -> usize {
        self.network.widest
    }

    #[inline]
    fn send(&mut self, to: &[PeerId], header: &Header, data: &[Span], loan: Loan) -> Result<usize> {
        for (count, &peer) in to.iter().enumerate() {
            match self.send_to(peer, header, data, loan) {
                Ok(true) => {}
                // The engine blames the first peer, so an error waits until its peer is that.
                Err(error) if count == 0 => return Err(self.network.remote(peer).blame(error)),
                Ok(false) | Err(_) => return Ok(count),
            }
        }
        Ok(to.len())
    }

    #[inline]
    fn find(&mut self, from: PeerId, key: &Key) -> Result<Option<Arrival>> {
        let id = self.channel_for(from, key);
        if key.is_control() {
            return Ok(self.find_control(id, key).map(|arrival| from_channel(id.1, arrival)));
        }
        let channel = self.network.need(id);
        loop {
            if let Some(arrival) = channel.inbox.find(Some(key)) {
                return Ok(Some(from_channel(id.1, arrival)));
            } else if !channel.read(Wish::Borrow(key), &mut self.workspace) {
                return channel
                    .check_incoming()
                    .map(|()| None)
                    .map_err(|e| self.network.remote(from).blame(e));
            }
        }
    }

    #[inline]
    fn receive(&mut self, from: PeerId, expected: &Header, dst: &[Span], loan: Loan) -> Result<Received> {
        let (id, place) = (self.channel_for(from, &expected.key), Place { expected, dst, loan });
        let channel = self.network.need(id);
        loop {
            if channel.inbox.take_placed(loan) {
                return Ok(Received::Placed);
            } else if !channel.inbox.is_placing(loan) {
                if let Some(arrival) = channel.inbox.find(Some(&expected.key)) {
                    return Ok(Received::Lent(from_channel(id.1, arrival)));
                }
                channel.inbox.claim(place, &mut self.workspace);
            }
            if !channel.read(Wish::Place(place), &mut self.workspace) {
                let state =
                    if channel.inbox.is_placing(loan) { Received::Placing } else { Received::Nothing };
                return channel
                    .check_incoming()
                    .map(|()| state)
                    .map_err(|e| self.network.remote(from).blame(e));
            }
        }
    }

    fn oldest(&mut self, from: PeerId) -> Result<Option<Arrival>> {
        let mut channels = self.network.remote(from).channels.iter().enumerate();
        Ok(channels.find_map(|(index, channel)| Some(from_channel(index, channel.inbox.find(None)?))))
    }

    #[inline]
    fn release(&mut self, from: PeerId, handle: u64) {
        self.network.channel((from, handle as u8 as usize)).inbox.release(handle >> 8, &mut self.workspace);
    }

    fn senders(&mut self, peers: &mut Vec<PeerId>) {
        self.network.attend();
        let channels: Vec<_> = self.network.channels().collect();
        let mut is_readable = socket::readable(channels.iter().filter_map(|(_, c)| c.socket())).into_iter();
        for (peer, channel) in &channels {
            let has_bytes = channel.socket().is_some() && is_readable.next() == Some(true);
            if (has_bytes || channel.inbox.find(None).is_some()) && peers.last() != Some(peer) {
                peers.push(*peer);
            }
        }
    }

    fn needs_room(&mut self, from: PeerId) -> bool {
        let mut is_full = false;
        for channel in &mut self.network.remote(from).channels {
            while channel.read(Wish::Any, &mut self.workspace) {}
            is_full |= channel.inbox.is_full();
        }
        is_full
    }

    #[inline]
    fn poll(&mut self) -> Activity {
        self.workspace.turn += 1;
        let mut has_moved = std::mem::take(&mut self.workspace.has_moved);
        if self.network.is_dialing() {
            has_moved |= self.network.attend();
        }
        self.backlog.retain(|&id| {
            let channel = self.network.channel(id);
            has_moved |= channel.flush();
            !channel.outbox.is_empty()
        });
        if has_moved { Activity::Moved } else { Activity::Idle }
    }

    #[inline]
    fn holds(&mut self, loan: Loan) -> Result<bool> {
        let mut is_held = false;
        for &id in &self.backlog {
            let channel = self.network.channel(id);
            if channel.outbox.holds(loan) {
                channel.check_outgoing().map_err(|error| self.network.remote(id.0).blame(error))?;
                is_held = true;
            }
        }
        Ok(is_held)
    }

    fn recall(&mut self, loan: Loan) {
        self.network.channels().for_each(|(_, channel)| channel.recall(loan));
    }
}

impl Drop for TcpLink {
    /// Closing a socket with unread bytes would make the kernel drop what it has yet to send.
    fn drop(&mut self) {
        if self.owner != std::process::id() {
            return;
        }
        for socket in self.network.channels().filter_map(|(_, channel)| channel.socket()) {
            (0..CLEARING_READS).all(|_| socket.read_span(self.workspace.staging()).is_ok_and(|len| len > 0));
        }
    }
}
