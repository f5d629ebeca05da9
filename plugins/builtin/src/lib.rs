//! Links the host path, whose components register themselves, so that the core names none.

#![forbid(unsafe_code)]

use tutti_cl_basic as _;
use tutti_ec_cpu as _;
use tutti_mc_cpu as _;
use tutti_tl_self as _;
use tutti_tl_shm as _;
use tutti_tl_tcp as _;
