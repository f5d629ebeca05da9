//! One connection to a peer, from before it exists until after it has ended.

use std::time::{Duration, Instant};

use tutti_component::{Error, Result, Span};
use tutti_engine::{Header, Loan};

use crate::dial::Dial;
use crate::inbox::{Inbox, Wish};
use crate::outbox::{self, Outbox};
use crate::socket::Socket;
use crate::wire::Frame;
use crate::workspace::Workspace;

/// How long a failed dial answers for the tasks that waited on it, before a new one may start.
const UNREACHED_TIME: Duration = Duration::from_secs(1);

pub enum State {
    Unused,
    Dialing(Box<Dial>),
    Unreached(Error, Instant),
    Open(Socket),
    /// Nothing more can be sent, but what the peer sent before it left may still be unread.
    Draining(Socket, Error),
    Ended(Error),
}

pub struct Channel {
    pub state: State,
    pub inbox: Inbox,
    pub outbox: Outbox,
}

impl Channel {
    pub fn new(room: usize) -> Self {
        Self { state: State::Unused, inbox: Inbox::new(room), outbox: Outbox::default() }
    }

    #[inline]
    pub fn needs_dial(&self) -> bool {
        match &self.state {
            State::Unused => true,
            State::Unreached(_, since) => since.elapsed() > UNREACHED_TIME,
            _ => false,
        }
    }

    #[inline]
    pub fn socket(&self) -> Option<&Socket> {
        self.state.socket()
    }

    /// Fails if nothing more will arrive.
    #[inline]
    pub fn check_incoming(&self) -> Result<()> {
        match &self.state {
            State::Unreached(error, _) | State::Ended(error) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Fails if nothing more can be sent.
    #[inline]
    pub fn check_outgoing(&self) -> Result<()> {
        match &self.state {
            State::Draining(_, error) => Err(error.clone()),
            _ => self.check_incoming(),
        }
    }

    /// Sends a message of `len` bytes as far as the kernel takes it, and queues the rest.
    #[inline]
    pub fn send(
        &mut self,
        header: &Header,
        data: &[Span],
        len: usize,
        loan: Loan,
        spare: Span,
    ) -> Result<()> {
        let frame = Frame::new(header, len);
        let sent = match &self.state {
            State::Open(socket) if self.outbox.is_empty() => outbox::start(socket, &frame, data, len, spare)
                .unwrap_or_else(|cause| {
                    self.stop_sending(cause);
                    0
                }),
            _ => 0,
        };
        if sent < Frame::BYTES + len {
            self.check_outgoing()?;
            self.outbox.push(frame, data, sent, loan);
        }
        Ok(())
    }

    /// Writes what is queued, and says whether anything went.
    pub fn flush(&mut self) -> bool {
        let State::Open(socket) = &self.state else { return false };
        self.outbox.flush(socket).map_err(|cause| self.stop_sending(cause)).unwrap_or(true)
    }

    /// See [`Inbox::read`].
    #[inline]
    pub fn read(&mut self, wish: Wish<'_>, workspace: &mut Workspace) -> bool {
        let Some(socket) = self.state.socket() else { return false };
        self.inbox.read(socket, wish, workspace).unwrap_or_else(|cause| {
            self.state = State::Ended(cause.during("the connection broke"));
            self.outbox.drop_orphans();
            // Whole messages may have come in front of what was wrong.
            true
        })
    }

    pub fn recall(&mut self, loan: Loan) {
        self.inbox.recall(loan);
        if let Err(cause) = self.outbox.recall(loan) {
            self.state = State::Ended(cause.during("the connection was given up"));
        }
        if self.check_outgoing().is_err() {
            self.outbox.drop_orphans();
        }
    }

    #[cold]
    fn stop_sending(&mut self, cause: Error) {
        if let State::Open(socket) = std::mem::replace(&mut self.state, State::Unused) {
            self.state = State::Draining(socket, cause.during("the connection broke"));
        }
        self.outbox.drop_orphans();
    }
}

impl State {
    #[inline]
    fn socket(&self) -> Option<&Socket> {
        match self {
            Self::Open(socket) | Self::Draining(socket, _) => Some(socket),
            _ => None,
        }
    }
}
