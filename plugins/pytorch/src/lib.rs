//! `tutti_ccl._native`: calls on raw memory, which the Python package turns into a process group.
//!
//! Only `python`, `memory` and `rendezvous` touch the interpreter. The `driver` thread never does,
//! so data moves whoever holds the GIL.

#[allow(unsafe_code)]
mod call;
mod driver;
mod memory;
mod operation;
mod pairs;
mod python;
mod rendezvous;
