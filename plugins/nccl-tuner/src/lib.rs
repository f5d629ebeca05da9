//! `libnccl-tuner-tutti.so`: serves a tuner file to NCCL and RCCL, through versions 2 to 6 of their tuner ABI.

#[allow(unsafe_code)]
mod abi;
#[allow(unsafe_code)]
mod log;
mod tuner;
