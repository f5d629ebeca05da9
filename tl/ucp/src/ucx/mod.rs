//! UCX behind safe types. All of them keep their worker alive, and stay on one thread with it.

mod endpoint;
mod library;
mod request;
mod worker;

pub use endpoint::{BulkEndpoint, FrameEndpoint};
pub use library::Context;
pub use request::Request;
pub use worker::{Incoming, Lease, Worker};

// SAFETY: every handle that shares a worker is owned by the one link, so they change threads
// together, and the worker is made in the mode that allows that.
unsafe impl Send for crate::link::UcpLink {}
