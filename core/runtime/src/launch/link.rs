//! The messages of the rendezvous, on a socket that never blocks.
//!
//! A message is a mark, a kind, a length and a body. The receiver always knows how long the body
//! must be, so no length from the wire decides an allocation.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use tutti_component::{Error, Rank, Status};

/// Its last byte changes whenever ranks of two builds could misread each other.
const MARK: &[u8; 7] = b"tutti@1";
const HEADER_BYTES: usize = 16;
const MAX_FAILURE_BYTES: usize = 2048;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// From a spoke, first: a [`Hello`].
    Hello = 1,
    /// From the hub: the spoke is part of the job.
    Admitted,
    /// From the hub: all ranks have arrived.
    Assembled,
    /// A contribution to an allgather, or its result.
    Data,
    /// In place of any other message: a status and its cause.
    Failure,
}

/// Who a spoke is.
pub(super) struct Hello {
    pub job: u64,
    pub size: Rank,
    pub rank: Rank,
    /// For how many more milliseconds it waits for the others.
    pub patience: u32,
}

impl Hello {
    pub const BYTES: usize = 20;

    pub fn encode(&self) -> Vec<u8> {
        let words = [self.job as u32, (self.job >> 32) as u32, self.size, self.rank, self.patience];
        words.map(u32::to_le_bytes).concat()
    }

    pub fn decode(body: &[u8]) -> Self {
        let word = |index: usize| u32::from_le_bytes(body.as_chunks().0[index]);
        let job = u64::from(word(1)) << 32 | u64::from(word(0));
        Self { job, size: word(2), rank: word(3), patience: word(4) }
    }
}

/// A job's name in a fixed number of bytes.
pub(super) fn digest(name: &str) -> u64 {
    name.bytes().fold(0, |digest, byte| crate::raw::mix(digest, byte.into()))
}

pub(super) fn message(kind: Kind, body: &[u8]) -> Arc<[u8]> {
    [MARK, &[kind as u8][..], &(body.len() as u64).to_le_bytes(), body].concat().into()
}

pub(super) fn failure(error: &Error) -> Arc<[u8]> {
    let status = (error.status() as i32).unsigned_abs() as u8;
    let body: Vec<u8> = [status].into_iter().chain(error.message().bytes()).take(MAX_FAILURE_BYTES).collect();
    message(Kind::Failure, &body)
}

/// Why the awaited message will not come.
pub(super) enum Break {
    Closed,
    /// Something came that was not due.
    Junk,
    /// The other end sent this instead.
    Told(Error),
}

pub(super) struct Link {
    socket: OwnedFd,
    inbox: Vec<u8>,
    outbox: VecDeque<Arc<[u8]>>,
    /// How much of the first message in `outbox` has gone.
    sent: usize,
}

impl Link {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket, inbox: Vec::new(), outbox: VecDeque::new(), sent: 0 }
    }

    pub fn send(&mut self, message: Arc<[u8]>) {
        self.outbox.push_back(message);
        self.flush();
    }

    /// Sends what it can, and says whether nothing is left. A closed socket is for `receive` to
    /// report, because the other end may have said why.
    pub fn flush(&mut self) -> bool {
        while let Some(message) = self.outbox.front() {
            match send(&self.socket, &message[self.sent..], SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(bytes) if self.sent + bytes < message.len() => self.sent += bytes,
                Err(Errno::AGAIN | Errno::INTR) => return false,
                Ok(_) | Err(_) => (_, self.sent) = (self.outbox.pop_front(), 0),
            }
        }
        true
    }

    /// The body of the next message once all of it has come. It must be of this kind and length.
    pub fn receive(&mut self, kind: Kind, len: usize) -> Result<Option<Vec<u8>>, Break> {
        self.flush();
        let has_header = self.fill(HEADER_BYTES)?;
        if !self.inbox.iter().zip(MARK).all(|(byte, due)| byte == due) {
            return Err(Break::Junk);
        } else if !has_header {
            return Ok(None);
        }
        let told_kind = self.inbox[MARK.len()];
        let told_len = u64::from_le_bytes(self.inbox.as_chunks().0[1]) as usize;
        let is_failure = told_kind == Kind::Failure as u8 && (1..=MAX_FAILURE_BYTES).contains(&told_len);
        if !is_failure && (told_kind, told_len) != (kind as u8, len) {
            return Err(Break::Junk);
        } else if !self.fill(HEADER_BYTES + told_len)? {
            return Ok(None);
        }
        let body = std::mem::take(&mut self.inbox).split_off(HEADER_BYTES);
        if is_failure {
            let status = Status::from_repr(-i32::from(body[0])).unwrap_or(Status::Failed);
            let cause = String::from_utf8_lossy(&body[1..]).replace(char::is_control, " ");
            return Err(Break::Told(Error::new(status, cause)));
        }
        Ok(Some(body))
    }

    /// Reads until the inbox holds `len` bytes, and says whether it does.
    fn fill(&mut self, len: usize) -> Result<bool, Break> {
        let mut chunk = [0; 4096];
        while self.inbox.len() < len {
            let wanted = chunk.len().min(len - self.inbox.len());
            match recv(&self.socket, &mut chunk[..wanted], RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
                Ok((0, _)) | Err(_) => return Err(Break::Closed),
                Ok((bytes, _)) => self.inbox.extend(&chunk[..bytes]),
            }
        }
        Ok(true)
    }

    /// Whether the other end has closed, whatever it sent before.
    pub fn is_closed(&self) -> bool {
        let mut watched = [PollFd::new(&self.socket, PollFlags::RDHUP)];
        rustix::event::poll(&mut watched, Some(&Timespec::default())) == Ok(1)
    }

    pub fn socket(&self) -> &OwnedFd {
        &self.socket
    }
}

/// Sleeps until a socket has news, a signal comes or `deadline` passes, and tells which have news.
pub(super) fn await_news<'a>(sockets: impl IntoIterator<Item = &'a OwnedFd>, deadline: Instant) -> Vec<bool> {
    let mut watched: Vec<_> = sockets.into_iter().map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
    let timeout = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
    _ = rustix::event::poll(&mut watched, timeout.as_ref());
    watched.iter().map(|socket| !socket.revents().is_empty()).collect()
}
