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
const COLLECTIVES: &str = "allgather allgatherv allreduce alltoall alltoallv barrier bcast gather gatherv \
                           reduce reduce_scatter reduce_scatter_block scatter scatterv";

fn mpi_program(prefix: &Path) -> &'static Path {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    let build =
        || compile("mpi", &["mpi.c", "model.c"], &prefix.join("include"), &prefix.join("lib/libmpi.so"));
    PROGRAM.get_or_init(build)
}

/// A launch of ranks that share the cores, and keep to shared memory and loopback.
pub fn launch(prefix: &Path, ranks: u32) -> Command {
    let mut mpirun = command(prefix.join("bin/mpirun"));
    let flags = "--allow-run-as-root --oversubscribe --bind-to none --timeout 150 --mca pml ob1 --mca btl self,sm \
                 --mca mpi_yield_when_idle 1 --mca coll_ucc_enable 1 --mca coll_ucc_priority 100 \
                 -x UCC_CROWDED=y -np";
    mpirun.args(flags.split_whitespace()).arg(ranks.to_string()).env("OMPI_MCA_coll_ucc_verbose", "3");
    mpirun
}

/// Runs a program on Tutti, and gives what Open MPI logged that it ran, such as `ucc bcast`.
fn calls_of(mpirun: &mut Command, program: &Path, arguments: &[&str]) -> Vec<String> {
    let log =
        run(mpirun.arg("-x").arg(format!("LD_PRELOAD={}", library().display())).arg(program).args(arguments));
    assert_eq!(log.lines().find(|line| line.contains("] tutti ")), None, "Tutti complained");
    let calls = log.lines().filter_map(|line| line.split_once("running "));
    calls.map(|(_, call)| call.trim().replace("reduce scatter block", "reduce_scatter_block")).collect()
}

fn assert_ran_on_ucc(calls: &[String], expected: impl IntoIterator<Item = String>) {
    assert_eq!(calls.iter().find(|call| call.starts_with("fallback")), None);
    for name in expected {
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
        assert_ran_on_ucc(
            &calls,
            COLLECTIVES.split_whitespace().flat_map(|name| [name.into(), format!("i{name}")]),
        );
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
        assert_ran_on_ucc(&calls, ["alltoall", "barrier", "bcast", "collect", "reduce"].map(String::from));
    }
}

#[test]
fn a_fallback_is_noticed_and_does_no_harm() {
    let Some(prefix) = open_mpi() else { return };
    let calls = calls_of(&mut launch(&prefix, 2), mpi_program(&prefix), &["fallback"]);
    assert!(calls.contains(&"fallback allreduce".into()) && calls.contains(&"ucc scatterv".into()));
}

#[test]
fn a_mismatch_aborts_the_job_and_says_why() {
    let Some(prefix) = open_mpi() else { return };
    let mut mpirun = launch(&prefix, 2);
    mpirun.arg("-x").arg(format!("LD_PRELOAD={}", library().display()));
    let log = outcome(mpirun.arg(mpi_program(&prefix)).arg("mismatch")).unwrap_err();
    assert!(log.contains("mismatched calls") && log.contains("aborting") && !log.contains("FAILED"), "{log}");
}

#[test]
fn stock_ucc_is_noticed() {
    let Some(prefix) = open_mpi() else { return };
    let failure = outcome(command(mpi_program(&prefix)).arg("collectives")).unwrap_err();
    assert!(failure.contains("this is not Tutti's libucc"), "{failure}");
}
