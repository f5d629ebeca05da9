//! Collective communication.

#[doc(hidden)]
pub mod log;
#[doc(hidden)]
pub mod raw;
#[doc(hidden)]
pub mod registry;
#[doc(hidden)]
pub mod select;
#[doc(hidden)]
pub mod settings;
