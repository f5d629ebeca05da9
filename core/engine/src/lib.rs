//! Runs plans over any point-to-point [`Link`], which makes a link into a whole transport layer.
//!
//! A plan is compiled into a `program`, a `layout` binds its blocks to the call's memory, and a
//! `task` runs the program once for each segment, with a few segments in flight. The engine never
//! dereferences a user's buffer: the EC copies and reduces, and links see only host memory.

#![forbid(unsafe_code)]

mod defaults;
mod engine;
mod layout;
mod link;
mod mailbox;
mod message;
mod ops;
mod program;
mod scratch;
mod task;
mod tuning;

pub use defaults::{Switch, manifest, network_offers, network_switches, offers};
pub use engine::Engine;
pub use link::{Arrival, Link, Loan, Pace, Received};
pub use message::{Fingerprint, Header, Key};
