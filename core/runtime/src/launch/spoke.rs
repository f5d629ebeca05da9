//! The side of the rendezvous of every rank but rank 0.

use std::thread;
use std::time::{Duration, Instant};

use tutti_component::{Error, Rank, Result, bail, error};

use super::link::{self, Break, Hello, Kind, Link};
use super::{Address, Job};
use crate::raw::Oob;

/// How much longer than the hub a spoke waits, so that it hears whom the hub blames.
const HUB_LEEWAY: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_millis(1);
const SLOWEST_RETRY: Duration = Duration::from_millis(200);

pub(super) struct Spoke {
    rank: Rank,
    size: Rank,
    link: Link,
    timeout: Duration,
    deadline: Instant,
    /// The length of the present allgather's result.
    gathered_len: usize,
}

impl Spoke {
    /// Calls on rank 0 until it answers, then waits until all ranks have arrived.
    pub fn arrive(job: &Job, address: &Address, timeout: Duration) -> Result<Self> {
        let deadline = Instant::now() + timeout;
        let mut link = gain_admission(job, address, deadline, timeout)?;
        if !await_signal(&mut link, Kind::Assembled, deadline + HUB_LEEWAY).map_err(hub_failure)? {
            return Err(hub_stall(timeout));
        }
        Ok(Self { rank: job.rank, size: job.size, link, timeout, deadline, gathered_len: 0 })
    }
}

impl Oob for Spoke {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn size(&self) -> Rank {
        self.size
    }

    fn start(&mut self, contribution: Vec<u8>) -> Result<()> {
        self.gathered_len = contribution.len() * self.size as usize;
        self.deadline = Instant::now() + self.timeout + HUB_LEEWAY;
        self.link.send(link::message(Kind::Data, &contribution));
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<Vec<u8>>> {
        match self.link.receive(Kind::Data, self.gathered_len).map_err(hub_failure)? {
            None if Instant::now() >= self.deadline => Err(hub_stall(self.timeout)),
            gathered => Ok(gathered),
        }
    }

    fn check(&mut self) -> Result<()> {
        // No data is due, but the hub may have a failure to tell.
        self.link.receive(Kind::Data, 0).map(drop).map_err(hub_failure)
    }
}

fn gain_admission(job: &Job, address: &Address, deadline: Instant, timeout: Duration) -> Result<Link> {
    let Job { rank, size, .. } = *job;
    let mut pause = FIRST_RETRY;
    loop {
        let obstacle = match address.connect().map(Link::new) {
            Err(cause) => cause.to_string(),
            Ok(mut link) => {
                let patience = deadline.saturating_duration_since(Instant::now()).as_millis() as u32;
                let hello = Hello { job: link::digest(&job.name), size, rank, patience };
                link.send(link::message(Kind::Hello, &hello.encode()));
                match await_signal(&mut link, Kind::Admitted, deadline + HUB_LEEWAY) {
                    Ok(true) => return Ok(link),
                    Ok(false) => "what listens there does not answer".into(),
                    Err(Break::Closed) => "what listens there hangs up".into(),
                    Err(Break::Junk) => {
                        bail!(Failed, "what listens at {address} is not rank 0 of a Tutti job")
                    }
                    Err(Break::Told(why)) => {
                        return Err(why.during(format_args!("{address} refused rank {rank}")));
                    }
                }
            }
        };
        if Instant::now() >= deadline {
            let limit = format_args!("within {timeout:?} (UCC_RENDEZVOUS_TIMEOUT)");
            bail!(TimedOut, "rank 0 of {size} did not arrive at {address} {limit}: {obstacle}");
        }
        thread::sleep(pause);
        pause = SLOWEST_RETRY.min(pause * 2);
    }
}

/// Waits for a message without a body, and says whether it came in time.
fn await_signal(link: &mut Link, kind: Kind, deadline: Instant) -> Result<bool, Break> {
    while link.receive(kind, 0)?.is_none() {
        if Instant::now() >= deadline {
            return Ok(false);
        }
        link::await_news([link.socket()], deadline);
    }
    Ok(true)
}

fn hub_failure(cause: Break) -> Error {
    match cause {
        Break::Told(error) => error,
        Break::Closed | Break::Junk => error!(Failed, "rank 0 failed or left during start-up"),
    }
}

fn hub_stall(timeout: Duration) -> Error {
    error!(TimedOut, "rank 0 stalled during start-up for {timeout:?} (UCC_RENDEZVOUS_TIMEOUT)")
}
