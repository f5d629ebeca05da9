//! What a whole job makes of its ranks' settings.

use crate::{Outcome, TUTTI, tutti};

/// A job of three ranks, of which the first to start has `variable` set to `value`.
fn job_with_one_rank(variable: &str, value: &str) -> Outcome {
    let scratch = tempfile::tempdir().unwrap();
    let script =
        r#"if mkdir "$0/first" 2>/dev/null; then export "$1=$2"; fi; exec "$3" perf allreduce -b 8 -e 8"#;
    Outcome::of(tutti("run -n 3 sh -c").arg(script).arg(scratch.path()).args([variable, value, TUTTI]))
}

#[test]
fn a_malformed_value_is_told_once_a_job_and_the_default_runs() {
    let mut job = tutti("perf allreduce --ranks 3 -b 8 -e 8");
    let outcome = Outcome::of(job.env("UCC_TL_SHM_TUNE", "allreduce:@rnig")).succeeded();
    let complaints: Vec<_> = outcome.stderr.lines().filter(|line| line.contains("rnig")).collect();
    assert_eq!(complaints.len(), 1, "{}", outcome.stderr);
    assert!(complaints[0].contains("UCC_TL_SHM_TUNE") && complaints[0].contains("`ring`"), "{complaints:?}");
    assert_eq!(outcome.rows().len(), 1);
}

#[test]
fn ranks_whose_tuning_differs_are_told_which_setting() {
    job_with_one_rank("UCC_TL_SHM_TUNE", "allreduce:@ring").failed_with("UCC_TL_SHM_TUNE is");
    job_with_one_rank("UCC_TL_SHM_ALLREDUCE_KN_RADIX", "3").failed_with("UCC_TL_SHM_ALLREDUCE_KN_RADIX is");
}

#[test]
fn a_transport_that_one_rank_turns_off_is_dropped_on_all() {
    assert_eq!(job_with_one_rank("UCC_TL_TCP_TUNE", "0").succeeded().rows().len(), 1);
}
