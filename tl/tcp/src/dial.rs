//! Opens one channel to a peer, through whichever of its addresses leads there.
//!
//! A peer answers only while it makes progress, so silence may be the peer being busy or a stranger
//! listening. Slow addresses are therefore never given up, only joined by the next; the peer
//! welcomes at most one of them.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytemuck::bytes_of;
use tutti_component::{Error, Result, Status, bail, error};

use crate::socket::Socket;
use crate::wire::{Claim, Hello, Proof, Secret};

/// The head start of an address that has not connected yet.
const CONNECT_LEAD: Duration = Duration::from_millis(250);
/// That of one which has, and so is probably a busy peer.
const ANSWER_LEAD: Duration = Duration::from_secs(2);
const REDIAL_PAUSE: Duration = Duration::from_millis(20);
/// How often an address may hang up on a prompt hello. A door does that when it is crowded.
const MAX_HANG_UPS: u32 = 8;
/// A hello that this rank took longer to send does not count, since a door drops silent callers.
const PROMPT: Duration = Duration::from_secs(1);

enum Stage {
    Untried,
    Resting,
    Connecting(Socket),
    Asking { socket: Socket, hello: Hello, answer: Proof, answer_len: usize, was_prompt: bool },
    Failed(Error),
}

struct Attempt {
    address: SocketAddr,
    stage: Stage,
    since: Instant,
    hang_ups: u32,
}

/// What to say at the peer's door.
pub struct Errand {
    pub secret: Secret,
    pub from: u64,
    pub channel: usize,
    pub timeout: Duration,
}

pub struct Dial {
    errand: Errand,
    attempts: Vec<Attempt>,
}

impl Dial {
    pub fn new(errand: Errand, routes: Vec<SocketAddr>, now: Instant) -> Self {
        let attempt = |address| Attempt { address, stage: Stage::Untried, since: now, hang_ups: 0 };
        Self { errand, attempts: routes.into_iter().map(attempt).collect() }
    }

    /// Gives the connection, and the address that led to the peer, once the peer has welcomed it.
    pub fn advance(&mut self, now: Instant) -> Result<Option<(Socket, SocketAddr)>> {
        let mut is_next_due = true;
        for attempt in &mut self.attempts {
            if matches!(attempt.stage, Stage::Untried) && !is_next_due {
                break;
            }
            match attempt.advance(&self.errand, now) {
                Ok(Some(socket)) => return Ok(Some((socket, attempt.address))),
                Ok(None) => {}
                Err(error) => attempt.stage = Stage::Failed(error),
            }
            is_next_due &= attempt.has_lost_its_lead(now);
        }
        let failures = self.attempts.iter().map(|attempt| match &attempt.stage {
            Stage::Failed(error) => Some((attempt.address, error)),
            _ => None,
        });
        failures.collect::<Option<Vec<_>>>().map_or(Ok(None), |failures| Err(summary(&failures)))
    }
}

fn summary(failures: &[(SocketAddr, &Error)]) -> Error {
    let lines: Vec<_> = failures.iter().map(|(address, error)| format!("{address}: {error}")).collect();
    if failures.iter().any(|(_, error)| error.status() == Status::NoResource) {
        error!(NoResource, "{}", lines.join("; "))
    } else if failures.is_empty() {
        error!(Failed, "its addresses are link-local, and no interface chosen here has such an address")
    } else {
        error!(Failed, "{}. If it is still running, check UCC_TL_TCP_IFACE and firewalls", lines.join("; "))
    }
}

impl Attempt {
    fn has_lost_its_lead(&self, now: Instant) -> bool {
        self.hang_ups > 0
            || match self.stage {
                Stage::Failed(_) => true,
                Stage::Connecting(_) => now - self.since > CONNECT_LEAD,
                Stage::Asking { .. } => now - self.since > ANSWER_LEAD,
                Stage::Untried | Stage::Resting => false,
            }
    }

    fn advance(&mut self, errand: &Errand, now: Instant) -> Result<Option<Socket>> {
        loop {
            let waited = now - self.since;
            // Each arm that has to wait puts its stage back.
            let (stage, has_to_wait) = match std::mem::replace(&mut self.stage, Stage::Untried) {
                Stage::Failed(error) => return Err(error),
                Stage::Resting if waited < REDIAL_PAUSE => (Stage::Resting, true),
                Stage::Untried | Stage::Resting => (Stage::Connecting(Socket::connect(self.address)?), false),
                Stage::Connecting(socket) => {
                    let hello = Hello::new(&errand.secret, self.address, errand.from, errand.channel)?;
                    let was_prompt = waited < PROMPT;
                    match socket.write(bytes_of(&hello))? {
                        0 if waited < errand.timeout => (Stage::Connecting(socket), true),
                        0 => bail!(Failed, "no reply in {} s", errand.timeout.as_secs()),
                        len if len < size_of::<Hello>() => (Stage::Resting, false),
                        _ => (
                            Stage::Asking { socket, hello, answer: [0; _], answer_len: 0, was_prompt },
                            false,
                        ),
                    }
                }
                Stage::Asking { socket, hello, mut answer, answer_len, was_prompt } => {
                    let proves = |claim, answer| hello.prove(claim, &errand.secret, self.address) == answer;
                    match socket.read(&mut answer[answer_len..]).map(|len| answer_len + len) {
                        Ok(answer_len) if answer_len < answer.len() => {
                            (Stage::Asking { socket, hello, answer, answer_len, was_prompt }, true)
                        }
                        Ok(_) if proves(Claim::Welcome, answer) => return Ok(Some(socket)),
                        // The peer's own dial is on its way. Should that fail, this one is needed after all.
                        Ok(_) if proves(Claim::Taken, answer) => (Stage::Resting, false),
                        Ok(_) => bail!(Failed, "some other program answers there"),
                        Err(_) if self.hang_ups == MAX_HANG_UPS => {
                            bail!(Failed, "what listens there hangs up, so it is not this peer")
                        }
                        Err(_) => {
                            self.hang_ups += u32::from(was_prompt);
                            (Stage::Resting, false)
                        }
                    }
                }
            };
            self.stage = stage;
            if has_to_wait {
                return Ok(None);
            }
            self.since = now;
        }
    }
}
