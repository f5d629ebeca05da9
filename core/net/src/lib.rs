//! Which of this host's addresses to listen on, and in which order to try a peer's, and how to keep
//! sockets from a forked child.

mod filter;
#[allow(unsafe_code)]
mod fork;
mod local;
mod route;

pub use filter::{Filter, IFACE, NCCL_SOCKET_IFNAME};
pub use fork::Uninherited;
pub use local::{LocalAddress, local_addresses};
pub use route::routes;
