//! Where connections come in. Anyone can knock, so a caller costs little until it shows a proof.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytemuck::{Zeroable, bytes_of_mut};
use rustix::io::Errno;
use tutti_component::{Result, Status};
use tutti_net::LocalAddress;

use crate::socket::{self, Socket};
use crate::wire::{Claim, Hello, Secret};

/// The callers that may wait at once. One more pushes out the oldest, which redials if it is a peer.
pub const LOBBY_SEATS: usize = 64;
/// How long a caller may take over its hello.
pub const HELLO_TIME: Duration = Duration::from_secs(5);

pub struct Caller {
    socket: Socket,
    dialed: SocketAddr,
    pub hello: Hello,
    hello_len: usize,
    since: Instant,
}

pub struct Door {
    pub secret: Secret,
    listeners: Vec<(Socket, SocketAddr)>,
    lobby: VecDeque<Caller>,
}

impl Door {
    /// Listens on each of `addresses` that allows it.
    pub fn open(addresses: &[LocalAddress]) -> Result<Self> {
        let (mut listeners, mut failure) = (Vec::new(), None);
        for local in addresses {
            let place = format!("{} ({})", local.ip, local.interface);
            match Socket::listen(local.scoped(local.ip, 0)) {
                Ok(socket) => listeners.extend(socket.local_address().map(|address| {
                    tracing::info!("listening on {address}, interface {}", local.interface);
                    (socket, address)
                })),
                Err(error) => {
                    let error = error.during(format_args!("cannot listen on {place}"));
                    if error.status() == Status::NoResource {
                        return Err(error);
                    }
                    tracing::info!("{error}");
                    failure.get_or_insert(error);
                }
            }
        }
        match failure.filter(|_| listeners.is_empty()) {
            Some(error) => Err(error),
            None => Ok(Self { secret: Secret::random()?, listeners, lobby: VecDeque::new() }),
        }
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.listeners.iter().map(|&(_, address)| address).collect()
    }

    /// The callers that have proved since the last call that they belong to the job.
    pub fn members(&mut self, now: Instant) -> Vec<Caller> {
        let listeners = self.listeners.iter().map(|(socket, _)| socket);
        let is_ready = socket::readable(listeners.chain(self.lobby.iter().map(|caller| &caller.socket)));
        let (has_knock, has_spoken) = is_ready.split_at(self.listeners.len());
        let mut members = Vec::new();
        for (caller, &has_spoken) in std::mem::take(&mut self.lobby).into_iter().zip(has_spoken) {
            if has_spoken {
                self.hear(caller, now, &mut members);
            } else {
                self.seat(caller, now);
            }
        }
        for listener in (0..has_knock.len()).filter(|&listener| has_knock[listener]) {
            for _ in 0..LOBBY_SEATS / 2 {
                let (socket, dialed) = &self.listeners[listener];
                match socket.accept() {
                    Ok(socket) => {
                        let hello = Hello::zeroed();
                        self.hear(
                            Caller { socket, dialed: *dialed, hello, hello_len: 0, since: now },
                            now,
                            &mut members,
                        );
                    }
                    // A task that needs the caller dials it too, and reports the shortage then.
                    Err(Errno::MFILE | Errno::NFILE) if self.lobby.pop_front().is_some() => {}
                    Err(_) => break,
                }
            }
        }
        members
    }

    fn hear(&mut self, mut caller: Caller, now: Instant, members: &mut Vec<Caller>) {
        let Ok(len) = caller.socket.read(&mut bytes_of_mut(&mut caller.hello)[caller.hello_len..]) else {
            return;
        };
        caller.hello_len += len;
        if caller.hello_len < size_of::<Hello>() {
            self.seat(caller, now);
        } else if caller.hello.is_from_member(&self.secret, caller.dialed) {
            members.push(caller);
        } else {
            tracing::debug!("dropped a connection to {} that lacks the job's secret", caller.dialed);
        }
    }

    fn seat(&mut self, caller: Caller, now: Instant) {
        if now - caller.since < HELLO_TIME {
            if self.lobby.len() == LOBBY_SEATS {
                self.lobby.pop_front();
            }
            self.lobby.push_back(caller);
        }
    }

    /// The bytes heard from each caller that is waiting.
    #[cfg(test)]
    pub fn heard(&self) -> Vec<usize> {
        self.lobby.iter().map(|caller| caller.hello_len).collect()
    }

    /// Answers a member, and gives its connection unless that has broken.
    pub fn answer(&self, caller: Caller, claim: Claim) -> Option<Socket> {
        let proof = caller.hello.prove(claim, &self.secret, caller.dialed);
        (caller.socket.write(&proof) == Ok(proof.len())).then_some(caller.socket)
    }
}
