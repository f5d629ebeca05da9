//! `tutti run --mpi` in an installed tree, with test doubles for the launcher and the library.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Outcome, TUTTI, tutti};

const UNUSED: &str = "no rank on this host ran a collective on Tutti";

/// A tree with the command, an empty library, and `echo` under the name `mpirun`.
fn tree() -> (TempDir, PathBuf) {
    let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = |name| root.path().canonicalize().unwrap().join(name);
    ["bin", "lib"].map(path).iter().for_each(|directory| fs::create_dir(directory).unwrap());
    fs::hard_link(TUTTI, path("bin/tutti")).unwrap();
    symlink("/bin/echo", path("bin/mpirun")).unwrap();
    let library = path("lib/libucc.so.1");
    Outcome::of(Command::new("cc").args(["-shared", "-xc", "/dev/null", "-o"]).arg(&library)).succeeded();
    (root, library)
}

fn run_mpi(root: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(root.join("bin/tutti"));
    command
        .env_clear()
        .env("PATH", env!("PATH"))
        .current_dir(root)
        .args(["run", "--mpi", "--"])
        .args(arguments);
    command
}

#[test]
fn the_job_gets_the_library_and_the_parameters() {
    let (root, library) = tree();
    let script = "echo $LD_PRELOAD $OMPI_MCA_coll_ucc_enable $OMPI_MCA_coll_ucc_priority; exit 5";
    let mut command = run_mpi(root.path(), &["sh", "-c", script]);
    let outcome = Outcome::of(&mut command);
    assert_eq!(outcome.stdout, format!("{} 1 100\n", library.display()));
    assert_eq!((outcome.code, outcome.stderr.as_str()), (Some(5), ""));
    command.env("LD_PRELOAD", "libm.so.6").env("OMPI_MCA_coll_ucc_priority", "40");
    assert_eq!(Outcome::of(&mut command).stdout, format!("libm.so.6:{} 1 40\n", library.display()));
    let outcome = Outcome::of(&mut run_mpi(root.path(), &["bin/mpirun", "-n", "2", "a  b"])).succeeded();
    assert_eq!(outcome.stdout, "-x LD_PRELOAD -n 2 a  b\n");
}

#[test]
fn it_says_when_no_collective_ran() {
    let (root, _) = tree();
    let stderr = |arguments: &[&str]| Outcome::of(&mut run_mpi(root.path(), arguments)).succeeded().stderr;
    assert!(stderr(&["true"]).contains(UNUSED));
    assert!(!stderr(&[TUTTI, "perf", "barrier", "--ranks", "2", "--no-bind", "-n", "1"]).contains(UNUSED));
}

#[test]
fn a_library_that_cannot_be_preloaded_is_refused() {
    let (root, library) = tree();
    let spaced = root.path().join("my libucc.so.1");
    fs::rename(library, &spaced).unwrap();
    Outcome::of(&mut run_mpi(root.path(), &["true"])).failed_with("--libucc");
    Outcome::of(tutti("run --mpi --libucc").arg(spaced).arg("true")).failed_with("a space or a colon");
    Outcome::of(&mut tutti("run --mpi --libucc /no/such/file true")).failed_with("cannot find /no/such/file");
    Outcome::of(&mut tutti("run --mpi -n 2 true")).failed_with("cannot be used with");
    Outcome::of(&mut tutti("run true")).failed_with("--ranks");
}
