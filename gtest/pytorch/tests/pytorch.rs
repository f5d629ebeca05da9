//! Lays the backend out as an installed package, with this build's extension, and runs pytest on it.

use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn backend() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../plugins/pytorch")
}

/// The interpreter of the environment that `make test` fetches, unless another is named.
fn python() -> Option<PathBuf> {
    env::var_os("TUTTI_TEST_PYTHON").map(PathBuf::from).or_else(|| {
        let mut find = Command::new(backend().join("tests/fetch-torch"));
        let found = find.arg("--find").current_dir(backend().join("../..")).output().unwrap();
        let prefix = String::from_utf8(found.stdout).unwrap();
        found.status.success().then(|| Path::new(prefix.trim_end()).join("bin/python"))
    })
}

fn lay_out(site: &Path) -> io::Result<()> {
    let (package, metadata) = (site.join("tutti_ccl"), site.join("tutti_ccl-0.dist-info"));
    fs::create_dir(&package)?;
    for file in fs::read_dir(backend().join("python/tutti_ccl"))? {
        let path = file?.path();
        if let Some(name) = path.file_name().filter(|_| path.extension().is_some_and(|kind| kind == "py")) {
            symlink(&path, package.join(name))?;
        }
    }
    symlink(env::current_exe()?.with_file_name("libtutti_pytorch.so"), package.join("_native.abi3.so"))?;

    let project = fs::read_to_string(backend().join("pyproject.toml"))?;
    let entry = project.lines().skip_while(|line| !line.contains("\"torch.backends\"")).nth(1).unwrap();
    fs::create_dir(&metadata)?;
    fs::write(metadata.join("METADATA"), "Name: tutti-ccl\nVersion: 0\n")?;
    fs::write(metadata.join("entry_points.txt"), format!("[torch.backends]\n{}\n", entry.replace('"', "")))
}

#[test]
fn the_backend_passes_its_tests() {
    let Some(python) = python() else {
        let reason = "PyTorch is missing; `make test` fetches it with micromamba or conda";
        assert!(env::var("CI").as_deref() != Ok("true"), "CI never skips, but {reason}");
        // Past the capture of the test's output.
        return writeln!(io::stderr(), "SKIPPED the_backend_passes_its_tests: {reason}").unwrap();
    };
    let site = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    lay_out(site.path()).unwrap();
    let mut pytest = Command::new(python);
    pytest.args(["-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider"]).arg(backend().join("tests"));
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("UCC_")) {
        pytest.env_remove(name);
    }
    // Without cached bytecode, each import of PyTorch takes seconds longer.
    pytest.env_remove("PYTHONDONTWRITEBYTECODE").env_remove("LD_LIBRARY_PATH");
    assert!(pytest.env("PYTHONPATH", site.path()).current_dir(site.path()).status().unwrap().success());
}
