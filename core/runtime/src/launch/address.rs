//! Where rank 0 listens.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use rustix::process::geteuid;
use tutti_component::{Result, bail, error};

use super::Job;
use super::link::digest;

/// From PyTorch's store to the rendezvous. Jobs that share a host tend to take neighbouring ports.
const STORE_PORT_DISTANCE: u16 = 1013;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// The kernel lowers this to its own limit.
const BACKLOG: i32 = i32::MAX;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Address {
    /// An abstract Unix socket, over which only processes of one user talk.
    Local(String),
    Tcp {
        host: String,
        port: u16,
    },
}

impl Address {
    /// The address of `job`, given the value of `UCC_RENDEZVOUS`.
    pub fn of(job: &Job, setting: &str) -> Result<Self> {
        let tcp = |host: &str, port| Self::Tcp { host: host.trim_matches(['[', ']']).into(), port };
        if !setting.is_empty() {
            let parts = setting.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
            match parts {
                Some((host, port @ 1..))
                    if !host.is_empty() && (host.ends_with(']') || !host.contains(':')) =>
                {
                    Ok(tcp(host, port))
                }
                _ => bail!(
                    InvalidParam,
                    "UCC_RENDEZVOUS is {setting:?}, which is not HOST:PORT or [IPV6]:PORT"
                ),
            }
        } else if let Some(name) = &job.local_name {
            Ok(Self::Local(format!("tutti-job-{}-{:016x}", geteuid().as_raw(), digest(name))))
        } else if let Some((host, port)) = &job.store {
            Ok(tcp(host, port.checked_add(STORE_PORT_DISTANCE).unwrap_or_else(|| port - STORE_PORT_DISTANCE)))
        } else {
            let advice = "set UCC_RENDEZVOUS to the host of rank 0 and a free port, as in node1:7400";
            bail!(InvalidParam, "the {} ranks of this job have no address to meet at; {advice}", job.size)
        }
    }

    /// A listening socket that does not block.
    pub fn listen(&self) -> Result<OwnedFd> {
        let listening = || -> io::Result<OwnedFd> {
            let socket = match self {
                Self::Local(name) => {
                    let socket = unix_socket()?;
                    net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
                    socket
                }
                Self::Tcp { host, port } if host == "localhost" || host.parse::<IpAddr>().is_ok() => {
                    TcpListener::bind((&**host, *port))?.into()
                }
                // A host's own name often means loopback to itself, and something else to others.
                Self::Tcp { port, .. } => match TcpListener::bind((Ipv6Addr::UNSPECIFIED, *port)) {
                    Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
                        TcpListener::bind((Ipv4Addr::UNSPECIFIED, *port))?.into()
                    }
                    both_families => both_families?.into(),
                },
            };
            net::listen(&socket, BACKLOG)?;
            rustix::io::ioctl_fionbio(&socket, true)?;
            Ok(socket)
        };
        listening().map_err(|cause| {
            let hint = match cause.kind() {
                io::ErrorKind::AddrInUse => "; another program, job or rank 0 has it",
                io::ErrorKind::AddrNotAvailable => "; UCC_RENDEZVOUS must name the host of rank 0",
                _ => "",
            };
            error!(NoResource, "rank 0 cannot listen at {self}: {cause}{hint}")
        })
    }

    /// One attempt to reach the listener.
    pub fn connect(&self) -> io::Result<OwnedFd> {
        let socket = match self {
            Self::Local(name) => {
                let socket = unix_socket()?;
                net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
                socket
            }
            Self::Tcp { host, port } => {
                let nowhere = Err(io::ErrorKind::AddrNotAvailable.into());
                let candidates = (&**host, *port).to_socket_addrs()?;
                candidates.fold(nowhere, |earlier, candidate| earlier.or_else(|_| connect_tcp(candidate)))?
            }
        };
        self.vet(&socket)?;
        Ok(socket)
    }

    /// Readies a new connection, or refuses it because of who is at its other end.
    pub fn vet(&self, socket: &OwnedFd) -> io::Result<()> {
        match self {
            Self::Local(_) if sockopt::socket_peercred(socket)?.uid == geteuid() => Ok(()),
            Self::Local(_) => Err(io::Error::other("the other end belongs to another user")),
            Self::Tcp { .. } => Ok(sockopt::set_tcp_nodelay(socket, true)?),
        }
    }
}

fn unix_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?)
}

fn connect_tcp(address: SocketAddr) -> io::Result<OwnedFd> {
    let stream = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)?;
    // A socket that is given the very port that it dials connects to itself.
    if stream.local_addr()? == stream.peer_addr()? {
        // A reset frees the port for rank 0 at once.
        sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(stream.into())
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(name) => write!(f, "@{name}"),
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
        }
    }
}
