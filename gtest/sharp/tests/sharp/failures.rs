//! Aggregators that are missing, die or fall silent, and calls that cannot succeed.

use std::net::TcpStream;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
use tutti::ReduceOp::{Max, Sum};
use tutti::{InPlace, Status, Team};
use tutti_aggregator::Limits;
use tutti_gtest_sharp::{Aggregator, ROOMY, wait_until};

use crate::{Job, LONG, assert_fails, input, meet, run_unlike, sum};

#[test]
fn a_tree_that_is_unreachable_at_any_level_is_left_out() {
    let ([whole, orphan], gone) = (&Aggregator::several(ROOMY), Aggregator::stopped());
    Job::on(format!("{gone},{whole},{gone}({orphan})")).run(3, |team| sum(team, LONG));
    assert_eq!([whole.stop().received, orphan.stop().received], [3 * 4 * LONG as u64, 0]);
    Job::on(&gone).run(3, |team| sum(team, LONG));
}

#[test]
fn a_tree_that_only_some_ranks_reach_is_left_out_on_all() {
    let ([whole, root, leaf], gone) = (&Aggregator::several(ROOMY), Aggregator::stopped());
    Job::on(format!("{root}({leaf},{gone}),{whole}")).run(4, |team| sum(team, LONG));
    assert_eq!([whole, root, leaf].map(|aggregator| aggregator.stop().received), [4 * 4 * LONG as u64, 0, 0]);
}

#[test]
fn it_is_left_out_if_one_rank_names_no_aggregator() {
    let [aggregator] = &Aggregator::several(ROOMY);
    run_unlike(&[Job::on(aggregator), Job::on(""), Job::on(aggregator)], |team| sum(team, 9).unwrap());
    assert_eq!(aggregator.stop().completed, 0);
}

#[test]
fn a_death_at_any_level_fails_the_call_by_name() {
    for victim in 0..3 {
        let all @ [root, middle, leaf, other] = &Aggregator::several(ROOMY);
        Job::on(format!("{root}({middle}({leaf}),{other})")).run(4, |team| {
            let mut request = team.allreduce(InPlace, input(team, LONG), Sum).start()?;
            // Rank 0 holds the call up in mid-stream, by staying out of the library.
            if team.rank() == 0 {
                wait_until(|| leaf.statistics().received > 0);
                all[victim].stop();
            } else {
                wait_until(|| !matches!(request.test(), Ok(false)));
            }
            assert_fails(request.wait(), Status::Failed, &[&format!("lost aggregator {}", all[victim])]);
            Ok(())
        });
    }
}

#[test]
fn an_aggregator_that_loses_its_last_child_names_it_before_it_leaves_its_parent() {
    let [root, middle, leaf, other] = &Aggregator::several(ROOMY);
    let both = Barrier::new(2);
    Job::on(format!("{root}({middle}({leaf}),{other})")).run(2, |team| {
        let request = team.allreduce(InPlace, input(team, LONG), Sum).start()?;
        if team.rank() == 0 {
            wait_until(|| other.statistics().received > 0);
            // After such a pause it meets the death and looks for idle parents in one turn.
            let standing_still = middle.statistics();
            thread::sleep(Duration::from_millis(250));
            leaf.stop();
            drop(standing_still);
            // Rank 1 can hear of it only through the tree.
            both.wait();
        }
        let outcome = request.wait();
        (team.rank() == 1).then(|| both.wait());
        assert_fails(outcome, Status::Failed, &[&format!("lost aggregator {leaf}")]);
        Ok(())
    });
}

#[test]
fn a_job_goes_on_once_its_aggregator_is_back() {
    let [aggregator] = &Aggregator::several(ROOMY);
    Job::on(aggregator).run(2, |team| {
        let as_one = |action: &dyn Fn()| {
            meet(team)?;
            (team.rank() == 0).then(action);
            meet(team)
        };
        as_one(&|| _ = aggregator.stop())?;
        assert_fails(sum(team, 9), Status::Failed, &[&format!("lost aggregator {aggregator}")]);
        as_one(&|| aggregator.start(ROOMY))?;
        // A rank that was told of the failure before it posted has yet to notice the old connection's end.
        _ = sum(team, 9);
        sum(team, LONG)
    });
}

/// Resets this process's connections to `aggregator`, and gives their number.
fn reset_connections(aggregator: &Aggregator) -> usize {
    let process = pidfd_open(getpid(), PidfdFlags::empty()).unwrap();
    let numbers = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let numbers = numbers.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let sockets = numbers.filter_map(|number| pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).ok());
    let dialed =
        sockets.map(TcpStream::from).filter(|socket| socket.peer_addr().ok() == Some(aggregator.address));
    dialed.map(|socket| rustix::net::connect_unspec(socket).unwrap()).count()
}

