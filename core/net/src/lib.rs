//! Which of this host's addresses to listen on, and in which order to try a peer's.

#![forbid(unsafe_code)]

mod filter;
mod local;
mod route;

pub use filter::{Filter, IFACE, NCCL_SOCKET_IFNAME};
pub use local::{LocalAddress, local_addresses};
pub use route::routes;
