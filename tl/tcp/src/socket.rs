//! Non-blocking sockets that read and write spans.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::slice;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use smallvec::SmallVec;
use tutti_component::{Error, Result, Span, error};
use tutti_net::Uninherited;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// The most spans in one system call. Whatever is left over goes in the next.
const MAX_SPANS: usize = 256;

pub struct Socket(Uninherited);

#[cfg(test)]
thread_local! {
    /// This thread's reads, writes and polls.
    pub static SYSTEM_CALLS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

#[inline]
fn count_system_call() {
    #[cfg(test)]
    SYSTEM_CALLS.set(SYSTEM_CALLS.get() + 1);
}

/// A failure of the system, with the limit to raise if there is one.
#[cold]
pub fn os_error(errno: Errno) -> Error {
    let cause = io::Error::from(errno);
    match errno {
        Errno::MFILE => error!(NoResource, "{cause}; raise `ulimit -n`"),
        Errno::NFILE => error!(NoResource, "{cause}; raise fs.file-max"),
        _ => error!(Failed, "{cause}"),
    }
}

/// The bytes moved, which are none if the call would have had to wait.
#[inline]
fn moved(outcome: rustix::io::Result<usize>) -> Result<usize> {
    count_system_call();
    match outcome {
        Ok(0) => Err(error!(Failed, "the other end closed it")),
        Ok(len) => Ok(len),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Err(errno) => Err(os_error(errno)),
    }
}

/// Which of `sockets` have data, a connection to accept, or an end to report.
pub fn readable<'a>(sockets: impl Iterator<Item = &'a Socket>) -> Vec<bool> {
    let mut polled: Vec<_> = sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
    count_system_call();
    let has_failed = rustix::event::poll(&mut polled, Some(&Timespec::default())).is_err();
    polled.iter().map(|socket| has_failed || !socket.revents().is_empty()).collect()
}

impl Socket {
    fn new(address: SocketAddr) -> rustix::io::Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = net::socket_with(family, SocketType::STREAM, FLAGS, None)?;
        // A connection inherits this from its listener.
        sockopt::set_tcp_nodelay(&socket, true)?;
        Ok(Self(Uninherited::new(socket)))
    }

    pub fn listen(address: SocketAddr) -> Result<Self> {
        let socket = Self::new(address).map_err(os_error)?;
        // The kernel lowers the backlog to net.core.somaxconn.
        net::bind(&socket, &address).and_then(|()| net::listen(&socket, i32::MAX)).map_err(os_error)?;
        Ok(socket)
    }

    /// Starts to connect. Until that has ended, `write` moves nothing.
    pub fn connect(address: SocketAddr) -> Result<Self> {
        let socket = Self::new(address).map_err(os_error)?;
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(socket),
            Err(errno) => Err(os_error(errno)),
        }
    }

    pub fn accept(&self) -> rustix::io::Result<Self> {
        net::accept_with(self, FLAGS).map(Uninherited::new).map(Self)
    }

    /// Lets the peer be about `bytes` ahead from the start. The kernel sizes its window by the round
    /// trip, which on a fast path is far shorter than this rank's turn at sending or reducing.
    ///
    /// `SO_RCVBUF` would end that tuning, and is usually capped at 208 KiB. A low-water mark grows
    /// the buffer to fit, and it stays grown when the mark is taken back.
    pub fn widen_window(&self, bytes: usize) {
        for mark in [bytes as libc::c_int, 1] {
            let (fd, len) = (self.as_fd().as_raw_fd(), size_of_val(&mark) as libc::socklen_t);
            // SAFETY: the option is an int, and is only read. If it is refused, calls are only slower.
            unsafe {
                libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT, (&raw const mark).cast(), len)
            };
        }
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        net::getsockname(self).ok()?.try_into().ok()
    }

    pub fn peer_address(&self) -> Option<SocketAddr> {
        net::getpeername(self).ok()??.try_into().ok()
    }

    /// Writes as much as fits of `bytes`, which must not be empty.
    #[inline]
    pub fn write(&self, bytes: &[u8]) -> Result<usize> {
        moved(net::send(self, bytes, SendFlags::NOSIGNAL))
    }

    /// Like `write`.
    #[inline]
    pub fn write_span(&self, span: Span) -> Result<usize> {
        // SAFETY: the slice ends with this call.
        self.write(unsafe { bytes(span) })
    }

    /// Writes as much as fits of `head` followed by `spans`.
    pub fn write_spans(&self, head: &[u8], spans: impl Iterator<Item = Span>) -> Result<usize> {
        // SAFETY: the slices end with this call.
        let parts = [head].into_iter().chain(spans.take(MAX_SPANS).map(|span| unsafe { bytes(span) }));
        let parts: SmallVec<[_; 8]> = parts.map(IoSlice::new).collect();
        moved(net::sendmsg(self, &parts, &mut Default::default(), SendFlags::NOSIGNAL))
    }

    /// Reads what has come into `bytes`, which must not be empty.
    #[inline]
    pub fn read(&self, bytes: &mut [u8]) -> Result<usize> {
        moved(net::recv(self, bytes, RecvFlags::empty()).map(|(len, _)| len))
    }

    /// Like `read`.
    #[inline]
    pub fn read_span(&self, span: Span) -> Result<usize> {
        // SAFETY: the span is a destination, and the slice ends with this call.
        self.read(unsafe { bytes_mut(span) })
    }

    /// Reads what has come into one span after another.
    pub fn read_spans(&self, spans: impl IntoIterator<Item = Span>) -> Result<usize> {
        // SAFETY: the spans are separate destinations, and the slices end with this call.
        let parts = spans.into_iter().take(MAX_SPANS).map(|span| unsafe { bytes_mut(span) });
        let mut parts: SmallVec<[_; 8]> = parts.map(IoSliceMut::new).collect();
        moved(
            net::recvmsg(self, &mut parts, &mut Default::default(), RecvFlags::empty()).map(|got| got.bytes),
        )
    }
}

/// # Safety
/// The slice must end before the span's loan does.
#[inline]
unsafe fn bytes<'a>(span: Span) -> &'a [u8] {
    // SAFETY: a span is a loan of readable memory.
    unsafe { slice::from_raw_parts(span.as_ptr(), span.len()) }
}

/// # Safety
/// As for [`bytes`], and the span must be writable and not otherwise in use.
#[inline]
unsafe fn bytes_mut<'a>(span: Span) -> &'a mut [u8] {
    // SAFETY: the caller vouches for it.
    unsafe { slice::from_raw_parts_mut(span.as_ptr(), span.len()) }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
