//! What `tl/sharp` and its aggregators promise beyond the conformance suite. Ranks are threads.

mod admission;
mod failures;
mod levels;
mod streaming;
mod trees;

use std::sync::Barrier;

use parking_lot::Mutex;
use tempfile::NamedTempFile;
use tutti::{Builder, ReduceOp, Result, Status, Team};
use tutti_gtest_sharp::{KEY, key_file};

/// Elements in a vector of many pieces.
const LONG: usize = 1 << 18;

/// The settings of a job in which `tl/sharp` runs all that it can, and `tl/shm` the rest.
struct Job {
    builder: Builder,
    _key: NamedTempFile,
}

impl Job {
    fn on(aggregators: impl ToString) -> Self {
        Self::with_key(aggregators, KEY)
    }

    fn with_key(aggregators: impl ToString, key: &str) -> Self {
        Self::untuned(aggregators, key).set("UCC_TL_SHARP_TUNE", "inf")
    }

    fn untuned(aggregators: impl ToString, key: &str) -> Self {
        let key = key_file(key);
        let path = key.path().to_str().unwrap().to_owned();
        Self { builder: Builder::new(), _key: key }
            .set("UCC_TLS", "self,shm,sharp")
            .set("UCC_CROWDED", "y")
            .set("UCC_TL_SHARP_AGGREGATORS", &aggregators.to_string())
            .set("UCC_TL_SHARP_KEY_FILE", &path)
            .set("UCC_TL_SHARP_TIMEOUT", "100")
    }

    fn set(self, name: &str, value: &str) -> Self {
        Self { builder: self.builder.set(name, value).unwrap(), ..self }
    }

    /// No rank leaves before all are done, so that none fails for another's leaving.
    fn run<R: Send>(&self, ranks: usize, body: impl Fn(&Team) -> Result<R> + Sync) -> Vec<R> {
        self.builder.threads(ranks, |team| body(&team).and_then(|r| meet(&team).map(|()| r))).unwrap()
    }
}

/// Runs a rank with each of these settings.
fn run_unlike(jobs: &[Job], body: impl Fn(&Team) + Sync) {
    let (board, barrier) = (Mutex::new(vec![Vec::new(); jobs.len()]), Barrier::new(jobs.len()));
    let allgather = |rank: usize, own: &[u8]| {
        barrier.wait();
        board.lock()[rank] = own.into();
        barrier.wait();
        Ok::<_, String>(board.lock().concat())
    };
    std::thread::scope(|scope| {
        for (rank, Job { builder, .. }) in jobs.iter().enumerate() {
            let (allgather, body) = (&allgather, &body);
            scope.spawn(move || body(&builder.join(rank, jobs.len(), |own| allgather(rank, own)).unwrap()));
        }
    });
}

/// A barrier that needs no aggregator.
fn meet(team: &Team) -> Result<()> {
    team.fanin(0).run().and_then(|()| team.fanout(0).run())
}

fn input(team: &Team, len: usize) -> Vec<u32> {
    (0..len).map(|index| (index + team.rank()) as u32).collect()
}

#[track_caller]
fn assert_is_sum(team: &Team, output: &[u32]) {
    let sum = |index: usize| (team.size() * index + (0..team.size()).sum::<usize>()) as u32;
    assert!(output.iter().enumerate().all(|(index, &value)| value == sum(index)));
}

/// Runs and checks an allreduce.
fn sum(team: &Team, len: usize) -> Result<()> {
    let mut output = vec![0; len];
    team.allreduce(input(team, len), &mut output, ReduceOp::Sum).run()?;
    assert_is_sum(team, &output);
    Ok(())
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, status: Status, parts: &[&str]) {
    let error = outcome.err().expect("it should fail");
    assert!(error.status() == status && parts.iter().all(|part| error.message().contains(part)), "{error:?}");
}
