//! Tuner files: rows in NCCL's and RCCL's CSV format, of which the first that matches a call wins.
//!
//! This crate knows the format and no component. The runtime and the plugin for NCCL each decide
//! what a [`Row`] does. It is no part of the stable API, but the format is.

#![forbid(unsafe_code)]

mod columns;
mod fields;
mod file;
mod nccl;
mod row;
pub mod text;

pub use file::{Skipped, TunerFile};
pub use nccl::{Algorithm, COLLECTIVES, Protocol};
pub use row::{Filter, Row, Target};

/// The variable that names the file, unless `UCC_TUNER_FILE` is set.
pub const NCCL_VARIABLE: &str = "NCCL_TUNER_CONFIG_FILE";

/// The names of the columns, as a row.
pub const HEADER: &str =
    "collective_type,min_bytes,max_bytes,algorithm,protocol,channels,nNodes,nRanks,numPipeOps,regBuff";
