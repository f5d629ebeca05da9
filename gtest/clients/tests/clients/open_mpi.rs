//! MPI and OpenSHMEM programs on an unmodified Open MPI, with Tutti preloaded.
//!
//! Open MPI silently runs its own code when UCC declines a call, so each test reads its log.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use crate::support::{command, compile, library, open_mpi, outcome, run};

/// Each test runs on each of these alone.
const TRANSPORTS: &[&str] = &["shm", "tcp", "ucp"];

/// MPI's collectives, as Open MPI's log names their non-blocking forms after an `i`.
const SERVED: &str = "allreduce barrier reduce reduce_scatter_block";
const DECLINED: &str =
    "allgather allgatherv alltoall alltoallv bcast gather gatherv reduce_scatter scatter scatterv";

/// What Tutti's advice to use the MPI front contains.
const ADVICE: &str = "libtutti_mpi.so";

fn mpi_program(prefix: &Path) -> &'static Path {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    let build =
        || compile("mpi", &["mpi.c", "model.c"], &prefix.join("include"), &prefix.join("lib/libmpi.so"));
    PROGRAM.get_or_init(build)
}

/// A launch of ranks that share the cores, and keep to shared memory and loopback.
pub fn launch(prefix: &Path, ranks: u32) -> Command {
    launch_over(prefix, ranks, "self,sm")
}

fn launch_over(prefix: &Path, ranks: u32, btls: &str) -> Command {
    let mut mpirun = command(prefix.join("bin/mpirun"));
    let flags = "--allow-run-as-root --oversubscribe --bind-to none --timeout 150 --mca pml ob1 \
                 --mca mpi_yield_when_idle 1 --mca coll_ucc_enable 1 --mca coll_ucc_priority 100 \
                 -x UCC_CROWDED=y -np";
    mpirun.args(["--mca", "btl", btls]);
    mpirun.args(flags.split_whitespace()).arg(ranks.to_string()).env("OMPI_MCA_coll_ucc_verbose", "3");
    mpirun
}

/// Runs a program on Tutti, and gives what Open MPI logged that it ran, such as `ucc bcast`.
fn calls_of(mpirun: &mut Command, program: &Path, arguments: &[&str]) -> Vec<String> {
    let log =
        run(mpirun.arg("-x").arg(format!("LD_PRELOAD={}", library().display())).arg(program).args(arguments));
    let complaint = log.lines().find(|line| line.contains("] tutti ") && !line.contains(ADVICE));
    assert_eq!(complaint, None, "Tutti complained");
    let calls = log.lines().filter_map(|line| line.split_once("running "));
    calls.map(|(_, call)| call.trim().replace("reduce scatter block", "reduce_scatter_block")).collect()
}

fn assert_ran_on_ucc(calls: &[String], expected: impl IntoIterator<Item = String>) {
    for name in expected {
        assert!(!calls.contains(&format!("fallback {name}")), "Tutti declined {name}");
        assert!(calls.contains(&format!("ucc {name}")), "{name} never reached Tutti");
    }
}

fn run_mpi(scenario: &str, ranks: u32) {
    let Some(prefix) = open_mpi() else { return };
    for &transport in TRANSPORTS {
        let calls = calls_of(
            launch(&prefix, ranks).env("UCC_TLS", format!("self,{transport}")),
            mpi_program(&prefix),
            &[scenario],
        );
        let both_forms =
            |names: &'static str| names.split(' ').flat_map(|name| [name.into(), format!("i{name}")]);
        assert_ran_on_ucc(&calls, both_forms(SERVED));
        for name in both_forms(DECLINED) {
            assert!(calls.contains(&format!("fallback {name}")), "Tutti ran {name}");
        }
    }
}

#[test]
fn every_collective_in_every_form() {
    run_mpi("collectives", 2);
    run_mpi("collectives", 5);
}

#[test]
fn communicators_come_and_go() {
    run_mpi("communicators", 4);
}

#[test]
fn thread_multiple() {
    run_mpi("threads", 3);
}

