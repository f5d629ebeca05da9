//! What the tests and the benchmark of plugins share.

#![forbid(unsafe_code)]

use std::path::{Path, PathBuf};

/// The shared object of a `cdylib` among this package's dependencies.
pub fn built(name: &str) -> PathBuf {
    let file = std::env::current_exe().unwrap().with_file_name(format!("lib{name}.so"));
    assert!(file.exists(), "Cargo has not built {}", file.display());
    file
}

/// Gives `object` the name of the plugin of `component`, such as `tl/shm`, in `directory`.
pub fn link(object: &Path, directory: &Path, component: &str) -> PathBuf {
    let file = directory.join(format!("libtutti_{}.so", component.replace('/', "_")));
    std::os::unix::fs::symlink(object, &file).unwrap();
    file
}
