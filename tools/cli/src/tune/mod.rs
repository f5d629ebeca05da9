//! `tutti tune`: times the candidates on the job's own ranks, and writes the wins as a tuner file.
//!
//! At each collective and size, `bench` times what `contest` asks for. `wins` turns the verdicts into
//! rows, and `output` saves them. Every rank sees the same times, and so takes the same steps.

mod bench;
mod check;
mod contest;
mod output;
mod report;
mod wins;

use std::iter::successors;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::{Args, Subcommand, value_parser};
use tutti::launch::Job;
use tutti::settings::Config;
use tutti::{Builder, InPlace, ReduceOp, Team};
use tutti_component::CollType;

use self::bench::{Bench, ELEMENT};
use self::output::Output;
use self::report::Report;
use crate::run::MAX_LOCAL_RANKS;
use crate::words;

const DEFAULT_RANKS: u32 = 2;
const USUAL_COLLECTIVES: &str = "allreduce,allgather,reduce_scatter,bcast,reduce,alltoall";

/// Times every algorithm on host memory, and writes a tuner file of those that clearly beat the defaults.
#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct Flags {
    #[command(subcommand)]
    action: Option<Action>,
    /// The collectives to tune.
    #[arg(value_parser = words::collective, value_delimiter = ',', default_value = USUAL_COLLECTIVES)]
    collectives: Vec<CollType>,
    /// The file to write.
    #[arg(short, long, value_name = "FILE", default_value = "tuner.csv")]
    output: PathBuf,
    /// Replace the file if it exists.
    #[arg(long)]
    force: bool,
    /// The most seconds to measure for. The sizes that are not reached get no rows.
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = budget)]
    budget: Duration,
    /// The first size of the whole vector.
    #[arg(short = 'b', long, default_value = "8", value_parser = words::size)]
    minbytes: usize,
    /// The last size.
    #[arg(short = 'e', long, default_value = "16M", value_parser = words::size)]
    maxbytes: usize,
    /// The factor between sizes.
    #[arg(short = 'f', long, default_value_t = 2, value_parser = value_parser!(u32).range(2..=1024))]
    stepfactor: u32,
    /// Time each call alone, on input that has just been written [default: back to back, as in `tutti perf`].
    #[arg(long)]
    rewrite: bool,
    /// Start this many ranks on this host [default: the launcher's, or else 2].
    #[arg(long, value_parser = value_parser!(u32).range(2..=MAX_LOCAL_RANKS))]
    ranks: Option<u32>,
    /// Leave those ranks free to run on any core.
    #[arg(long)]
    no_bind: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Reports the rows of a tuner file that cannot take effect, and the gaps between rows.
    Check {
        /// The tuner file.
        file: PathBuf,
    },
}

fn budget(text: &str) -> Result<Duration, String> {
    let seconds = text.trim_end_matches('s').parse().ok().filter(|&seconds| seconds > 0.0 && seconds <= 1e6);
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "it takes seconds, above 0 and up to 1000000".into())
}

/// A collective, and the bytes in its whole vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Point {
    kind: CollType,
    bytes: usize,
}

impl Flags {
    /// Small sizes first, so that a short budget cuts off the largest of every collective.
    fn points(&self, ranks: usize) -> Result<Vec<Point>> {
        let (first, last) = (self.minbytes, self.maxbytes);
        ensure!(first <= last, "-b {first} is above -e {last}");
        if let Some(kind) = self.collectives.iter().find(|kind| kind.has_private_counts()) {
            return Err(anyhow!("{kind} cannot be tuned by size, because its ranks share none"));
        }
        let sizes = successors(Some(first.max(1)), |size| size.checked_mul(self.stepfactor as usize));
        let mut points = Vec::new();
        for size in sizes.take_while(|&size| size <= last.max(1)) {
            for &kind in &self.collectives {
                let unit = ELEMENT * bench::blocks(kind, ranks);
                let point = Point { kind, bytes: if kind.is_signal() { 0 } else { size / unit * unit } };
                if (point.bytes > 0 || kind.is_signal()) && !points.contains(&point) {
                    points.push(point);
                }
            }
        }
        ensure!(!points.is_empty(), "no size up to {last} holds a float for each rank; raise -e");
        Ok(points)
    }
}

pub fn main(flags: &Flags) -> Result<ExitCode> {
    if let Some(Action::Check { file }) = &flags.action {
        return check::main(file);
    }
    let job = Job::detect()?;
    let ranks = flags.ranks.or(job.as_ref().map(|job| job.size)).unwrap_or(DEFAULT_RANKS);
    let Job { rank, size, .. } = job.unwrap_or_else(Job::alone);
    let points = match flags.points(ranks as usize) {
        Err(refusal) => Err(refusal),
        Ok(_) if ranks == 1 => Err(anyhow!("one rank has nothing to choose; start at least 2")),
        Ok(points) if ranks == size => Ok(points),
        Ok(_) if size == 1 => {
            Output::new(&flags.output, flags.force)?;
            return crate::run::again(ranks, flags.no_bind);
        }
        Ok(_) => Err(anyhow!("--ranks is {ranks}, but the launcher started {size}")),
    };
    match points {
        // The new file takes the place of any that is set, so it has to beat what runs without one.
        Ok(points) => tune(&Builder::new().set("UCC_TUNER_FILE", "")?.world()?, flags, &points),
        Err(refusal) if rank == 0 => Err(refusal),
        Err(_) => Ok(ExitCode::FAILURE),
    }
}

fn tune(team: &Team, flags: &Flags, points: &[Point]) -> Result<ExitCode> {
    let output = (team.rank() == 0).then(|| Output::new(&flags.output, flags.force)).transpose();
    let mut is_refused = [u8::from(output.is_err())];
    team.allreduce(InPlace, &mut is_refused, ReduceOp::Max).run()?;
    let output = output?;
    if is_refused != [0] {
        return Ok(ExitCode::FAILURE);
    }

    let mut bench = Bench::new(team, points, flags.budget, flags.rewrite)?;
    let mut report =
        Report::begin(output.is_some(), bench.shape(), points.len(), Config::read(None).tuner())?;
    let mut findings = Vec::new();
    for (done, &point) in points.iter().enumerate() {
        let Some(finding) = bench.examine(point, points.len() - done)? else { break };
        report.add(&finding)?;
        findings.push(finding);
    }
    report.end(points.get(findings.len()))?;
    if let Some(output) = output {
        output.save(&wins::rows(&findings, flags.stepfactor), &bench.shape())?;
    }
    // A launcher may end rank 0 once the others are gone.
    team.barrier().run()?;
    Ok(ExitCode::SUCCESS)
}
