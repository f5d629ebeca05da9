//! A child's connection to its parent: dialing it, and noticing that it has gone silent.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tutti_component::{Error, Result, bail, error};

use crate::connection::{Connection, malformed};
use crate::key::{self, Challenge, Key, PROTOCOL, Proof, REFUSAL};
use crate::message::{EARLY_ALLOWANCE, EARLY_STRIPE, Message};
use crate::socket::os_error;

/// The silence after which a child asks whether its parent is still there.
const QUIET: Duration = Duration::from_millis(500);
const REDIAL_PAUSE: Duration = Duration::from_millis(20);
/// What a dial is given beyond its timeout, which does not bind the resolver.
const DIAL_GRACE: Duration = Duration::from_secs(2);

/// A new connection, and the identity of the root that it leads to.
type Attachment = (Connection<()>, u64);

/// A connection to an aggregator, and through it to the root of its tree.
pub struct Uplink<K> {
    /// Messages may be queued while the dial is still under way.
    pub connection: Connection<K>,
    path: Vec<String>,
    timeout: Duration,
    dial: Option<JoinHandle<Result<Attachment>>>,
    root: Option<u64>,
    early_bytes: u64,
    /// When the dial began, or the totals below last changed.
    since: Instant,
    seen_read: u64,
    seen_written: u64,
    has_pinged: bool,
    is_leaving: bool,
}

impl<K> Uplink<K> {
    /// Starts to dial the first of `path`, which lists an aggregator and all those above it.
    /// An aggregator gives its own name as the `caller`.
    pub fn dial(caller: Option<String>, path: Vec<String>, key: &Key, timeout: Duration) -> Result<Self> {
        let (errand, key) = (path.clone(), key.clone());
        // On a thread, because looking a name up blocks.
        let dial = thread::Builder::new()
            .name("tutti-dial".into())
            .spawn(move || attach(caller, errand, &key, timeout))
            .map_err(|cause| error!(NoResource, "no thread to dial aggregator {}: {cause}", path[0]))?;
        Ok(Self {
            connection: Connection::new(None),
            path,
            timeout,
            dial: Some(dial),
            root: None,
            early_bytes: 0,
            since: Instant::now(),
            seen_read: 0,
            seen_written: 0,
            has_pinged: false,
            is_leaving: false,
        })
    }

    /// Whether it can take a child whose way up is `path`.
    pub(crate) fn serves(&self, path: &[String]) -> bool {
        self.path == path && !self.is_leaving
    }

    /// Asks the parent to hang up. Closing this end could discard the failures that it has yet to
    /// read, and it would then blame this aggregator for them.
    pub(crate) fn leave(&mut self) {
        if !std::mem::replace(&mut self.is_leaving, true) {
            self.connection.send(&Message::Goodbye);
        }
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.is_leaving
    }

    /// Names the aggregator in an error of this connection.
    pub fn blame(&self, error: Error) -> Error {
        let what = if self.root.is_some() { "lost" } else { "cannot reach" };
        error.during(format_args!("{what} aggregator {}", self.path[0]))
    }

    /// The identity of the tree's root, once the dial has ended.
    pub fn root(&mut self) -> Result<Option<u64>> {
        let is_overdue = self.dial.is_some() && self.since.elapsed() > self.timeout + DIAL_GRACE;
        if let Some(dial) = self.dial.take_if(|dial| dial.is_finished()) {
            let (connection, root) = dial.join().map_err(|_| error!(Failed, "the dial panicked"))??;
            self.connection.adopt(connection);
            (self.root, self.since) = (Some(root), Instant::now());
        } else if is_overdue {
            return Err(silence(self.timeout));
        }
        Ok(self.root)
    }

    /// Says whether a stripe may go early. If so, `return_early` follows when its flow has ended.
    pub fn take_early(&mut self, len: u64) -> bool {
        let fits = len <= EARLY_STRIPE && self.early_bytes + len <= EARLY_ALLOWANCE;
        self.early_bytes += if fits { len } else { 0 };
        fits
    }

    /// Gives back what `take_early` took.
    pub fn return_early(&mut self, len: u64) {
        self.early_bytes -= len;
    }

