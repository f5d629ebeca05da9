//! `tutti aggregate` as a process, with ranks that are processes too.

use std::io::{BufRead, BufReader, Write};
use std::process::{self, Child, Command, Stdio};
use std::{env, thread};

use tempfile::NamedTempFile;
use tutti::{InPlace, ReduceOp};

use crate::{Outcome, tutti};

const KEY: &str = "a key that only this test uses";

fn key_file(text: &str) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    file
}

struct Aggregator {
    process: Child,
    address: String,
}

impl Aggregator {
    fn start(key: &NamedTempFile) -> Self {
        let mut command = tutti("aggregate --listen 127.0.0.1:0 --key-file");
        let mut process = command.arg(key.path()).stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { process, address: line.strip_prefix("listening on ").unwrap().into() }
    }
}

impl Drop for Aggregator {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn on_sharp(arguments: &str, aggregators: &str, key: &NamedTempFile) -> Command {
    let mut command = tutti(arguments);
    command.env("UCC_TLS", "self,shm,sharp").env("UCC_TL_SHARP_TUNE", "inf").env("UCC_COLL_TRACE", "diag");
    command.env("UCC_TL_SHARP_AGGREGATORS", aggregators).env("UCC_TL_SHARP_KEY_FILE", key.path());
    command.env("UCC_TL_SHARP_TIMEOUT", "100");
    command
}

/// Runs the calling test again as a job in which `on_last_rank` happens between two allreduces.
fn job(on_last_rank: fn()) -> Option<(Outcome, Aggregator)> {
    if env::var_os("TUTTI_TEST_AGGREGATOR").is_some() {
        let (team, mut vector) = (tutti::world().unwrap(), vec![1; 100_000]);
        team.allreduce(InPlace, &mut vector, ReduceOp::Sum).run().unwrap();
        team.fanin(2).run().unwrap();
        if team.rank() == 2 {
            on_last_rank();
        }
        team.allreduce(InPlace, &mut vector, ReduceOp::Sum).run().unwrap_err();
        println!("the call failed");
        return None;
    }
    let key = key_file(KEY);
    let aggregator = Aggregator::start(&key);
    let mut job = on_sharp("run --no-bind --keep-going -n 3", &aggregator.address, &key);
    job.arg(env::current_exe().unwrap()).args([thread::current().name()?, "--exact", "--nocapture"]);
    let outcome = Outcome::of(job.env("TUTTI_TEST_AGGREGATOR", aggregator.process.id().to_string()));
    assert_eq!(outcome.stderr.matches("tl/sharp @tree").count(), 2, "{}", outcome.stderr);
    Some((outcome, aggregator))
}

fn kill(pid: u32) {
    let pid = rustix::process::Pid::from_raw(pid as i32).unwrap();
    rustix::process::kill_process(pid, rustix::process::Signal::KILL).unwrap();
}

#[test]
fn a_tree_of_processes_gives_right_results() {
    let key = key_file(KEY);
    let [root, left, right] = [(); 3].map(|()| Aggregator::start(&key));
    let tree = format!("{}({},{})", root.address, left.address, right.address);
    let as_saved_on_windows = key_file(&format!("\u{feff}{KEY}\r\n"));
    let mut perf =
        on_sharp("perf allreduce --ranks 4 --no-bind -b 8 -e 256K -f 32 -n 2", &tree, &as_saved_on_windows);
    let outcome = Outcome::of(&mut perf).succeeded();
    assert!(outcome.stderr.lines().any(|line| line.contains("262144") && line.contains("tl/sharp @tree")));
    assert_eq!(Vec::from_iter(outcome.rows().iter().map(|row| [row[8], row[12]])), [["0"; 2]; 4]);
}

#[test]
fn a_killed_aggregator_fails_the_call_by_name() {
    let kill_it = || kill(env::var("TUTTI_TEST_AGGREGATOR").unwrap().parse().unwrap());
    let Some((outcome, aggregator)) = job(kill_it) else { return };
    let outcome = outcome.succeeded();
    assert_eq!(outcome.stdout.matches("the call failed").count(), 3);
    assert!(
        outcome.stderr.contains(&format!("lost aggregator {}", aggregator.address)),
        "{}",
        outcome.stderr
    );
}

#[test]
fn a_killed_rank_fails_the_call_by_name_and_the_aggregator_lives() {
    let Some((outcome, mut aggregator)) = job(|| kill(process::id())) else { return };
    let outcome = outcome.failed_with("rank 2 (");
    assert_eq!(outcome.stdout.matches("the call failed").count(), 2, "{}", outcome.stderr);
    assert!(aggregator.process.try_wait().unwrap().is_none());
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let (key, short) = (key_file(KEY), key_file("secret\n"));
    let start = |listen: &str, file: &std::path::Path| {
        Outcome::of(tutti(&format!("aggregate --listen {listen} --key-file")).arg(file))
    };
    start("127.0.0.1:0", short.path()).failed_with("must hold from 16 to 4096 bytes");
    start("127.0.0.1:0", "/nonexistent".as_ref()).failed_with("cannot read the key file /nonexistent");
    start("7500", key.path()).failed_with("cannot listen on 7500");
    let first = Aggregator::start(&key);
    start(&first.address, key.path()).failed_with("Address already in use");

    let outcome = Outcome::of(&mut on_sharp("perf barrier --no-bind", "no-port", &key)).succeeded();
    assert!(outcome.stderr.contains("UCC_TL_SHARP_AGGREGATORS: \"no-port\" is not HOST:PORT"));
}
