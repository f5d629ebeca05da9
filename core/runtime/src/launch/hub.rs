//! Rank 0's side of the rendezvous.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use tutti_component::{Error, Rank, Result, bail, error};

use super::link::{self, Hello, Kind, Link};
use super::{Address, Job};
use crate::raw::Oob;

/// The most connections that have not said who they are. The oldest makes way for a new one, and
/// comes back if it was a rank.
const MAX_STRANGERS: usize = 64;
/// The most ranks that a message lists.
const MAX_NAMED: usize = 16;

pub(super) struct Hub {
    spokes: BTreeMap<Rank, Link>,
    timeout: Duration,
    deadline: Instant,
    /// Each rank's part of the present allgather.
    parts: Vec<Option<Vec<u8>>>,
    /// Its result, while that is being sent.
    gathered: Option<Vec<u8>>,
}

impl Hub {
    pub fn alone() -> Self {
        Self::new(Duration::ZERO)
    }

    fn new(timeout: Duration) -> Self {
        let deadline = Instant::now() + timeout;
        Self { spokes: BTreeMap::new(), timeout, deadline, parts: Vec::new(), gathered: None }
    }

    /// Listens until all other ranks have arrived.
    pub fn assemble(job: &Job, address: &Address, timeout: Duration) -> Result<Self> {
        let mut hub = Self::new(timeout);
        // The listener closes before any rank goes on, so a later meeting cannot reach this one.
        let outcome = hub.admit_all(job, address, address.listen()?);
        hub.share(outcome)?;
        hub.broadcast(Kind::Assembled, &[]);
        Ok(hub)
    }

    fn admit_all(&mut self, job: &Job, address: &Address, listener: OwnedFd) -> Result<()> {
        let began = Instant::now();
        let mut strangers = VecDeque::new();
        let mut last_refusal = String::new();
        while self.size() < job.size {
            if Instant::now() >= self.deadline {
                let absent = named((1..job.size).filter(|rank| !self.spokes.contains_key(rank)));
                let waited = began.elapsed().as_secs_f64();
                let limit = format_args!("within {waited:.0} s (UCC_RENDEZVOUS_TIMEOUT)");
                bail!(TimedOut, "{absent} of {} did not arrive at {address} {limit}{last_refusal}", job.size);
            }
            let sockets = self.spokes.values().chain(&strangers).map(Link::socket);
            let news = link::await_news(sockets.chain([&listener]), self.deadline);
            // An admitted rank has nothing to say until all have arrived.
            if let Some((&rank, _)) = self.spokes.keys().zip(news).find(|(_, has_news)| *has_news) {
                return Err(departure(rank));
            }
            strangers.extend(accept(&listener, address, job)?);
            for mut stranger in std::mem::take(&mut strangers) {
                match stranger.receive(Kind::Hello, Hello::BYTES) {
                    Ok(None) => strangers.push_back(stranger),
                    Ok(Some(body)) => {
                        if let Err(refusal) = self.admit(job, &Hello::decode(&body), stranger) {
                            last_refusal = format!("; a process was refused because {refusal}");
                        }
                    }
                    Err(_) => {}
                }
            }
            strangers.drain(..strangers.len().saturating_sub(MAX_STRANGERS));
        }
        Ok(())
    }

    fn admit(&mut self, job: &Job, hello: &Hello, mut link: Link) -> Result<()> {
        let Hello { rank, size, .. } = *hello;
        let refusal = if hello.job != link::digest(&job.name) {
            error!(InvalidParam, "it belongs to another job")
        } else if size != job.size {
            error!(InvalidParam, "it counts {size} ranks, but rank 0 counts {}", job.size)
        } else if rank >= size {
            error!(InvalidParam, "rank {rank} is outside a job of {size} ranks")
        } else if rank == 0 || self.spokes.contains_key(&rank) {
            error!(InvalidParam, "another process is rank {rank} already")
        } else {
            // Only the hub knows who is missing, so it gives up when the first rank would.
            self.deadline = self.deadline.min(Instant::now() + Duration::from_millis(hello.patience.into()));
            link.send(link::message(Kind::Admitted, &[]));
            self.spokes.insert(rank, link);
            return Ok(());
        };
        link.send(link::failure(&refusal));
        Err(refusal)
    }

