//! The peers of one context, and how channels to them come to be open.
//!
//! Whoever needs a channel dials it, receivers too, so that neither waits for a peer that cannot
//! be reached. When both dial at once, the dial from the lower endpoint wins.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tutti_component::{Error, Peer, PeerId, Result, Settings, error};
use tutti_engine::Key;
use tutti_net::{Filter, LocalAddress};

use crate::channel::{Channel, State};
use crate::config::{self, ChannelBounds};
use crate::dial::{Dial, Errand};
use crate::door::{Caller, Door};
use crate::socket::Socket;
use crate::wire::{Card, Claim};

/// The bytes of one peer's whole messages that wait to be asked for, over all its channels.
const ROOM: usize = 4 << 20;
/// The bytes that one call has in flight to a peer, over all its channels.
const WINDOW_BYTES: usize = 2 << 20;
/// The least time between two rounds of the door and the dials, each of which costs system calls.
const ROUND_TIME: Duration = Duration::from_micros(50);

/// A peer, and an index into its channels.
pub type ChannelId = (PeerId, usize);

pub struct Remote {
    endpoint: u64,
    card: Card,
    name: String,
    is_same_node: bool,
    /// The address that last led to it.
    proven: Option<SocketAddr>,
    /// The channels for data. One more after those is for flow control.
    stripes: usize,
    /// Empty until it is first spoken to.
    pub channels: Vec<Channel>,
}

impl Remote {
    /// The channel of a message. Flow control may be left unread, and closing a socket with unread
    /// bytes makes the kernel drop what it has yet to send, so it shares no connection with data.
    #[inline]
    pub fn channel_for(&self, key: &Key) -> usize {
        match self.stripes {
            stripes if key.is_control() => stripes,
            1 => 0,
            stripes => key.segment() as usize % stripes,
        }
    }

    #[cold]
    pub fn blame(&self, error: Error) -> Error {
        error.during(&self.name)
    }

    #[inline]
    fn channel(&mut self, index: usize) -> &mut Channel {
        if self.channels.is_empty() {
            self.channels.resize_with(self.stripes + 1, || Channel::new(ROOM / self.stripes));
        }
        &mut self.channels[index]
    }

    fn open(&mut self, index: usize, socket: Socket, ours: &[LocalAddress]) {
        if let (Some(from), Some(to)) = (socket.local_address(), socket.peer_address()) {
            let interface =
                ours.iter().find(|own| own.ip == from.ip()).map_or("unlisted", |own| &own.interface);
            let route = format!("to {}: {from} -> {to}, interface {interface}", self.name);
            match self.stripes {
                stripes if index < stripes => tracing::info!("channel {index} of {stripes} {route}"),
                _ => tracing::debug!("flow control {route}"),
            }
        }
        socket.widen_window(WINDOW_BYTES / self.stripes);
        self.channel(index).state = State::Open(socket);
    }
}

pub struct Network {
    endpoint: u64,
    local: Vec<LocalAddress>,
    bounds: ChannelBounds,
    connect_timeout: Duration,
    door: Door,
    /// Indexed by peer.
    remotes: Vec<Option<Remote>>,
    by_endpoint: FxHashMap<u64, PeerId>,
    dialing: Vec<ChannelId>,
    last_round: Instant,
    /// The most channels for data to any peer.
    pub widest: usize,
}

impl Network {
    pub fn open(endpoint: u64, settings: &Settings) -> Result<Self> {
        let local = tutti_net::local_addresses(&Filter::from_settings(settings))?;
        Ok(Self {
            endpoint,
            door: Door::open(&local)?,
            local,
            bounds: ChannelBounds::new(settings),
            connect_timeout: config::connect_timeout(settings),
            remotes: Vec::new(),
            by_endpoint: FxHashMap::default(),
            dialing: Vec::new(),
            last_round: Instant::now(),
            widest: 1,
        })
    }

    pub fn card(&self) -> Card {
        Card { secret: self.door.secret, addresses: self.door.addresses(), channels: self.bounds }
    }

