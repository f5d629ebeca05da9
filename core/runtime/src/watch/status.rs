//! Asks a running process about its job.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;

use tutti_component::{Result, bail, error};

use super::protocol::{FRAME_BYTES, Frame};

const PATIENCE: Duration = Duration::from_secs(5);

/// A report for each context of process `pid` that has peers. It answers only its own user.
pub fn status(pid: u32) -> Result<Vec<String>> {
    let sockets = std::fs::read(format!("/proc/{pid}/net/unix"))
        .map_err(|cause| error!(NotFound, "process {pid}: {cause}"))?;
    let (sockets, prefix) = (String::from_utf8_lossy(&sockets), super::socket_prefix(pid));
    let names: BTreeSet<_> =
        sockets.lines().filter_map(|line| line.rsplit_once('@')).map(|(_, name)| name).collect();
    let names: Vec<_> = names.into_iter().filter(|name| name.starts_with(&prefix)).collect();
    if names.is_empty() {
        bail!(NotFound, "process {pid} is not a rank of a Tutti job of two or more ranks");
    }
    let explain = |cause: io::Error| match cause.kind() {
        io::ErrorKind::WouldBlock => {
            error!(TimedOut, "process {pid} does not answer, as when it is stopped; ask another rank")
        }
        io::ErrorKind::ConnectionRefused => {
            error!(Failed, "process {pid} has gone, or is in another network namespace")
        }
        _ => error!(Failed, "process {pid} hung up; it answers only the user that runs it"),
    };
    names.into_iter().map(|name| ask(name).map_err(explain)).collect()
}

fn ask(name: &str) -> io::Result<String> {
    let mut stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(&Frame::StatusRequest.encode())?;
    let (mut input, mut bytes) = (Vec::new(), [0; 4096]);
    loop {
        match Frame::decode(&mut input, FRAME_BYTES).map_err(|_| io::ErrorKind::InvalidData)? {
            Some(Frame::StatusReport(report)) => return Ok(report),
            Some(_) => {}
            None => match stream.read(&mut bytes)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                len => input.extend_from_slice(&bytes[..len]),
            },
        }
    }
}