#[test]
fn a_reset_at_any_level_is_survived() {
    let [root, leaf, other] = &Aggregator::several(ROOMY);
    let all = Barrier::new(4);
    Job::on(format!("{root}({leaf},{other})")).run(4, |team| {
        for victim in [leaf, root, other, root] {
            sum(team, LONG)?;
            // Unlike a firewall's reset, this one discards unread bytes, so nothing may be under way.
            all.wait();
            if team.rank() == 0 {
                let _standing_still = [root, leaf, other].map(Aggregator::statistics);
                assert!(reset_connections(victim) >= 2);
            }
            all.wait();
        }
        sum(team, LONG)
    });
    assert!(root.stop().completed >= 5);
}

#[test]
fn a_silent_aggregator_fails_the_call_by_name() {
    let [aggregator] = &Aggregator::several(ROOMY);
    let job = Job::on(aggregator).set("UCC_TL_SHARP_TIMEOUT", "1").set("UCC_TLS", "self,sharp");
    let both = Barrier::new(2);
    let fall_silent = |team: Team| {
        let _standing_still = (team.rank() == 0).then(|| aggregator.statistics());
        // It may yet finish the turn that it is in.
        let error = (0..100).find_map(|_| team.barrier().run().err());
        both.wait();
        Ok(error.expect("it went on"))
    };
    // On a slow machine the set-up itself may outlast so short a timeout, and leave no TL.
    let attempts = (0..20).filter_map(|_| job.builder.threads(2, fall_silent).ok());
    for error in { attempts }.find(|errors| errors[0].status() != Status::NotSupported).unwrap() {
        assert_fails::<()>(
            Err(error),
            Status::Failed,
            &[&format!("lost aggregator {aggregator}: no answer in 1s")],
        );
    }
}

#[test]
fn mismatched_calls_fail_on_all_ranks_with_both_shown() {
    let [lone, root, left, right] = &Aggregator::several(ROOMY);
    for aggregators in [lone.to_string(), format!("{root}({left},{right}),{left}({root},{right})")] {
        Job::on(aggregators).run(4, |team| {
            let (is_odd, mut vector) = (team.rank() >= 2, vec![0i32; LONG]);
            let differs = |outcome, both: [&str; 2]| {
                assert_fails(outcome, Status::InvalidParam, &["mismatched calls", both[0], both[1]]);
            };
            let outcome = team.allreduce(InPlace, &mut vector[..if is_odd { LONG } else { 2 }], Sum).run();
            differs(outcome, ["allreduce of 8 bytes", "allreduce of 1048576 bytes"]);
            let outcome = team.allreduce(InPlace, &mut vector, if is_odd { Max } else { Sum }).run();
            differs(outcome, ["max of int32", "sum of int32"]);
            differs(team.bcast(&mut vector[..1], usize::from(is_odd)).run(), ["with root 0", "with root 1"]);
            differs(if is_odd { team.barrier().run() } else { sum(team, 1) }, ["barrier", "allreduce"]);
            sum(team, LONG)
        });
    }
}

#[test]
fn a_mismatch_in_the_previous_call_is_noticed() {
    let [aggregator] = &Aggregator::several(ROOMY);
    Job::on(aggregator).run(2, |team| {
        let _never_started = team.allreduce(InPlace, vec![0; 1 + team.rank()], Sum).persistent()?;
        assert_fails(sum(team, 9), Status::InvalidParam, &["differ in their previous call"]);
        Ok(())
    });
    assert_eq!(aggregator.stop().completed, 0);
}

#[test]
fn a_timeout_needs_no_help_from_the_aggregator() {
    let [aggregator] = &Aggregator::several(ROOMY);
    Job::on(aggregator).run(2, |team| {
        if team.rank() == 0 {
            let _standing_still = aggregator.statistics();
            let pair = team.subset(&[0, 1])?;
            assert_fails(pair.barrier().timeout(Duration::from_millis(5)).run(), Status::TimedOut, &[]);
        }
        sum(team, LONG)
    });
}

#[test]
fn a_call_cancelled_in_mid_stream_never_touches_its_buffer_again() {
    // So wide a window fills the sockets, which leaves pieces half written. The vector is longer still.
    let [aggregator] = &Aggregator::several(Limits { window: 16 << 20, ..ROOMY });
    Job::on(aggregator).run(2, |team| {
        let mut request = team.allreduce(InPlace, vec![1u32; 20 * LONG], Sum).start()?;
        if team.rank() == 1 {
            assert_fails(request.wait(), Status::Failed, &["rank 0", "gave up"]);
            return sum(team, LONG);
        }
        wait_until(|| aggregator.statistics().received > 0);
        // Rank 0 sends what fits, and leaves as the first results are on their way to it.
        let standing_still = aggregator.statistics();
        assert!(!request.test()?);
        drop(standing_still);
        let (_, mut buffer) = request.cancel();
        buffer.fill(7);
        sum(team, LONG)?;
        assert!(buffer.iter().all(|&value| value == 7));
        Ok(())
    });
    wait_until(|| aggregator.statistics().open == 0);
}