#[test]
fn openshmem() {
    let Some(prefix) = open_mpi() else { return };
    let program = compile("shmem", &["shmem.c"], &prefix.join("include"), &prefix.join("lib/liboshmem.so"));
    for &transport in TRANSPORTS {
        let mut mpirun = launch(&prefix, 3);
        // MPI's own instance of the library runs too, but stays out of the log.
        mpirun.env("UCC_TLS", format!("self,{transport}")).env_remove("OMPI_MCA_coll_ucc_verbose");
        mpirun.args(
            "--mca scoll_ucc_enable 1 --mca scoll_ucc_priority 100 --mca scoll_ucc_verbose 3".split(' '),
        );
        let calls = calls_of(mpirun.args(["-x", "SHMEM_SYMMETRIC_SIZE=16M"]), &program, &[]);
        assert_ran_on_ucc(&calls, ["alltoall", "barrier", "collect", "reduce"].map(String::from));
        // Three PEs run the first broadcast on Tutti, and two decline the one that leaves out PE 0.
        let count = |wanted: &str| calls.iter().filter(|call| *call == wanted).count();
        assert_eq!([count("ucc bcast"), count("fallback bcast"), count("fallback reduction")], [5, 2, 0]);
    }
}

#[test]
fn a_fallback_is_noticed_and_does_no_harm() {
    let Some(prefix) = open_mpi() else { return };
    let calls = calls_of(&mut launch(&prefix, 2), mpi_program(&prefix), &["fallback"]);
    assert!(calls.contains(&"fallback allreduce".into()) && calls.contains(&"ucc reduce".into()));
}

#[test]
fn a_mismatch_aborts_the_job_and_says_why() {
    let Some(prefix) = open_mpi() else { return };
    let mut mpirun = launch(&prefix, 2);
    mpirun.arg("-x").arg(format!("LD_PRELOAD={}", library().display()));
    let log = outcome(mpirun.arg(mpi_program(&prefix)).arg("mismatch")).unwrap_err();
    assert!(log.contains("mismatched calls") && log.contains("aborting") && !log.contains("FAILED"), "{log}");
}

/// How a scenario of `ucc_route.c` ends on three ranks.
fn route(scenario: &str) -> Option<Result<String, String>> {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    let prefix = open_mpi()?;
    let build =
        || compile("ucc_route", &["ucc_route.c"], &prefix.join("include"), &prefix.join("lib/libmpi.so"));
    // Open MPI joins two jobs over TCP.
    let mut mpirun = launch_over(&prefix, 3, "self,sm,tcp");
    // `-x` does not reach spawned processes, but the launcher's own environment does.
    mpirun.args(["--mca", "btl_tcp_if_include", "lo"]).env("LD_PRELOAD", library());
    Some(outcome(mpirun.arg(PROGRAM.get_or_init(build)).arg(scenario)))
}

#[test]
fn ranks_may_differ_in_datatype_and_the_front_is_named_once() {
    let Some(log) = route("mixed_datatypes").map(Result::unwrap) else { return };
    assert_eq!(log.matches(ADVICE).count(), 1, "{log}");
}

#[test]
fn a_sloppy_root_gets_its_data() {
    route("sloppy_root").transpose().unwrap();
}

#[test]
fn ranks_may_differ_in_working_in_place() {
    route("partly_in_place").transpose().unwrap();
}

#[test]
fn a_refusal_on_some_ranks_aborts_the_job_and_says_why() {
    let Some(log) = route("aliased_reduction").map(Result::unwrap_err) else { return };
    assert!(
        log.contains("src and dst overlap") && log.contains("aborting") && !log.contains("FAILED"),
        "{log}"
    );
}

#[test]
fn only_a_communicator_that_spans_jobs_is_declined() {
    let Some(log) = route("merge").map(Result::unwrap) else { return };
    let count = |how: &str| log.matches(&format!("running {how} iallreduce")).count();
    assert!(count("fallback") >= 2 && count("ucc") - count("fallback") >= 3, "{log}");
}

#[test]
fn a_program_with_only_a_session_runs_on_open_mpi() {
    let Some(log) = route("session").map(Result::unwrap) else { return };
    assert!(log.contains(ADVICE), "{log}");
}

#[test]
fn stock_ucc_is_noticed() {
    let Some(prefix) = open_mpi() else { return };
    let failure = outcome(command(mpi_program(&prefix)).arg("collectives")).unwrap_err();
    assert!(failure.contains("this is not Tutti's libucc"), "{failure}");
}
