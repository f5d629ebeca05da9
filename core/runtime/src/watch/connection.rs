//! One non-blocking socket that carries frames.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrAny, SocketFlags, SocketType, sockopt,
};

use super::os::Socket;
use super::protocol::{FRAME_BYTES, Frame, Junk};

pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub struct Connection {
    pub socket: Socket,
    pub is_local: bool,
    /// The peer's journal, if it is on this node.
    pub journal: Option<File>,
    input: Vec<u8>,
    output: Vec<u8>,
    /// The kernel tells why a connection broke only once, and that may be to a write.
    write_error: Option<Errno>,
}

impl Connection {
    /// Takes a connected or connecting socket. Over TCP the kernels probe each other, so a stopped
    /// process stays connected and a lost host does not.
    pub fn new(socket: Socket, is_local: bool, host_timeout: Duration) -> Self {
        if !is_local {
            let probe_every = (host_timeout / 8).max(Duration::from_secs(1));
            _ = sockopt::set_tcp_nodelay(&socket, true);
            _ = sockopt::set_tcp_keepidle(&socket, probe_every);
            _ = sockopt::set_tcp_keepintvl(&socket, probe_every);
            _ = sockopt::set_socket_keepalive(&socket, true);
            // The kernel gives up at the first probe after this, which must still be in time.
            let limit = host_timeout.saturating_sub(probe_every).max(Duration::from_secs(1));
            _ = sockopt::set_tcp_user_timeout(&socket, limit.as_millis() as u32);
        }
        Self { socket, is_local, journal: None, input: Vec::new(), output: Vec::new(), write_error: None }
    }

    pub fn dial(address: &SocketAddrAny, host_timeout: Duration) -> Result<Self, Errno> {
        let family = address.address_family();
        let socket = Socket::new(net::socket_with(family, SocketType::STREAM, FLAGS, None)?);
        let connection = Self::new(socket, family == AddressFamily::UNIX, host_timeout);
        match net::connect(&connection.socket, address) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(connection),
            Err(errno) => Err(errno),
        }
    }

    pub fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    /// Queues a frame. A stopped peer reads nothing, so past a limit it misses frames.
    pub fn send(&mut self, encoded: &[u8]) {
        if self.output.len() < FRAME_BYTES {
            self.output.extend_from_slice(encoded);
        }
        self.flush();
    }

    /// Sends a frame of the handshake, for which a fresh socket has room, with `journal` if local.
    pub fn introduce(&mut self, frame: &Frame, journal: BorrowedFd<'_>) {
        let (encoded, files) = (frame.encode(), [journal]);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        if self.is_local {
            ancillary.push(SendAncillaryMessage::ScmRights(&files));
        }
        let sent = net::sendmsg(&self.socket, &[IoSlice::new(&encoded)], &mut ancillary, SendFlags::NOSIGNAL);
        self.send(&encoded[sent.unwrap_or(0)..]);
    }

    /// Writes what fits. A broken socket shows when it is next read.
    pub fn flush(&mut self) {
        if self.has_output() {
            match net::send(&self.socket, &self.output, SendFlags::NOSIGNAL) {
                Ok(sent) => _ = self.output.drain(..sent),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(errno) => {
                    self.write_error.get_or_insert(errno);
                    self.output.clear();
                }
            }
        }
    }

    /// The next frame of at most `limit` bytes. The end of the stream is an error.
    pub fn receive(&mut self, limit: usize) -> io::Result<Option<Frame>> {
        loop {
            match Frame::decode(&mut self.input, limit) {
                Ok(None) => {}
                Ok(frame) => return Ok(frame),
                Err(Junk) => return Err(io::ErrorKind::InvalidData.into()),
            }
            let (mut bytes, mut space) =
                ([0; 4096], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
            let mut ancillary = RecvAncillaryBuffer::new(&mut space);
            match net::recvmsg(
                &self.socket,
                &mut [IoSliceMut::new(&mut bytes)],
                &mut ancillary,
                RecvFlags::CMSG_CLOEXEC,
            ) {
                Ok(received) if received.bytes == 0 => {
                    return Err(self.write_error.map_or(io::ErrorKind::UnexpectedEof.into(), Into::into));
                }
                Ok(received) => self.input.extend_from_slice(&bytes[..received.bytes]),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                Err(errno) => return Err(errno.into()),
            }
            for message in ancillary.drain() {
                if let RecvAncillaryMessage::ScmRights(mut files) = message {
                    self.journal = files.next().map(File::from);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use rustix::event::{PollFd, PollFlags};

    use super::*;

    #[test]
    fn a_read_tells_the_cause_of_a_break_that_a_write_met_first() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = Socket::new(TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        let mut connection = Connection::new(socket, false, Duration::from_secs(30));
        let (peer, _) = listener.accept().unwrap();
        sockopt::set_socket_linger(&peer, Some(Duration::ZERO)).unwrap();
        drop(peer);
        rustix::event::poll(&mut [PollFd::new(&connection.socket, PollFlags::IN)], None).unwrap();
        connection.send(&Frame::Welcome.encode());
        assert_eq!(connection.receive(FRAME_BYTES).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    }
}
