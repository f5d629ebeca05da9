//! Messages on their way out of one connection.
//!
//! Between messages, one read takes in whatever has come, so a short message costs one system call.
//! The rest of a long one is read to where it is wanted, together with the next frame.

use std::collections::VecDeque;

use smallvec::SmallVec;
use tutti_component::{HostBuffer, Result, Span};
use tutti_engine::{Arrival, Header, Key, Loan};

use crate::buffers::Buffers;
use crate::outbox::total;
use crate::socket::{Socket, rest};
use crate::wire::Frame;

const STAGING_BYTES: usize = 32 << 10;
/// The most whole messages that wait here, give or take one read. It bounds a search.
const MAX_WAITING: usize = 256;

/// What the connections of one context share.
pub struct Workspace {
    buffers: Buffers,
    /// Holds bytes only within one call.
    pub staging: Box<[u8]>,
    /// Counts the calls of `progress`, from 1.
    pub turn: u64,
    /// Set whenever bytes move.
    pub has_moved: bool,
}

impl Default for Workspace {
    fn default() -> Self {
        Self {
            buffers: Buffers::default(),
            staging: vec![0; STAGING_BYTES].into(),
            turn: 1,
            has_moved: false,
        }
    }
}

struct Whole {
    header: Header,
    len: usize,
    buffer: HostBuffer,
    handle: u64,
}

enum Sink {
    Buffer(HostBuffer),
    Destination(SmallVec<[Span; 2]>, Loan),
    /// Its task failed while it was being placed.
    Nowhere,
}

/// The message whose data is next in the stream.
struct Partial {
    header: Header,
    len: usize,
    filled: usize,
    sink: Sink,
    /// The turn in which its frame was read.
    since: u64,
}

pub struct Inbox {
    /// The bytes that whole messages may take up before reading stops.
    room: usize,
    whole: VecDeque<Whole>,
    whole_bytes: usize,
    next_handle: u64,
    partial: Option<Partial>,
    /// The start of a frame, when there is no partial message.
    stub: [u8; Frame::BYTES],
    stub_len: usize,
    /// The loans whose messages are in their destinations, until their tasks ask again.
    placed: SmallVec<[Loan; 2]>,
    /// The turn in which the socket was last found empty.
    dry_in: u64,
}

impl Inbox {
    pub fn new(room: usize) -> Self {
        Self {
            room,
            whole: VecDeque::new(),
            whole_bytes: 0,
            next_handle: 0,
            partial: None,
            stub: [0; Frame::BYTES],
            stub_len: 0,
            placed: SmallVec::new(),
            dry_in: 0,
        }
    }

    pub fn is_full(&self) -> bool {
        self.whole_bytes >= self.room || self.whole.len() >= MAX_WAITING
    }

    /// The oldest whole message with this key, or with any.
    #[inline]
    pub fn find(&self, key: Option<&Key>) -> Option<Arrival> {
        let Whole { header, len, buffer, handle } =
            self.whole.iter().find(|message| key.is_none_or(|key| message.header.key == *key))?;
        Some(Arrival { header: *header, data: buffer.span().slice(0, *len), handle: *handle })
    }

    #[inline]
    pub fn release(&mut self, handle: u64, workspace: &mut Workspace) {
        let position = self.whole.iter().position(|message| message.handle == handle);
        let message = position.and_then(|at| self.whole.remove(at)).expect("only arrivals are released");
        self.whole_bytes -= message.buffer.span().len();
        workspace.buffers.give_back(message.buffer);
    }

    /// Sends the partial message on to `dst`, if it is the one expected.
    #[inline]
    pub fn claim(&mut self, expected: &Header, dst: &[Span], loan: Loan, workspace: &mut Workspace) {
        let Some(partial) = &mut self.partial else { return };
        if !matches!(partial.sink, Sink::Buffer(_))
            || partial.header != *expected
            || partial.len != total(dst)
        {
            return;
        }
        if let Sink::Buffer(buffer) =
            std::mem::replace(&mut partial.sink, Sink::Destination(dst.into(), loan))
        {
            dst.iter().fold(0, |start, part| {
                let len = part.len().min(partial.filled - start);
                part.slice(0, len).copy_from(buffer.span().slice(start, len));
                start + len
            });
            workspace.buffers.give_back(buffer);
        }
    }

