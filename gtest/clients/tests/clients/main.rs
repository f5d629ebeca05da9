//! `libucc.so.1` as its clients see it. The programs are in `c/`.

#![forbid(unsafe_code)]

mod api;
mod faults;
mod headers;
mod install;
mod library;
mod nccl_tuner;
mod open_mpi;
mod plugins;
mod set_up;
mod support;
mod zero_copy;