    fn broadcast(&mut self, kind: Kind, body: &[u8]) {
        let message = link::message(kind, body);
        self.spokes.values_mut().for_each(|spoke| spoke.send(message.clone()));
    }

    /// Passes a failure on to every rank.
    fn share<T>(&mut self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| {
            let message = link::failure(error);
            self.spokes.values_mut().for_each(|spoke| spoke.send(message.clone()));
        })
    }

    fn advance(&mut self) -> Result<Option<Vec<u8>>> {
        if self.gathered.is_none() {
            let len = self.parts[0].as_ref().map_or(0, Vec::len);
            for (&rank, spoke) in &mut self.spokes {
                let part = spoke.receive(Kind::Data, len).map_err(|_| departure(rank))?;
                if part.is_some() && std::mem::replace(&mut self.parts[rank as usize], part).is_some() {
                    return Err(departure(rank));
                }
            }
            if self.parts.iter().all(Option::is_some) {
                let gathered: Vec<u8> = self.parts.iter().flatten().flatten().copied().collect();
                self.broadcast(Kind::Data, &gathered);
                self.gathered = Some(gathered);
            }
        }
        let is_late = |(&rank, spoke): (&Rank, &mut Link)| {
            (!spoke.flush() || self.parts[rank as usize].is_none()).then_some(rank)
        };
        let late: Vec<_> = self.spokes.iter_mut().filter_map(is_late).collect();
        if late.is_empty() {
            Ok(self.gathered.take())
        } else if Instant::now() < self.deadline {
            Ok(None)
        } else {
            let (late, timeout) = (named(late.into_iter()), self.timeout);
            bail!(TimedOut, "{late} stalled during start-up for {timeout:?} (UCC_RENDEZVOUS_TIMEOUT)")
        }
    }
}

impl Oob for Hub {
    fn rank(&self) -> Rank {
        0
    }

    fn size(&self) -> Rank {
        self.spokes.len() as Rank + 1
    }

    fn start(&mut self, contribution: Vec<u8>) -> Result<()> {
        self.parts = vec![None; self.size() as usize];
        self.parts[0] = Some(contribution);
        self.deadline = Instant::now() + self.timeout;
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<Vec<u8>>> {
        let outcome = self.advance();
        self.share(outcome)
    }

    fn check(&mut self) -> Result<()> {
        let gone = self.spokes.iter().find(|(_, spoke)| spoke.is_closed()).map(|(&rank, _)| departure(rank));
        self.share(gone.map_or(Ok(()), Err))
    }
}

/// The next connection, if one is waiting and may talk to this user.
fn accept(listener: &OwnedFd, address: &Address, job: &Job) -> Result<Option<Link>> {
    match accept_with(listener, SocketFlags::CLOEXEC) {
        Ok(socket) => Ok(address.vet(&socket).is_ok().then(|| Link::new(socket))),
        Err(cause @ (Errno::MFILE | Errno::NFILE)) => {
            bail!(
                NoResource,
                "rank 0 needs a descriptor for each of {} ranks: {cause}; raise ulimit -n",
                job.size
            )
        }
        // Any other error concerns that one connection.
        Err(_) => Ok(None),
    }
}

fn departure(rank: Rank) -> Error {
    error!(Failed, "rank {rank} failed or left during start-up")
}

/// `rank 3`, or `ranks 1, 3`.
fn named(mut ranks: impl Iterator<Item = Rank>) -> String {
    let first: Vec<_> = ranks.by_ref().take(MAX_NAMED).map(|rank| rank.to_string()).collect();
    match (first.len(), ranks.count()) {
        (1, _) => format!("rank {}", first[0]),
        (_, 0) => format!("ranks {}", first.join(", ")),
        (_, more) => format!("ranks {} and {more} more", first.join(", ")),
    }
}
