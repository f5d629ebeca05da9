//! `tutti status`, and a job that outlives a rank. The ranks are this test program, run again.

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::{env, io, process, thread};

use crate::{Outcome, tutti};

#[path = "../../../../core/runtime/examples/survive.rs"]
mod survive;

/// The command that runs the calling test as a job, or `None` within that job.
fn job(flags: &str) -> Option<Command> {
    let mut command = tutti(&format!("run --no-bind {flags}"));
    command.arg(env::current_exe().unwrap()).args([thread::current().name()?, "--exact", "--nocapture"]);
    command.env("TUTTI_TEST_RANK", "y").env("UCC_TLS", "self,shm");
    env::var_os("TUTTI_TEST_RANK").is_none().then_some(command)
}

#[test]
fn the_example_loses_a_rank_and_finishes_its_work() {
    let Some(mut job) = job("-n 4 --keep-going") else { return survive::main().unwrap() };
    let outcome = Outcome::of(&mut job).failed_with("rank 3 (");
    assert_eq!(outcome.code, Some(9));
    assert_eq!(
        outcome.stdout.matches("of 3: the sum is 333332833333500000").count(),
        3,
        "{}",
        outcome.stdout
    );
}

#[test]
fn status_names_the_rank_that_holds_up_a_job() {
    let Some(mut job) = job("-n 3") else {
        let team = tutti::world().unwrap();
        team.allreduce([1], &mut [0], tutti::ReduceOp::Sum).run().unwrap();
        let request = (team.rank() > 0).then(|| team.barrier().start().unwrap());
        io::Write::write_all(&mut io::stderr(), format!("{}\n", process::id()).as_bytes()).unwrap();
        if let Some(request) = request {
            return request.wait().map(drop).unwrap();
        }
        io::stdin().read_to_end(&mut Vec::new()).unwrap();
        return team.barrier().run().unwrap();
    };
    let mut job = job.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(job.stderr.take().unwrap()).lines().map(Result::unwrap);
    for pid in lines.by_ref().take(3).collect::<Vec<_>>() {
        // A rank that is slow to answer counts as stopped.
        let mut outcomes = (0..20).map(|_| Outcome::of(&mut tutti(&format!("status {pid}"))));
        let is_whole = |Outcome { stdout, stderr, .. }: &Outcome| {
            [stdout, stderr].iter().all(|text| !text.contains("does not answer"))
        };
        let report = outcomes.find(is_whole).expect("some rank never answers").succeeded().stdout;
        for part in [
            "3 ranks, 1 collective",
            "never entered it: rank 0",
            "last call was allreduce",
            "in it: ranks 1-2",
        ] {
            assert!(report.contains(part), "{report}");
        }
    }
    assert!(job.wait().unwrap().success());
}

#[test]
fn status_refuses_a_process_that_is_no_rank() {
    Outcome::of(&mut tutti(&format!("status {}", process::id()))).failed_with("is not a rank");
    Outcome::of(&mut tutti("status 4000000000")).failed_with("No such file");
}
