//! Where connections come in. Anyone can knock, so a caller costs little until it shows the key.

use std::collections::BTreeMap;
use std::io;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use rustix::net::sockopt;
use tutti_component::{Result, Span};

use super::peers::Token;
use crate::key::{self, Challenge, Key, REFUSAL, Response};
use crate::socket::{self, os_error};

/// The callers that may wait at once. One more pushes out the oldest, which redials if it is a child.
pub const SEATS: usize = 256;
const RESPONSE_TIME: Duration = Duration::from_secs(5);
/// A child whose host has vanished is dropped after a minute.
const KEEPALIVE: Duration = Duration::from_secs(15);
const KEEPALIVE_PROBES: u32 = 3;

struct Caller {
    stream: TcpStream,
    challenge: Challenge,
    response: Response,
    received: usize,
    since: Instant,
}

#[derive(Default)]
pub struct Lobby {
    /// Tokens rise, so the first is the oldest.
    callers: BTreeMap<Token, Caller>,
}

fn configure(stream: &TcpStream) -> io::Result<()> {
    stream.set_nonblocking(true)?;
    stream.set_nodelay(true)?;
    sockopt::set_tcp_keepidle(stream, KEEPALIVE)?;
    sockopt::set_tcp_keepintvl(stream, KEEPALIVE)?;
    sockopt::set_tcp_keepcnt(stream, KEEPALIVE_PROBES)?;
    Ok(sockopt::set_socket_keepalive(stream, true)?)
}

/// A new socket has room for these few bytes.
fn say(stream: &TcpStream, bytes: &[u8]) -> bool {
    socket::write(stream, [(bytes, Span::EMPTY)].into_iter(), 0) == Ok(bytes.len())
}

impl Lobby {
    pub fn seat(&mut self, token: Token, stream: TcpStream) -> Result<()> {
        configure(&stream).map_err(os_error)?;
        let challenge = key::challenge()?;
        if say(&stream, &challenge) {
            if self.callers.len() == SEATS {
                self.drop_oldest();
            }
            let since = Instant::now();
            self.callers.insert(token, Caller { stream, challenge, response: [0; _], received: 0, since });
        }
        Ok(())
    }

    pub fn drop_oldest(&mut self) -> bool {
        self.callers.pop_first().is_some()
    }

    pub fn drop_overdue(&mut self) {
        self.callers.retain(|_, caller| caller.since.elapsed() < RESPONSE_TIME);
    }

    /// Reads from a caller, and gives its connection if it has now shown the key.
    pub fn hear(&mut self, token: Token, key: &Key) -> Option<TcpStream> {
        let mut caller = self.callers.remove(&token)?;
        let rest = &mut caller.response[caller.received..];
        caller.received += socket::read(&caller.stream, Span::EMPTY, rest).ok()?;
        if caller.received < caller.response.len() {
            self.callers.insert(token, caller);
            return None;
        }
        let proof = key.admit(&caller.challenge, &caller.response);
        if proof.is_none() {
            tracing::debug!("dropped a caller that lacks the key");
        }
        (say(&caller.stream, &proof.unwrap_or(REFUSAL)) && proof.is_some()).then_some(caller.stream)
    }
}
