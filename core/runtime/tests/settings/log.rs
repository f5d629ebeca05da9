//! The log and the process's own environment, each case in a process of its own.

use std::process::Command;

use tempfile::{TempDir, tempdir};
use tutti::settings::Config;

use crate::assert_mentions;

#[test]
#[ignore = "the other tests of this file run it as a child process"]
fn child() {
    tutti::log::init(&Config::read(Some("OMPI")));
    tutti::log::init(&Config::read(Some("OSHMEM")));
    tracing::warn!(target: "tutti::team", rank = 3, "core warning");
    tracing::info!(target: "tutti::team", "core information");
    tracing::debug!(target: "tutti_tl_near::ring", "near detail");
    if Config::read(Some("OSHMEM")).coll_trace() > tutti::settings::Level::Warn {
        tracing::info!(target: "coll_trace", "a collective");
    }
}

/// The child's stderr, with `home` as its home and working directory.
fn run(home: &TempDir, variables: &[(&str, &str)]) -> String {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "log::child", "--ignored"]).current_dir(home.path());
    let output =
        command.env_clear().env("HOME", home.path()).envs(variables.iter().copied()).output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

/// The lines without their time, host and process.
fn lines(log: &str) -> Vec<&str> {
    log.lines().map(|line| line.split_once("] tutti ").unwrap().1).collect()
}

const WARNING: &str = "core WARN core warning rank=3";
const INFORMATION: &str = "core INFO core information";
const DETAIL: &str = "tl/near DEBUG near detail";

#[test]
fn levels_apply_by_prefix_and_component() {
    for (variables, expected) in [
        (&[][..], &[WARNING][..]),
        (&[("UCC_LOG_LEVEL", "error"), ("OMPI_UCC_LOG_LEVEL", "INFO")], &[WARNING, INFORMATION]),
        (&[("UCC_LOG_LEVEL", "poll")], &[WARNING, INFORMATION, DETAIL]),
        (&[("UCC_TL_NEAR_LOG_LEVEL", "debug")], &[WARNING, DETAIL]),
        (&[("UCC_LOG_LEVEL", "debug"), ("UCC_TL_NEAR_LOG_LEVEL", "warn")], &[WARNING, INFORMATION]),
        (&[("UCC_LOG_LEVEL", "fatal"), ("OSHMEM_UCC_COLL_TRACE", "info")], &["coll_trace INFO a collective"]),
    ] {
        assert_eq!(lines(&run(&tempdir().unwrap(), variables)), expected, "{variables:?}");
    }
}

#[test]
fn the_log_file_is_named_by_host_and_process() {
    let home = tempdir().unwrap();
    assert_eq!(run(&home, &[("UCC_LOG_FILE", "%h:%p")]), "");
    let file = std::fs::read_dir(home.path()).unwrap().next().unwrap().unwrap();
    let log = std::fs::read_to_string(file.path()).unwrap();
    assert_mentions(&log, &[&format!("[{}] tutti {WARNING}", file.file_name().display())]);
    assert_mentions(&run(&home, &[("UCC_LOG_FILE", "missing/log")]), &["cannot open UCC_LOG_FILE", WARNING]);
}

#[test]
fn the_file_at_home_is_read_unless_turned_off() {
    let home = tempdir().unwrap();
    std::fs::write(home.path().join("ucc.conf"), "UCC_LOG_LEVEL=info").unwrap();
    assert_eq!(lines(&run(&home, &[])), [WARNING, INFORMATION]);
    assert_eq!(lines(&run(&home, &[("UCC_CONFIG_FILE", "")])), [WARNING]);
}