    pub fn meet(&mut self, group: &[Peer<'_>]) -> Result<()> {
        for peer in group.iter().filter(|peer| peer.id != 0) {
            self.remotes.resize_with(self.remotes.len().max(peer.id as usize + 1), || None);
            let slot @ None = &mut self.remotes[peer.id as usize] else { continue };
            let name = format!("process {} on {}", peer.pid, peer.host);
            let card: Card = postcard::from_bytes(peer.address)
                .map_err(|cause| error!(Failed, "the address of {name} is damaged: {cause}"))?;
            let stripes = self.bounds.agree(card.channels, peer.is_local, group.len());
            let (endpoint, is_same_node, channels) = (peer.endpoint, peer.is_local, Vec::new());
            *slot = Some(Remote { endpoint, card, name, is_same_node, proven: None, stripes, channels });
            self.by_endpoint.insert(endpoint, peer.id);
            self.widest = self.widest.max(stripes);
        }
        Ok(())
    }

    #[inline]
    pub fn remote(&mut self, peer: PeerId) -> &mut Remote {
        remote(&mut self.remotes, peer)
    }

    #[inline]
    pub fn channel(&mut self, (peer, index): ChannelId) -> &mut Channel {
        self.remote(peer).channel(index)
    }

    /// Every channel to every peer that has been spoken to.
    pub fn channels(&mut self) -> impl Iterator<Item = (PeerId, &mut Channel)> {
        let known = (0..).zip(&mut self.remotes).filter_map(|(peer, remote)| Some((peer, remote.as_mut()?)));
        known.flat_map(|(peer, remote)| remote.channels.iter_mut().map(move |channel| (peer, channel)))
    }

    /// Dials the channel unless it has been.
    #[inline]
    pub fn need(&mut self, id: ChannelId) -> &mut Channel {
        if self.channel(id).needs_dial() {
            self.dial(id);
        }
        self.channel(id)
    }

    #[cold]
    fn dial(&mut self, id @ (peer, channel): ChannelId) {
        let remote = remote(&mut self.remotes, peer);
        let mut routes = tutti_net::routes(&self.local, &remote.card.addresses, remote.is_same_node);
        routes.sort_by_key(|&address| Some(address) != remote.proven);
        let errand = Errand {
            secret: remote.card.secret,
            from: self.endpoint,
            channel,
            timeout: self.connect_timeout,
        };
        remote.channel(channel).state = State::Dialing(Box::new(Dial::new(errand, routes, Instant::now())));
        self.dialing.push(id);
    }

    #[inline]
    pub fn is_dialing(&self) -> bool {
        !self.dialing.is_empty()
    }

    /// Answers the door and advances the dials, and says whether a dial has ended.
    #[cold]
    pub fn attend(&mut self) -> bool {
        let now = Instant::now();
        if now - self.last_round < ROUND_TIME {
            return false;
        }
        self.door.members(now).into_iter().for_each(|caller| self.admit(caller));
        let before = self.dialing.len();
        self.dialing.retain(|&(peer, index)| {
            let remote = remote(&mut self.remotes, peer);
            let State::Dialing(dial) = &mut remote.channels[index].state else { return false };
            match dial.advance(now) {
                Ok(None) => return true,
                Ok(Some((socket, address))) => {
                    remote.proven = Some(address);
                    remote.open(index, socket, &self.local);
                }
                Err(error) => {
                    remote.channels[index].state = State::Unreached(error.during("cannot connect"), now)
                }
            }
            false
        });
        self.last_round = Instant::now();
        self.dialing.len() < before
    }

    fn admit(&mut self, caller: Caller) {
        let Some(&peer) = self.by_endpoint.get(&caller.hello.from) else { return };
        let remote = remote(&mut self.remotes, peer);
        if caller.hello.channel > remote.stripes as u64 {
            return;
        }
        let (index, has_priority) = (caller.hello.channel as usize, remote.endpoint < self.endpoint);
        let claim = match remote.channel(index).state {
            State::Unused | State::Unreached(..) => Claim::Welcome,
            State::Dialing(_) if has_priority => Claim::Welcome,
            State::Dialing(_) | State::Open(_) => Claim::Taken,
            State::Draining(..) | State::Ended(_) => return,
        };
        if let Some(socket) = self.door.answer(caller, claim).filter(|_| claim == Claim::Welcome) {
            remote.open(index, socket, &self.local);
        }
    }
}

#[inline]
fn remote(remotes: &mut [Option<Remote>], peer: PeerId) -> &mut Remote {
    remotes[peer as usize].as_mut().expect("the ranks of a team have met")
}
