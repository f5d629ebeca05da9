//! A rank's last calls, readable while its own thread is busy elsewhere, and even after its death.
//!
//! The journal is a ring in a `memfd`. The calling thread writes it with a few plain stores; the
//! watch thread reads it, and so does a local peer that holds the descriptor when this rank dies.

use std::fmt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use serde::{Deserialize, Serialize};
use tutti_component::{CallName, CollType, Collective, ReduceOp, Scalar};

const ENTRIES: usize = 256;
const ENTRY_WORDS: usize = 4;
const POSTED: usize = 0;
const RUNNING: usize = 1;
/// The two counters, then the ring.
pub const WORDS: usize = ENTRY_WORDS * (1 + ENTRIES);
pub type Words = [AtomicU64; WORDS];

/// The arguments that all ranks of a call must agree on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    bytes: u64,
    /// From the lowest bit: collective 5, operation 4, datatype 5, root 31.
    rest: u64,
}

impl Signature {
    const BITS: u32 = 45;
    /// Where an entry's state starts, after the signature and the round.
    const STATE_AT: u32 = Self::BITS + 16;
    const GENERIC: u64 = 31;

    #[inline]
    pub fn of(call: &Collective<'_>) -> Self {
        let datatype = call.datatype.scalar().map_or(Self::GENERIC, |scalar| scalar as u64);
        let rest = call.kind as u64 | (call.op as u64) << 5 | datatype << 9 | u64::from(call.root) << 14;
        Self { bytes: call.bytes as u64, rest }
    }

    pub fn kind(&self) -> CollType {
        CollType::from_repr(self.rest as u8 & 31).expect("it was made from a collective")
    }

    /// One word that differs where signatures do, nearly always.
    #[inline]
    pub fn digest(&self) -> u64 {
        self.bytes ^ self.rest.rotate_left(40)
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scalar = Scalar::from_repr((self.rest >> 9) as u8 & 31);
        let call = Collective {
            op: ReduceOp::from_repr((self.rest >> 5) as u8 & 15).unwrap_or(ReduceOp::Sum),
            root: (self.rest >> 14) as u32,
            bytes: self.bytes as usize,
            datatype: scalar.map_or(tutti_component::Datatype::Generic { size: 0, reduce: None }, Into::into),
            ..Collective::new(self.kind())
        };
        call.fmt(f)
    }
}

/// How far a posted call has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::FromRepr, strum::Display)]
#[repr(u8)]
pub enum State {
    #[strum(to_string = "still running")]
    Running,
    #[strum(to_string = "finished")]
    Done,
    #[strum(to_string = "timed out")]
    TimedOut,
    #[strum(to_string = "failed")]
    Failed,
}

/// The writing end.
pub struct Journal<W> {
    words: W,
    posted: u64,
    running: u64,
}

#[inline]
fn entry(words: &Words, position: u64) -> &[AtomicU64] {
    &words[ENTRY_WORDS * (1 + position as usize % ENTRIES)..][..ENTRY_WORDS]
}

impl<W: std::ops::Deref<Target = Words>> Journal<W> {
    pub fn new(words: W) -> Self {
        Self { words, posted: 0, running: 0 }
    }

    /// Notes a post, and gives the position to pass to `end`.
    #[inline(always)]
    pub fn begin(&mut self, name: CallName, signature: Signature) -> u64 {
        let position = self.posted;
        let last = signature.rest | u64::from(name.round) << Signature::BITS;
        // A reader that sees any of these words must also see the count that warns it off them.
        fence(Release);
        for (word, value) in
            entry(&self.words, position).iter().zip([name.channel, name.sequence, signature.bytes, last])
        {
            word.store(value, Relaxed);
        }
        (self.posted, self.running) = (position + 1, self.running + 1);
        self.words[RUNNING].store(self.running, Relaxed);
        self.words[POSTED].store(self.posted, Release);
        position
    }

    #[inline(always)]
    pub fn end(&mut self, position: u64, state: State) {
        if self.posted - position <= ENTRIES as u64 {
            let last = &entry(&self.words, position)[3];
            last.store(last.load(Relaxed) | (state as u64) << Signature::STATE_AT, Relaxed);
        }
        self.running -= 1;
        self.words[RUNNING].store(self.running, Relaxed);
    }
}

/// One posted call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub name: CallName,
    pub signature: Signature,
    pub state: State,
    /// How many calls just before it on its channel, all finished, it also stands for.
    covers: u64,
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.signature, self.name)
    }
}

/// What a rank's journal says about one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sighting {
    NeverEntered,
    Entered(State),
    /// The journal does not reach back far enough to tell.
    Unknown,
}

/// A copy of a journal, oldest call first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    pub records: Vec<Record>,
    has_forgotten: bool,
    /// Some of the forgotten calls are still running.
    hides_running: bool,
}

impl History {
    /// Reads a journal that may be being written.
    pub fn read(words: &Words) -> Self {
        let end = words[POSTED].load(Acquire);
        let read = |position| {
            let [channel, sequence, bytes, last] =
                std::array::from_fn(|n| entry(words, position)[n].load(Relaxed));
            let name = CallName::new(channel, sequence, (last >> Signature::BITS) as u16);
            let signature = Signature { bytes, rest: last & ((1 << Signature::BITS) - 1) };
            Record {
                name,
                signature,
                state: State::from_repr((last >> Signature::STATE_AT) as u8).unwrap_or(State::Failed),
                covers: 0,
            }
        };
        let start = end.saturating_sub(ENTRIES as u64);
        let running = words[RUNNING].load(Relaxed);
        let mut records: Vec<_> = (start..end).map(read).collect();
        fence(Acquire);
        // Whatever the writer has lapped meanwhile, or is lapping now, may be torn.
        let intact_from = words[POSTED].load(Relaxed).saturating_add(1).saturating_sub(ENTRIES as u64);
        records.drain(..records.len().min(intact_from.saturating_sub(start) as usize));
        let seen_running = records.iter().filter(|record| record.state == State::Running).count();
        Self { records, has_forgotten: intact_from > 0, hides_running: running > seen_running as u64 }
    }

