//! Messages over a socket. Each is its length in four bytes, its encoding, and any data.

use std::collections::VecDeque;
use std::net::TcpStream;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};
use tutti_component::{Error, Result, Span, bail, error};
use tutti_net::Uninherited;

use crate::message::{Data, Message, PIECE};
use crate::socket;

const PREFIX: usize = size_of::<u32>();
/// Enough for an `Open` that lists the largest team.
const LONGEST_MESSAGE: usize = 256 << 10;
const INBOX: usize = 8 << 10;
const MESSAGES_PER_WRITE: usize = 64;
/// Keeps one busy connection from starving the others.
const READS_PER_TURN: u32 = 16;

struct Outgoing<K> {
    head: SmallVec<[u8; 64]>,
    body: Span,
    keeper: Option<K>,
}

/// One end of a connection, which never waits. A `K` keeps a message's data alive until it is written.
pub struct Connection<K> {
    /// Until there is one, messages queue up.
    stream: Option<Uninherited>,
    inbox: Vec<u8>,
    unread: Range<usize>,
    /// What has not been taken of the last message's data.
    body_left: usize,
    reads_left: u32,
    outbox: VecDeque<Outgoing<K>>,
    /// What has gone of the first message in the outbox.
    written: usize,
    pub(crate) total_read: u64,
    pub(crate) total_written: u64,
}

/// The error of a connection whose other end sent what it must not.
pub fn malformed() -> Error {
    error!(Failed, "it broke the protocol")
}

impl<K> Connection<K> {
    pub(crate) fn new(stream: Option<TcpStream>) -> Self {
        Self {
            stream: stream.map(|stream| Uninherited::new(stream.into())),
            inbox: vec![0; INBOX],
            unread: 0..0,
            body_left: 0,
            reads_left: 0,
            outbox: VecDeque::new(),
            written: 0,
            total_read: 0,
            total_written: 0,
        }
    }

    /// Takes over a connection that has nothing left to write.
    pub(crate) fn adopt(&mut self, other: Connection<()>) {
        (self.stream, self.inbox, self.unread) = (other.stream, other.inbox, other.unread);
    }

    pub(crate) fn stream(&self) -> Option<&Uninherited> {
        self.stream.as_ref()
    }

    /// The bytes that have passed either way.
    pub fn traffic(&self) -> u64 {
        self.total_read + self.total_written
    }

    /// The messages that wait to be written.
    pub fn backlog(&self) -> usize {
        self.outbox.len()
    }

    /// Queues a message that has no data.
    pub fn send(&mut self, message: &Message) {
        self.queue(message, Span::EMPTY, None);
    }

    /// Queues a piece, whose `body` stays valid while `keeper` lives.
    pub fn send_data(&mut self, data: Data, body: Span, keeper: K) {
        self.queue(&Message::Data(data), body, Some(keeper));
    }

    fn queue(&mut self, message: &Message, body: Span, keeper: Option<K>) {
        let mut head: SmallVec<_> =
            postcard::to_extend(message, smallvec![0; PREFIX]).expect("every message has an encoding");
        let len = (head.len() - PREFIX) as u32;
        head[..PREFIX].copy_from_slice(&len.to_le_bytes());
        self.outbox.push_back(Outgoing { head, body, keeper });
    }

    /// Lets go of these pieces' memory. One that is half written goes on from a copy.
    pub fn retract(&mut self, is_retracted: impl Fn(&K) -> bool) {
        let is_retracted = |message: &Outgoing<K>| message.keeper.as_ref().is_some_and(&is_retracted);
        if let Some(first) = self.outbox.front_mut().filter(|first| self.written > 0 && is_retracted(first)) {
            let start = first.head.len();
            first.head.resize(start + first.body.len(), 0);
            if !first.body.is_empty() {
                first.body.read(&mut first.head[start..]);
            }
            (first.body, first.keeper) = (Span::EMPTY, None);
        }
        self.outbox.retain(|message| !is_retracted(message));
    }

    /// Writes what fits, up to the first piece that is not ready.
    pub fn flush(&mut self, is_ready: impl Fn(&K) -> bool) -> Result<()> {
        let Some(stream) = &self.stream else { return Ok(()) };
        loop {
            let first = self.outbox.iter().take(MESSAGES_PER_WRITE);
            let ready = first.take_while(|message| message.keeper.as_ref().is_none_or(&is_ready)).count();
            if ready == 0 {
                return Ok(());
            }
            let parts = self.outbox.range(..ready).map(|message| (&message.head[..], message.body));
            let len = socket::write(stream, parts, self.written)?;
            self.total_written += len as u64;
            self.written += len;
            for _ in 0..ready {
                let whole = self.outbox[0].head.len() + self.outbox[0].body.len();
                let Some(beyond) = self.written.checked_sub(whole) else { return Ok(()) };
                self.written = beyond;
                self.outbox.pop_front();
            }
        }
    }

    /// Lets the next calls read the socket, until it runs dry or has had its share.
    pub fn begin_turn(&mut self) {
        self.reads_left = READS_PER_TURN;
    }

    /// The next message. Any data of the one before that has not been taken is skipped.
    pub fn receive(&mut self) -> Result<Option<Message>> {
        loop {
            let skipped = self.body_left.min(self.unread.len());
            self.unread.start += skipped;
            self.body_left -= skipped;
            if let Some((prefix, rest)) = self.inbox[self.unread.clone()].split_first_chunk() {
                let len = u32::from_le_bytes(*prefix) as usize;
                if let Some(encoded) = rest.get(..len) {
                    let message = postcard::from_bytes(encoded).map_err(|_| malformed())?;
                    self.unread.start += PREFIX + len;
                    match message {
                        Message::Data(data) if !(1..=PIECE).contains(&data.len) => return Err(malformed()),
                        Message::Data(data) if !data.is_hollow => self.body_left = data.len,
                        _ => {}
                    }
                    return Ok(Some(message));
                } else if len > LONGEST_MESSAGE {
                    bail!(Failed, "it began a message of {len} bytes");
                }
                self.inbox.resize(self.inbox.len().max(PREFIX + len), 0);
            }
            if !self.read(Span::EMPTY)? {
                return Ok(None);
            }
        }
    }

    /// Goes on filling `body` with the data of the last message, and says whether it is all there.
    pub fn receive_body(&mut self, body: Span) -> Result<bool> {
        let rest = |left: usize| body.slice(body.len() - left, left);
        let buffered = self.body_left.min(self.unread.len());
        if buffered > 0 {
            rest(self.body_left).slice(0, buffered).write(&self.inbox[self.unread.start..][..buffered]);
            self.unread.start += buffered;
            self.body_left -= buffered;
        }
        while self.body_left > 0 && self.read(rest(self.body_left))? {}
        Ok(self.body_left == 0)
    }

    /// Reads into the rest of a body and then into the inbox, and says whether anything came.
    fn read(&mut self, body: Span) -> Result<bool> {
        let Some(stream) = self.stream.as_ref().filter(|_| self.reads_left > 0) else { return Ok(false) };
        self.inbox.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        let tail = &mut self.inbox[self.unread.end..];
        let room = body.len() + tail.len();
        let len = socket::read(stream, body, tail)?;
        self.reads_left = if len < room { 0 } else { self.reads_left - 1 };
        self.body_left -= len.min(body.len());
        self.unread.end += len.saturating_sub(body.len());
        self.total_read += len as u64;
        Ok(len > 0)
    }
}