    /// The next message about a flow.
    pub fn receive(&mut self) -> Result<Option<Message>> {
        loop {
            match self.connection.receive()? {
                Some(Message::Pong) => {}
                Some(Message::Detached { reason }) => bail!(Failed, "{reason}"),
                other => return Ok(other),
            }
        }
    }

    /// Fails if the parent has left a ping unanswered. The caller has read and flushed since `now`,
    /// so that its own absence is never taken for the parent's.
    pub fn check_pulse(&mut self, now: Instant) -> Result<()> {
        let (read, written) = (self.connection.total_read, self.connection.total_written);
        let quiet = now.saturating_duration_since(self.since);
        if self.root.is_none() {
            return Ok(());
        } else if (read, written) != (self.seen_read, self.seen_written) {
            self.has_pinged &= read == self.seen_read;
            (self.since, self.seen_read, self.seen_written) = (Instant::now(), read, written);
        } else if !self.has_pinged && quiet > QUIET {
            self.connection.send(&Message::Ping);
            (self.since, self.has_pinged) = (Instant::now(), true);
        } else if self.has_pinged && quiet > self.timeout {
            return Err(silence(self.timeout));
        }
        Ok(())
    }
}

fn silence(timeout: Duration) -> Error {
    error!(Failed, "no answer in {timeout:?}")
}

/// Connects, proves the key, and waits until the aggregator has done the same all the way up.
fn attach(caller: Option<String>, path: Vec<String>, key: &Key, timeout: Duration) -> Result<Attachment> {
    let deadline = Instant::now() + timeout;
    let addresses: Vec<_> = path[0].to_socket_addrs().map_err(os_error)?.collect();
    let stream = loop {
        match connect(&addresses, deadline).and_then(|stream| introduce(stream, key)) {
            Ok(stream) => break stream,
            Err(_) if Instant::now() >= deadline => return Err(silence(timeout)),
            Err(cause) => match cause.kind() {
                // An aggregator hangs up on callers when too many come at once.
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                    thread::sleep(REDIAL_PAUSE);
                }
                ErrorKind::WouldBlock => return Err(silence(timeout)),
                _ => return Err(os_error(cause)),
            },
        }
    };
    let mut connection = Connection::new(Some(stream));
    // Each level has less time than the one below, so that the one that is silent gets the blame.
    let timeout_ms = (timeout * 3 / 4).as_millis() as u32;
    connection.send(&Message::Attach { caller, path, timeout_ms });
    while Instant::now() < deadline {
        connection.flush(|()| true)?;
        connection.begin_turn();
        match connection.receive()? {
            Some(Message::Attached { root }) => {
                let unblock = |stream| rustix::io::ioctl_fionbio(stream, true);
                connection.stream().map_or(Ok(()), unblock).map_err(os_error)?;
                return Ok((connection, root));
            }
            Some(Message::Detached { reason }) => bail!(Failed, "{reason}"),
            Some(_) => return Err(malformed()),
            None => {}
        }
    }
    Err(silence(timeout))
}

fn connect(addresses: &[SocketAddr], deadline: Instant) -> io::Result<TcpStream> {
    let left = || deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1));
    let mut outcome = Err(io::Error::other("the name has no address"));
    for (tried, address) in addresses.iter().enumerate() {
        let share = left() / (addresses.len() - tried) as u32;
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(address, share));
    }
    let stream = outcome?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(left()))?;
    Ok(stream)
}

fn introduce(mut stream: TcpStream, key: &Key) -> io::Result<TcpStream> {
    let (mut challenge, mut proof) = (Challenge::default(), Proof::default());
    stream.read_exact(&mut challenge)?;
    if !challenge.starts_with(&PROTOCOL) {
        return Err(io::Error::other("another program, or another version of Tutti, answers there"));
    }
    let (response, expected) = key.respond(&challenge).map_err(io::Error::other)?;
    stream.write_all(&response)?;
    stream.read_exact(&mut proof)?;
    match proof {
        REFUSAL => Err(io::Error::other("it has a different key")),
        _ if key::are_equal(&expected, &proof) => Ok(stream),
        _ => Err(io::Error::other("it cannot prove that it has the key")),
    }
}