    /// The same facts in a few records, for the wire. Only `keep` and the last call of each run of
    /// finished calls keep their signatures.
    pub fn condensed(mut self, keep: Option<CallName>) -> Self {
        let mut condensed: Vec<Record> = Vec::new();
        for mut record in self.records {
            let CallName { channel, sequence, round, .. } = record.name;
            let is_subsumed = |earlier: &Record| {
                let follows = round == 0
                    && earlier.name.round == 0
                    && earlier.name.sequence.wrapping_add(1) == sequence;
                (earlier.name.channel == channel
                    && earlier.state == State::Done
                    && Some(earlier.name) != keep)
                    && (earlier.name.sequence == sequence || follows)
            };
            if let Some(index) =
                condensed.iter().rposition(is_subsumed).filter(|_| record.state == State::Done)
            {
                let earlier = condensed.remove(index);
                record.covers = earlier.covers + sequence.wrapping_sub(earlier.name.sequence);
            }
            condensed.push(record);
        }
        self.records = condensed;
        self
    }

    /// The latest record of exactly this call.
    pub fn record(&self, name: CallName) -> Option<&Record> {
        self.records.iter().rfind(|record| record.name == name)
    }

    /// Whether an earlier call of the same team is still running.
    pub fn runs_before(&self, name: CallName) -> bool {
        let mut running = self.records.iter().filter(|record| record.state == State::Running);
        running.any(|record| record.name.channel == name.channel && record.name.sequence < name.sequence)
    }

    pub fn sighting(&self, name: CallName) -> Sighting {
        if let Some(record) = self.record(name) {
            return Sighting::Entered(record.state);
        }
        let on_team = || self.records.iter().filter(|record| record.name.channel == name.channel);
        let spans = |record: &&Record| {
            record.name.sequence.checked_sub(name.sequence).is_some_and(|gap| gap <= record.covers)
        };
        if let Some(record) = on_team().rfind(spans) {
            let round = if record.name.sequence == name.sequence { record.name.round } else { 0 };
            // Rounds wrap, but two ranks are never half the range apart.
            let is_behind = (round.wrapping_sub(name.round) as i16) < 0;
            return if is_behind { Sighting::NeverEntered } else { Sighting::Entered(State::Done) };
        }
        let untagged =
            || on_team().filter(|record| !record.name.is_tagged()).map(|record| record.name.sequence);
        match (untagged().min(), untagged().max()) {
            _ if !self.has_forgotten => Sighting::NeverEntered,
            _ if name.is_tagged() || name.round > 0 || self.hides_running => Sighting::Unknown,
            (Some(first), _) if name.sequence < first => Sighting::Entered(State::Done),
            (_, Some(_)) => Sighting::NeverEntered,
            _ => Sighting::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn journal() -> Journal<Box<Words>> {
        Journal::new(Box::new(std::array::from_fn(|_| AtomicU64::new(0))))
    }

    fn name(sequence: u64, round: u16) -> CallName {
        CallName::new(7, sequence, round)
    }

    fn finish(journal: &mut Journal<Box<Words>>, name: CallName) {
        let position = journal.begin(name, Signature::default());
        journal.end(position, State::Done);
    }

    #[test]
    fn a_condensed_history_tells_finished_from_running_and_skipped_calls() {
        let mut journal = journal();
        (0..1000).filter(|&n| n != 990).for_each(|n| finish(&mut journal, name(n, 0)));
        journal.begin(name(1000, 0), Signature::default());
        let history = History::read(&journal.words).condensed(None);
        assert_eq!(history.records.len(), 3);
        for (sequence, expected) in [
            (3, Sighting::Entered(State::Done)),
            (900, Sighting::Entered(State::Done)),
            (990, Sighting::NeverEntered),
            (995, Sighting::Entered(State::Done)),
            (1000, Sighting::Entered(State::Running)),
            (1001, Sighting::NeverEntered),
        ] {
            assert_eq!(history.sighting(name(sequence, 0)), expected, "call {sequence}");
        }
    }

    #[test]
    fn rounds_of_a_persistent_call_are_told_apart_across_the_wrap() {
        let mut journal = journal();
        [65534, 65535, 0, 1].into_iter().for_each(|round| finish(&mut journal, name(4, round)));
        let history = History::read(&journal.words).condensed(None);
        assert_eq!(history.sighting(name(4, 65535)), Sighting::Entered(State::Done));
        assert_eq!(history.sighting(name(4, 2)), Sighting::NeverEntered);
    }

    #[test]
    fn a_running_call_that_left_the_ring_is_not_taken_for_finished() {
        let mut journal = journal();
        journal.begin(name(0, 0), Signature::default());
        (1..1000).for_each(|n| finish(&mut journal, name(n, 0)));
        assert_eq!(History::read(&journal.words).sighting(name(0, 0)), Sighting::Unknown);
    }
}
