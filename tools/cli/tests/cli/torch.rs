//! `tutti run --torch`. What the variable does is tested under PyTorch, in `plugins/pytorch`.

use crate::{Outcome, TUTTI, tutti};

const UNUSED: &str = "no rank on this host reached Tutti";

#[test]
fn it_sets_the_variable_and_says_if_nothing_used_tutti() {
    let idle = Outcome::of(&mut tutti("run --torch -- printenv TUTTI_REPLACE_GLOO")).succeeded();
    assert!(idle.stdout == "1\n" && idle.stderr.contains(UNUSED), "{}{}", idle.stdout, idle.stderr);

    let mut job = tutti("run --torch --");
    job.arg(TUTTI)
        .args(["perf", "barrier", "--ranks", "2", "--no-bind", "-n", "1"])
        .env("UCC_TLS", "shm,self");
    assert!(!Outcome::of(&mut job).succeeded().stderr.contains(UNUSED));

    let failed = Outcome::of(tutti("run --torch -- sh -c").arg("exit 7"));
    assert_eq!((failed.code, failed.stderr.as_str()), (Some(7), ""));
}
