//! `libucc.so.1`: UCC 1.8's C interface over `tutti::raw`.
//!
//! An entry point converts its arguments, checks what only C can get wrong, and calls the core.
//! The headers in `include/` state each function's contract, which is also its safety condition:
//! a pointer is NULL or valid, and a handle has not been released.
//!
//! Clients leave unused fields uninitialised, and older ones pass shorter structs. Their structs
//! therefore stay behind raw pointers, and are read one valid field at a time.

#![allow(unsafe_code, reason = "this crate is the boundary with C")]

mod abi;
mod arguments;
mod boundary;
mod caller;
mod collective;
mod config;
mod context;
mod datatype;
mod engine;
mod library;
mod memory;
mod oob;
mod open_mpi;
mod split;
mod team;
mod team_params;
mod version;
mod zero_copy;
