//! The `tutti` command.

mod perf;
mod run;
mod words;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// Starts ranks, measures collectives, and explains Tutti's choices.
#[derive(Parser)]
#[command(name = "tutti", version)]
enum Command {
    Run(run::Flags),
    Perf(perf::Flags),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(flags) => run::main(&flags),
        Command::Perf(flags) => perf::main(&flags),
    };
    outcome.unwrap_or_else(|error| {
        if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
            complain(format_args!("{error:#}"));
        }
        ExitCode::FAILURE
    })
}

/// Writes a line to stderr in one piece, so that the lines of several ranks stay whole.
fn complain(line: std::fmt::Arguments<'_>) {
    _ = io::stderr().write_all(format!("tutti: {line}\n").as_bytes());
}
