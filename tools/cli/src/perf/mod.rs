//! `tutti perf`: times one collective over a range of sizes and checks its results.
//!
//! The `flags` give a list of [`Case`]s. `measure` turns each into a [`Row`], with the buffers
//! laid out by `layout` and filled from `pattern`, and `table` prints the rows.

mod census;
mod flags;
mod layout;
mod measure;
mod number;
mod pattern;
mod table;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use tutti::launch::Job;
use tutti::{ReduceOp, Team};
use tutti_component::CollType;

use self::census::Census;
pub use self::flags::Flags;
use self::measure::Bench;
use self::number::Number;
use self::table::Table;

/// The ranks to start when neither the user nor a launcher says.
const DEFAULT_RANKS: u32 = 2;

/// One thing to measure.
#[derive(Clone, Copy)]
struct Case {
    kind: CollType,
    number: &'static Number,
    op: Option<ReduceOp>,
    root: Option<usize>,
    /// The elements in the vector, or in one block if there is one for each rank.
    count: usize,
}

/// A case and how it went. It is the same on all ranks.
struct Row {
    case: Case,
    /// The bytes in the whole vector.
    bytes: usize,
    /// Out of place, then in place.
    trials: [Trial; 2],
}

struct Trial {
    seconds: f64,
    /// The wrong elements on all ranks, if any were checked.
    wrong: Option<u64>,
}

pub fn main(flags: &Flags) -> Result<ExitCode> {
    let job = Job::detect()?;
    let ranks = flags.ranks.or(job.as_ref().map(|job| job.size)).unwrap_or(DEFAULT_RANKS);
    let Job { rank, size, .. } = job.unwrap_or_else(Job::alone);
    let cases = match flags.cases(ranks as usize) {
        Err(refusal) => return refuse(rank == 0, refusal),
        Ok(cases) if ranks == size => cases,
        Ok(_) if size == 1 => return crate::run::again(ranks, flags.no_bind),
        Ok(_) => return refuse(rank == 0, anyhow!("--ranks is {ranks}, but the launcher started {size}")),
    };
    let team = tutti::world()?;
    match rank {
        0 => sweep(&team, flags, &cases, &mut io::stdout()),
        _ => sweep(&team, flags, &cases, &mut io::sink()),
    }
}

fn sweep(team: &Team, flags: &Flags, cases: &[Case], out: &mut dyn Write) -> Result<ExitCode> {
    let room = Bench::room(team, cases);
    let census = Census::take(team, room.iter().sum())?;
    if let Err(refusal) = census.check_memory() {
        return refuse(team.rank() == 0, refusal);
    }
    let mut bench = Bench::new(team, flags, room)?;
    let mut table = Table::begin(out, flags, &census)?;
    for &case in cases {
        table.add(&bench.measure(case)?)?;
    }
    let wrong = table.end()?;
    // A launcher may end rank 0 as soon as another has failed, so it must have printed by then.
    team.barrier().run()?;
    Ok(if wrong == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Fails for a reason that all ranks have, and only the first gives.
fn refuse(is_first: bool, reason: anyhow::Error) -> Result<ExitCode> {
    if is_first { Err(reason) } else { Ok(ExitCode::FAILURE) }
}
