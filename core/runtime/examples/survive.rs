//! Sums the squares below a million in ten steps, and loses its last rank in the middle.
//!
//! `cargo build -p tutti-ccl --example survive && cargo run -- run -n 4 --keep-going target/debug/examples/survive`

use tutti::{InPlace, ReduceOp, Team};

const STEPS: usize = 10;
const NUMBERS_PER_STEP: usize = 100_000;

/// Runs one rank.
pub fn main() -> tutti::Result<()> {
    let mut team = tutti::world()?;
    let mut crash_at = (team.rank() > 0 && team.rank() == team.size() - 1).then_some(STEPS / 2);
    let mut sums = Vec::new();
    while let Err(error) = work(&team, &mut sums, crash_at.take()) {
        println!("going on after: {error}");
        team = team.shrink()?;
    }
    println!("rank {} of {}: the sum is {}", team.rank(), team.size(), sums.iter().sum::<u64>());
    Ok(())
}

/// Shares out the steps that are not yet in `sums` on every rank.
fn work(team: &Team, sums: &mut Vec<u64>, crash_at: Option<usize>) -> tutti::Result<()> {
    // The call that a rank dies in may succeed on some of the others, which are then a step ahead.
    let mut done = [sums.len()];
    team.allreduce(InPlace, &mut done, ReduceOp::Min).run()?;
    sums.truncate(done[0]);
    for step in done[0]..STEPS {
        if crash_at == Some(step) {
            std::process::exit(9);
        }
        let numbers = step * NUMBERS_PER_STEP..(step + 1) * NUMBERS_PER_STEP;
        let mut sum =
            [numbers.skip(team.rank()).step_by(team.size()).map(|n| (n as u64).pow(2)).sum::<u64>()];
        team.allreduce(InPlace, &mut sum, ReduceOp::Sum).run()?;
        sums.push(sum[0]);
    }
    Ok(())
}
