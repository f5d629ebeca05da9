//! Memory stays bounded, and no order of calls or sleeping rank stops anyone.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use tutti::ReduceOp::Sum;
use tutti::{InPlace, Result};
use tutti_aggregator::Limits;
use tutti_gtest_sharp::{Aggregator, ROOMY, wait_until};

use crate::{Job, LONG, assert_is_sum, input, sum};

/// What a team of four children may hold beyond the limit.
const RESERVE: usize = 5 * (4 << 10);

#[test]
fn several_jobs_stream_through_little_memory() {
    let memory = 1 << 20;
    let [aggregator] = &Aggregator::several(Limits { memory, ..ROOMY });
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| Job::on(aggregator).run(4, |team| sum(team, 4 * LONG)));
        }
    });
    let statistics = aggregator.stop();
    assert_eq!((statistics.completed, statistics.received), (3, 3 * 4 * 16 * LONG as u64));
    assert!(statistics.peak_memory <= memory as usize + 3 * RESERVE, "{statistics:?}");
}

#[test]
fn teams_and_calls_may_come_in_any_order_when_there_is_no_memory() {
    let [root, left, right] = &Aggregator::several(Limits { memory: 0, ..ROOMY });
    Job::on(format!("{root}({left},{right})")).run(4, |world| {
        let teams = [[0, 1, 2, 3], [3, 2, 1, 0], [0, 2, 1, 3]].map(|ranks| world.subset(&ranks).unwrap());
        let mut calls = Vec::new();
        for team in teams.iter().cycle().take(12) {
            calls.push((team, team.allreduce(InPlace, input(team, 10_000), Sum).persistent()?));
        }
        calls.rotate_left(3 * world.rank());
        if world.rank() % 2 == 1 {
            calls.reverse();
        }
        let rounds = calls.iter_mut().map(|(_, call)| call.start()).collect::<Result<Vec<_>>>()?;
        rounds.into_iter().try_for_each(|round| round.wait())?;
        calls.iter_mut().for_each(|(team, call)| assert_is_sum(team, call.output()));
        Ok(())
    });
    let statistics = root.stop();
    assert!(statistics.completed == 12 && statistics.peak_memory <= 3 * RESERVE, "{statistics:?}");
}

#[test]
fn a_sleeping_rank_whose_team_holds_all_the_memory_stops_no_other_team() {
    let memory = 4 * (64 << 10);
    let [aggregator] = &Aggregator::several(Limits { memory, ..ROOMY });
    let finished = AtomicUsize::new(0);
    Job::on(aggregator).run(3, |team| {
        let mut stuck = team.allreduce(InPlace, input(team, LONG), Sum).start()?;
        if team.rank() < 2 {
            wait_until(|| stuck.test().unwrap() || aggregator.statistics().received >= memory / 2);
            sum(&team.subset(&[0, 1])?, LONG / 4)?;
            finished.fetch_add(1, SeqCst);
        }
        wait_until(|| finished.load(SeqCst) == 2);
        assert_is_sum(team, &stuck.wait()?.1);
        Ok(())
    });
    assert_eq!(aggregator.stop().completed, 2);
}
