//! `cl/hier` with `tl/sharp` between its nodes, which are made by naming them.

use std::time::Duration;

use tutti::ReduceOp::Sum;
use tutti::{InPlace, Status, Team};
use tutti_conformance::traced;
use tutti_gtest_sharp::{Aggregator, KEY, ROOMY};

use crate::{Job, LONG, assert_fails, meet, run_unlike, sum};

const NODES: u64 = 3;
/// Each rank's node and domain: uneven hosts, ranks dealt round-robin, and two domains a node.
const LAYOUTS: [&str; 3] = ["a0 a0 a0 b0 c0 c0", "a0 b0 c0 a0 b0 c0", "a0 a0 a1 a1 b0 b0 b1 b1 c0 c0 c1 c1"];

/// Runs `body` on each layout with no tuning but `settings`, and gives it the rank's node. Returns
/// the bytes that the aggregators received in each job.
fn on_each_layout(settings: &[(&str, &str)], body: impl Fn(&Team, &str, &[Aggregator]) + Sync) -> [u64; 3] {
    LAYOUTS.map(|layout| {
        let all @ [a, b, c] = &Aggregator::several(ROOMY);
        let places: Vec<_> = layout.split(' ').map(|place| place.split_at(1)).collect();
        let job = |&(node, domain): &(&str, &str)| {
            let job = (Job::untuned(format!("{a},{b},{c}"), KEY).set("UCC_TLS", "self,shm,tcp,sharp"))
                .set("UCC_TL_TCP_IFACE", "=lo")
                .set("UCC_COLL_TRACE", "diag")
                .set("UCC_CL_HIER_DOMAINS_FROM", "4")
                .set("UCC_NODE_NAME", node)
                .set("UCC_DOMAIN_NAME", domain);
            settings.iter().fold(job, |job, (name, value)| job.set(name, value))
        };
        run_unlike(&Vec::from_iter(places.iter().map(job)), |team| body(team, places[team.rank()].0, all));
        all.iter().map(|aggregator| aggregator.stop().received).sum()
    })
}

/// Checks what the trace says of a call. Only rank 0 has one.
#[track_caller]
fn on<T>(team: &Team, components: &str, call: impl FnOnce() -> T) -> T {
    let (outcome, line) = traced(call);
    assert!(team.rank() > 0 || line.as_ref().is_some_and(|line| line.contains(components)), "{line:?}");
    outcome
}

#[test]
fn the_leaders_stage_runs_on_the_aggregators() {
    let received = on_each_layout(&[], |team, _, _| on(team, "cl/hier @rab", || sum(team, 100)).unwrap());
    assert_eq!(received, [NODES * 400; 3]);
}

#[test]
fn the_rails_stages_run_on_the_aggregators() {
    let received =
        on_each_layout(&[], |team, _, _| on(team, "cl/hier @split_rail", || sum(team, LONG)).unwrap());
    assert_eq!(received, [NODES * 4 * LONG as u64; 3]);
}

#[test]
fn a_reproducible_job_sends_every_rank_to_the_aggregators_or_none() {
    let reproducible = ("UCC_REPRODUCIBLE", "y");
    let run = |components| {
        move |team: &Team, _: &str, _: &[Aggregator]| on(team, components, || sum(team, 100)).unwrap()
    };
    assert_eq!(on_each_layout(&[reproducible], run("cl/basic tl/tcp")), [0; 3]);
    let tuned = [reproducible, ("UCC_TL_SHARP_TUNE", "inf")];
    assert_eq!(on_each_layout(&tuned, run("cl/basic tl/sharp @star")), [6, 6, 12].map(|ranks| ranks * 400));
}

#[test]
fn a_dead_aggregator_fails_every_rank_of_every_node() {
    on_each_layout(&[], |team, _, aggregators| {
        if team.rank() == 0 {
            aggregators.iter().for_each(|aggregator| _ = aggregator.stop());
        }
        meet(team).unwrap();
        let outcome = on(team, "cl/hier @rab", || sum(team, 100));
        assert_fails(outcome, Status::Failed, &["lost aggregator 127.0.0.1:"]);
        meet(team).unwrap();
    });
}

#[test]
fn a_node_that_makes_another_call_fails_every_rank() {
    on_each_layout(&[], |team, node, _| {
        let outcome = on(team, "cl/hier @rab", || sum(team, if node == "c" { 3 } else { 2 }));
        assert_fails(outcome, Status::InvalidParam, &["mismatched calls", "of 8 bytes", "of 12 bytes"]);
        meet(team).unwrap();
    });
}

#[test]
fn an_absent_node_times_the_others_out_and_the_next_call_works() {
    let received = on_each_layout(&[], |team, node, _| {
        let twin = team.subset(&Vec::from_iter(0..team.size())).unwrap();
        if node != "c" {
            let call = || twin.allreduce(InPlace, &mut [0u8], Sum).timeout(Duration::from_millis(20)).run();
            assert_fails(on(team, "cl/hier @rab", call), Status::TimedOut, &[]);
        }
        meet(team).and_then(|()| sum(team, 100)).unwrap();
    });
    // A leader may have timed out before it sent its byte.
    assert!(received.iter().all(|bytes| (NODES * 400..NODES * 401).contains(bytes)), "{received:?}");
}
