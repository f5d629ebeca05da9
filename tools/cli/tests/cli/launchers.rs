//! Jobs under imitations of each launcher's variables.

use std::process::Stdio;

use crate::{Outcome, tutti};

/// Starts `ranks` of a job with these variables, in which `%r` is the rank and `%j` names the job.
fn job(name: &str, variables: &str, ranks: &[u32], flags: &str) -> Vec<Outcome> {
    let variables = variables.replace("%j", &format!("{name}{}", std::process::id()));
    let start = |rank: &u32| {
        let variables = variables.replace("%r", &rank.to_string());
        let mut command = tutti(&format!("perf allreduce -b 8 -e 8 -n 1 {flags}"));
        command.envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()));
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let children: Vec<_> = ranks.iter().map(start).collect();
    children.into_iter().map(|child| child.wait_with_output().unwrap().into()).collect()
}

#[test]
fn ranks_on_one_host_need_no_address() {
    for variables in [
        "OMPI_COMM_WORLD_RANK=%r OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3 PMIX_NAMESPACE=%j",
        "SLURM_PROCID=%r SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=1 SLURM_JOB_ID=%j SLURM_STEP_ID=0",
        "RANK=%r WORLD_SIZE=3 LOCAL_WORLD_SIZE=3 TORCHELASTIC_RUN_ID=%j MASTER_ADDR=localhost MASTER_PORT=29500",
    ] {
        let outcomes: Vec<_> =
            job("local", variables, &[2, 1, 0], "").into_iter().map(Outcome::succeeded).collect();
        assert_eq!(outcomes.iter().map(|outcome| outcome.rows().len()).collect::<Vec<_>>(), [0, 0, 1]);
        assert!(outcomes[2].stdout.contains("# nRanks 3 "));
    }
}

#[test]
fn a_rank_that_never_arrives_is_named_by_the_others() {
    let variables = "TUTTI_RANK=%r TUTTI_SIZE=2 TUTTI_JOB=%j UCC_RENDEZVOUS_TIMEOUT=1";
    job("absent", variables, &[0], "").remove(0).failed_with("rank 1 of 2 did not arrive");
}

#[test]
fn a_job_that_cannot_form_says_why() {
    let variables = "SLURM_PROCID=%r SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_JOB_ID=%j";
    job("spread", variables, &[0], "").remove(0).failed_with("set UCC_RENDEZVOUS");
    job("spread", variables, &[0], "--ranks 4").remove(0).failed_with("the launcher started 2");
}

#[test]
fn a_rank_that_fails_at_start_up_fails_the_others() {
    let mut command = tutti("run -n 3 --keep-going sh -c");
    let script = r#"[ $TUTTI_RANK = 2 ] && export UCC_CLS=^basic,hier; exec "$0" perf barrier"#;
    let outcome = Outcome::of(command.args([script, crate::TUTTI])).failed_with("UCC_CLS leaves no");
    assert_eq!(
        outcome.stderr.matches("rank 2 failed or left during start-up").count(),
        2,
        "{}",
        outcome.stderr
    );
}
