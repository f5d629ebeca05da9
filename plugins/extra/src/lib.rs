//! Links the in-tree components beyond the host path. `make install` installs them as plugins, and
//! a build with Cargo's default features links them in.

#![forbid(unsafe_code)]

use tutti_cl_hier as _;
use tutti_ec_cuda as _;
use tutti_mc_cuda as _;
use tutti_tl_cuda as _;
use tutti_tl_nccl as _;
use tutti_tl_sharp as _;
use tutti_tl_ucp as _;
