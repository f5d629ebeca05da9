//! Collective algorithms as data.
//!
//! An algorithm is a pure function that lists one rank's [`Step`]s in terms of numbered blocks.
//! It knows nothing of bytes, datatypes or links: the engine binds blocks to memory and runs the
//! steps once for each segment of the data.

#![forbid(unsafe_code)]

mod algorithms;
mod builder;
mod step;
mod table;

pub use builder::{Builder, Params};
pub use step::{Place, Plan, Source, Step, Storage};
pub use table::{ALGORITHMS, Algorithm, find};
