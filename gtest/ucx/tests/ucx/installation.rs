//! Where the two UCXs are.

use std::env;
use std::path::{Path, PathBuf};

pub struct Installation {
    pub library: PathBuf,
    pub headers: PathBuf,
}

impl Installation {
    /// The distribution's, which the dynamic linker finds by itself.
    pub fn system() -> Result<Self, &'static str> {
        Self { library: "libucp.so.0".into(), headers: "/usr/include".into() }
            .if_present("its headers are missing; on Debian they are in libucx-dev")
    }

    /// The one that comes with Open MPI, where `tools/mpi-bench/fetch-peer` puts that.
    pub fn conda() -> Result<Self, &'static str> {
        let path = |variable| env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from);
        let user_cache = path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
        let cache = path("TUTTI_CACHE").or_else(|| Some(user_cache?.join("tutti"))).unwrap_or_default();
        let prefix = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(cache).join("openmpi");
        Self { library: prefix.join("lib/libucp.so.0"), headers: prefix.join("include") }
            .if_present("it is missing; `make test` fetches it if micromamba or conda is on the PATH")
    }

    fn if_present(self, reason: &'static str) -> Result<Self, &'static str> {
        self.headers.join("ucp/api/ucp.h").exists().then_some(self).ok_or(reason)
    }
}