    #[inline]
    pub fn is_placing(&self, loan: Loan) -> bool {
        matches!(self.partial, Some(Partial { sink: Sink::Destination(_, owner), .. }) if owner == loan)
    }

    /// Whether the message that `loan` claimed is all there. It says so once.
    #[inline]
    pub fn take_placed(&mut self, loan: Loan) -> bool {
        self.placed.iter().position(|&done| done == loan).map(|at| self.placed.swap_remove(at)).is_some()
    }

    /// Stops writing the memory of `loan`.
    pub fn recall(&mut self, loan: Loan) {
        self.take_placed(loan);
        if self.is_placing(loan)
            && let Some(partial) = &mut self.partial
        {
            partial.sink = Sink::Nowhere;
        }
    }

    /// Reads once, on the way to the message `wanted` if that is given, and says whether bytes came.
    #[inline]
    pub fn read(&mut self, socket: &Socket, wanted: Option<&Key>, workspace: &mut Workspace) -> Result<bool> {
        if self.dry_in == workspace.turn {
            return Ok(false);
        }
        let has_read = match &self.partial {
            Some(Partial { sink: Sink::Buffer(_), header, since, .. }) if Some(&header.key) != wanted => {
                // Its own task gets a turn to claim it first, which saves a copy.
                if self.is_full() || workspace.turn < since + 2 {
                    return Ok(false);
                }
                self.read_data(socket, workspace)?
            }
            Some(_) => self.read_data(socket, workspace)?,
            None if self.is_full() => return Ok(false),
            None => self.read_frames(socket, workspace)?,
        };
        if has_read {
            workspace.has_moved = true;
        } else {
            self.dry_in = workspace.turn;
        }
        Ok(has_read)
    }

    #[inline]
    fn read_frames(&mut self, socket: &Socket, workspace: &mut Workspace) -> Result<bool> {
        let Workspace { staging, buffers, turn, .. } = workspace;
        let len = socket.read(&mut staging[self.stub_len..])?;
        if len > 0 {
            staging[..self.stub_len].copy_from_slice(&self.stub[..self.stub_len]);
            self.parse(&staging[..self.stub_len + len], buffers, *turn)?;
        }
        Ok(len > 0)
    }

    fn read_data(&mut self, socket: &Socket, workspace: &mut Workspace) -> Result<bool> {
        let partial = self.partial.as_mut().expect("there is a partial message");
        let (missing, mut next) = (partial.len - partial.filled, [0; Frame::BYTES]);
        let len = match &partial.sink {
            Sink::Buffer(buffer) => {
                socket.read_spans([buffer.span().slice(partial.filled, missing)].into_iter(), &mut next)
            }
            Sink::Destination(spans, _) => socket.read_spans(rest(spans, partial.filled), &mut next),
            Sink::Nowhere => socket.read(&mut workspace.staging[..missing.min(STAGING_BYTES)]),
        }?;
        partial.filled += len.min(missing);
        if let Some(finished) = self.partial.take_if(|_| len >= missing) {
            match finished.sink {
                Sink::Buffer(buffer) => self.keep(finished.header, finished.len, buffer),
                Sink::Destination(_, loan) => self.placed.push(loan),
                Sink::Nowhere => {}
            }
            self.parse(&next[..len - missing], &mut workspace.buffers, workspace.turn)?;
        }
        Ok(len > 0)
    }

    /// Takes in bytes that start with a frame.
    #[inline]
    fn parse(&mut self, mut bytes: &[u8], buffers: &mut Buffers, turn: u64) -> Result<()> {
        while let Some((frame, after)) = bytes.split_first_chunk::<{ Frame::BYTES }>() {
            let frame: Frame = bytemuck::pod_read_unaligned(frame);
            let (header, len) = (frame.header, frame.checked_len()?);
            let (buffer, filled) = (buffers.take(len)?, len.min(after.len()));
            buffer.span().slice(0, filled).write(&after[..filled]);
            bytes = &after[filled..];
            if filled == len {
                self.keep(header, len, buffer);
            } else {
                self.partial = Some(Partial { header, len, filled, sink: Sink::Buffer(buffer), since: turn });
            }
        }
        self.stub_len = bytes.len();
        self.stub[..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    #[inline]
    fn keep(&mut self, header: Header, len: usize, buffer: HostBuffer) {
        self.whole_bytes += buffer.span().len();
        self.whole.push_back(Whole { header, len, buffer, handle: self.next_handle });
        self.next_handle += 1;
    }
}
