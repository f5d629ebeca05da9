//! The line that tells at the end how many calls Tutti served.

use std::io::Write;

use tutti_component::Rank;

use crate::communicator::Communicator;
use crate::outcome::Reason;

/// The calls on the communicators that have ended.
#[derive(Default)]
pub struct Summary {
    served: u64,
    calls: u64,
    /// The most calls that any communicator left to the host, and why it left the last.
    most_left: Option<(u64, Reason)>,
    /// The size of the largest communicator, and this process's rank in it.
    place: (Rank, Rank),
    /// Why the latest set-up failed.
    pub failure: Option<String>,
}

impl Summary {
    pub fn note_place(&mut self, size: Rank, rank: Rank) {
        if size > self.place.0 {
            self.place = (size, rank);
        }
    }

    pub fn add(&mut self, communicator: &Communicator) {
        let (served, left) = (communicator.served.get(), communicator.left.get());
        self.served += served;
        self.calls += served + left;
        if left > self.most_left.map_or(0, |(most, _)| most) {
            self.most_left = Some((left, communicator.last_reason()));
        }
        self.note_place(communicator.size, communicator.rank);
    }

    /// Prints it, on rank 0 only.
    pub fn print(&self) {
        let Self { served, calls, place: (1.., 0), .. } = self else { return };
        let cause = match (self.most_left.map_or(Reason::NoCall, |(_, reason)| reason), &self.failure) {
            _ if *served > 0 => String::new(),
            (reason @ Reason::SetupFailed, Some(failure)) => format!(": {reason}: {failure}"),
            (reason, _) => format!(": {reason}"),
        };
        say(&format!("served {served} of {calls} collective calls on rank 0{cause}"));
    }
}

/// Writes a line to stderr in one piece, so that other ranks' output cannot split it.
pub fn say(text: &str) {
    _ = std::io::stderr().write_all(format!("tutti: {text}\n").as_bytes());
}
