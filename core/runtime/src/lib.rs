//! Collective communication.

#[doc(hidden)]
pub mod registry;
