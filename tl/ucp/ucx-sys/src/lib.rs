//! The part of UCX's UCP interface that Tutti uses, as of UCX 1.13.
//!
//! Names are UCX's, and its headers document them. A parameter structure carries a mask of the
//! fields that are set, so it may be declared without its later fields. Every
//! declaration also records itself, and `tests/layout.rs` has a C compiler check the records.

#![allow(missing_docs, non_camel_case_types)]

#[allow(unsafe_code)]
mod functions;
mod types;

pub use functions::{FUNCTIONS, Ucp};
pub use types::*;

/// The oldest UCX that has all of this, as major and minor number.
pub const OLDEST_VERSION: (u32, u32) = (1, 13);
