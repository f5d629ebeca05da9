//! Reads and writes spans on a socket, without waiting.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::AsFd;
use std::slice;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use smallvec::SmallVec;
use tutti_component::{Error, Result, Span, Status, error};

pub fn os_error(cause: impl Into<io::Error>) -> Error {
    Error::new(Status::Failed, cause.into())
}

/// The bytes moved, which are none if the call would have had to wait.
fn moved(outcome: rustix::io::Result<usize>) -> Result<usize> {
    match outcome {
        Ok(0) => Err(error!(Failed, "it closed the connection")),
        Ok(len) => Ok(len),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Err(errno) => Err(os_error(errno)),
    }
}

/// Writes as much as fits of these heads and bodies, after the first `skipped` bytes.
pub fn write<'a>(
    stream: impl AsFd,
    messages: impl Iterator<Item = (&'a [u8], Span)>,
    skipped: usize,
) -> Result<usize> {
    let bytes = |span: Span| match span.len() {
        0 => &[][..],
        // SAFETY: a span is a loan of readable memory, and the slice ends with this call.
        len => unsafe { slice::from_raw_parts(span.as_ptr(), len) },
    };
    let mut parts: SmallVec<[_; 16]> =
        messages.flat_map(|(head, body)| [head, bytes(body)]).map(IoSlice::new).collect();
    let mut parts = &mut parts[..];
    IoSlice::advance_slices(&mut parts, skipped);
    moved(net::sendmsg(stream, parts, &mut Default::default(), SendFlags::NOSIGNAL))
}

/// Reads what has come into `span`, and then into `tail`, which must not be empty.
pub fn read(stream: impl AsFd, span: Span, tail: &mut [u8]) -> Result<usize> {
    if span.is_empty() {
        return moved(net::recv(stream, tail, RecvFlags::empty()).map(|(len, _)| len));
    }
    // SAFETY: the span is a loan of writable memory that nothing else uses during this call.
    let body = unsafe { slice::from_raw_parts_mut(span.as_ptr(), span.len()) };
    let mut parts = [body, tail].map(IoSliceMut::new);
    moved(net::recvmsg(stream, &mut parts, &mut Default::default(), RecvFlags::empty()).map(|got| got.bytes))
}
