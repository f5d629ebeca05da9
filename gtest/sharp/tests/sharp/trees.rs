//! Where the data goes, and in which order it is combined.

use tutti::{InPlace, ReduceOp};
use tutti_gtest_sharp::{Aggregator, KEY, ROOMY};

use crate::{Job, LONG, sum};

const VECTOR: u64 = 4 * LONG as u64;

#[test]
fn a_root_receives_one_vector_from_each_leaf() {
    let all @ [root, left, right] = &Aggregator::several(ROOMY);
    Job::on(format!("{root}({left},{right})")).run(6, |team| sum(team, LONG));
    // A leaf has three ranks, and the result from above.
    assert_eq!(all.each_ref().map(|aggregator| aggregator.stop().received), [2, 4, 4].map(|n| n * VECTOR));
}

#[test]
fn a_team_below_one_leaf_goes_no_higher() {
    let all @ [root, left, right] = &Aggregator::several(ROOMY);
    Job::on(format!("{root}({left},{right})")).run(4, |team| sum(&team.split(team.rank() / 2, 0)?, LONG));
    assert_eq!(all.each_ref().map(|aggregator| aggregator.stop().received), [0, 2, 2].map(|n| n * VECTOR));
}

#[test]
fn a_result_goes_only_to_the_leaves_that_need_it() {
    let all @ [root, left, right] = &Aggregator::several(ROOMY);
    Job::on(format!("{root}({left},{right})"))
        .run(4, |team| team.reduce(vec![1u32; LONG], &mut vec![0; LONG], ReduceOp::Sum, 3).run());
    assert_eq!(all.each_ref().map(|aggregator| aggregator.stop().received), [2, 2, 3].map(|n| n * VECTOR));
}

#[test]
fn a_long_vector_is_shared_evenly_among_the_trees() {
    let all @ [a, b, c, d] = &Aggregator::several(ROOMY);
    Job::on(format!("{a},{b},{c},{d}")).run(3, |team| sum(team, LONG));
    assert_eq!(all.each_ref().map(|aggregator| aggregator.stop().received), [3 * VECTOR / 4; 4]);
}

/// Rank order gives 1, the order of a tree with two leaves 0, and some others 2.
const INEXACT: [f32; 4] = [1.0, 1e8, -1e8, 1.0];

/// The sum when the ranks come in the opposite of their order.
fn inexact_sum(job: Job) -> f32 {
    let sums = job.run(4, |team| {
        let mut request = None;
        for turn in (0..4).rev() {
            if team.rank() == turn {
                request = Some(team.allreduce(InPlace, vec![INEXACT[turn]; 9000], ReduceOp::Sum).start()?);
            }
            // A team of its own, since the ranks make this call and that one in different orders.
            crate::meet(&team.subset(&[3, 2, 1, 0])?)?;
        }
        Ok(request.unwrap().wait()?.1)
    });
    assert!(sums.concat().iter().all(|&sum| sum == sums[0][0]));
    sums[0][0]
}

#[test]
fn the_order_follows_the_tree_and_not_the_arrivals() {
    let [root, left, right] = &Aggregator::several(ROOMY);
    assert_eq!(inexact_sum(Job::on(root)), 1.0);
    assert_eq!(inexact_sum(Job::on(format!("{root}({left},{right})"))), 0.0);
}

#[test]
fn a_reproducible_job_uses_one_level_and_passes_over_two() {
    let [lone, root, left, right] = &Aggregator::several(ROOMY);
    for aggregators in [lone.to_string(), format!("{root}({left},{right})")] {
        assert_eq!(inexact_sum(Job::on(aggregators).set("UCC_REPRODUCIBLE", "y")), 1.0);
    }
    assert_eq!([lone, root, left, right].map(|aggregator| aggregator.stop().completed), [1, 0, 0, 0]);
}

#[test]
fn ranks_on_one_node_use_it_only_when_told_to() {
    let [aggregator] = &Aggregator::several(ROOMY);
    Job::untuned(aggregator, KEY).run(3, |team| sum(team, 1));
    assert_eq!(aggregator.stop().completed, 0);
}
