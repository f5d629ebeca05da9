//! Ends the requests that cannot end by themselves, on the word of the watch.

use std::collections::HashMap;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tutti_component::{CallName, Completion, Error, PeerId, Status, TaskId, error};

use super::scheduler::Scheduler;
use super::tasks::Phase;
use crate::settings::Config;
use crate::settings::core::{ON_ERROR, STALL_TIMEOUT};
use crate::watch::{Departure, Failure, Fate, News, Recent, Sighting, State, Suspicion};

/// The time between rounds while a request is running.
const ROUND: Duration = Duration::from_millis(50);
/// How long a request may go on when a member has gone and nobody knows how far it got.
const GRACE: Duration = Duration::from_millis(700);
/// How long a transport's error waits for the watch to tell what lies behind it. The news passes
/// through several threads, so this is as long as the promise of 2 s leaves room for.
const EXPLANATION_TIME: Duration = Duration::from_millis(1200);
/// When to first ask whether the ranks made the same call, and how often after that.
const FIRST_PROBE: Duration = Duration::from_millis(300);
const PROBE_EVERY: Duration = Duration::from_secs(1);
/// Higher ranks ask later, so that usually one asks for all.
const STAGGER: Duration = Duration::from_millis(60);

/// A clock that is cheap enough for every idle poll, and right to a few milliseconds.
#[inline]
fn now() -> Duration {
    let time = clock_gettime(ClockId::MonotonicCoarse);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// What the patrol knows about one running request.
#[derive(Clone, Copy)]
pub(super) struct Wait {
    since: Duration,
    next_probe: Duration,
    is_reported: bool,
}

#[derive(Default)]
pub(super) struct Patrol {
    /// Zero turns stall reports off.
    stall_timeout: Duration,
    pub aborts_on_error: bool,
    /// Some peer has gone or some call has failed, so each post has to be looked at.
    pub is_alert: bool,
    next_round: Duration,
    departures: HashMap<PeerId, (Departure, Duration)>,
    failures: Recent<CallName, Error>,
    /// Teams on which some rank has lost a call to a broken link or a death.
    broken: Recent<u64, ()>,
}

impl Patrol {
    pub fn new(config: &Config, is_under_mpi: bool) -> Self {
        let core = config.core();
        let stall_timeout = Duration::from_secs(core.number(&STALL_TIMEOUT).unwrap_or(30));
        let aborts_on_error =
            core.text(&ON_ERROR) == "abort" || core.text(&ON_ERROR) == "auto" && is_under_mpi;
        Self { stall_timeout, aborts_on_error, ..Self::default() }
    }

    pub fn has_departed(&self, peer: PeerId) -> bool {
        self.departures.contains_key(&peer)
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        now() >= self.next_round
    }
}

impl Scheduler {
    pub(super) fn take_news(&mut self) {
        for news in self
            .watch
            .as_ref()
            .filter(|watch| !watch.is_inherited())
            .map(|watch| watch.take_news())
            .unwrap_or_default()
        {
            // The next idle poll makes a round.
            (self.patrol.is_alert, self.patrol.next_round) = (true, Duration::ZERO);
            match news {
                News::Departure(departure) => {
                    if let Some(peer) = self.teams.peers.find(departure.endpoint) {
                        self.patrol.departures.insert(peer, (departure, now()));
                    }
                }
                News::Failure(Failure { name, status, reason, .. }) => {
                    let status = Status::from_repr(status).unwrap_or(Status::Failed);
                    if status == Status::Failed {
                        self.patrol.broken.insert(name.channel, ());
                    }
                    self.patrol.failures.insert(name, Error::new(status, reason));
                }
            }
        }
    }

    /// Looks at every running request.
    #[inline(never)]
    pub(super) fn make_round(&mut self) {
        if self.watch.as_ref().is_some_and(|watch| watch.needs_attention()) {
            self.take_news();
        }
        let now = now();
        // Rounds take a bounded share of the time, however many requests there are.
        self.patrol.next_round = now + ROUND + Duration::from_nanos(200) * self.running.len() as u32;
        let mut has_asked = false;
        let mut previous = None;
        while let Some(id) = self.running.after(previous) {
            previous = Some(id);
            let stagger = STAGGER * (self.teams[self.tasks[id].team].rank + 1).ilog2();
            let fresh = Wait { since: now, next_probe: now + FIRST_PROBE + stagger, is_reported: false };
            let wait = *self.tasks[id].wait.get_or_insert(fresh);
            if let Some(reason) = self.doom(id, Some((now, wait.since))) {
                // Without a history, ranks may judge a departure differently, so this one tells them.
                let is_guess = |peer| self.patrol.departures[peer].0.history.is_none();
                self.tasks[id].is_known_to_all = self.patrol.failures.get(&self.tasks[id].name).is_some()
                    || !self.teams[self.tasks[id].team].departed.iter().any(is_guess);
                self.abort(id, reason);
            } else if self.tasks[id].phase == Phase::Failing {
                if now - wait.since >= EXPLANATION_TIME {
                    self.tasks[id].phase = Phase::Running;
                    let error = self.tasks[id].failure.clone();
                    self.ended.push(Completion { task: id, error });
                }
            } else if !has_asked && !self.tasks[id].options.standing {
                has_asked = self.ask_if_due(id, wait, now, stagger);
            }
        }
    }

    fn ask_if_due(&mut self, id: TaskId, mut wait: Wait, now: Duration, stagger: Duration) -> bool {
        let (task, limit) = (&mut self.tasks[id], self.patrol.stall_timeout);
        let is_stalled = !limit.is_zero() && !wait.is_reported && now - wait.since >= limit + stagger;
        let is_due = is_stalled || now >= wait.next_probe && !task.name.is_tagged();
        let Some(watch) = self.watch.as_ref().filter(|_| is_due) else { return false };
        (wait.next_probe, wait.is_reported) = (now + PROBE_EVERY, wait.is_reported || is_stalled);
        task.wait = Some(wait);
        let team = &self.teams[task.team];
        let members = team.peers.iter().map(|&peer| self.teams.peers.endpoint(peer)).collect();
        let stalled_for = is_stalled.then_some(limit);
        watch.inquire(Suspicion {
            name: task.name,
            signature: task.signature,
            rank: team.rank,
            members,
            stalled_for,
        });
        true
    }

    /// Why a request cannot succeed, if that is known. `times` are the present and when it began
    /// to wait, or `None` at its post.
    pub(super) fn doom(&mut self, id: TaskId, times: Option<(Duration, Duration)>) -> Option<Error> {
        let (task, patrol) = (&self.tasks[id], &self.patrol);
        if self.watch.as_ref()?.is_inherited() {
            return Some(error!(InvalidParam, "a forked child cannot use its parent's teams"));
        }
        // The earlier of the calls that share a failed tag may yet finish, so they get their turn.
        let may_finish = task.name.is_tagged() && times.is_none_or(|(now, since)| now - since < 2 * ROUND);
        let failure =
            if patrol.failures.is_empty() || may_finish { None } else { patrol.failures.get(&task.name) };
        if failure.is_some() || patrol.departures.is_empty() {
            return failure.cloned();
        }
        let team = &mut self.teams[task.team];
        if team.departures_seen != patrol.departures.len() {
            team.departures_seen = patrol.departures.len();
            team.departed =
                team.peers.iter().copied().filter(|peer| patrol.departures.contains_key(peer)).collect();
            // Those who left may only have followed one who died.
            team.departed.sort_by_key(|peer| {
                let (departure, at) = &patrol.departures[peer];
                (matches!(departure.fate, Fate::Left | Fate::Exited), *at)
            });
        }
        self.teams[task.team].departed.iter().find_map(|peer| {
            let (Departure { fate, history, .. }, known_at) = &patrol.departures[peer];
            let has_waited = times.is_some_and(|(now, since)| now - since.max(*known_at) >= GRACE);
            let is_broken = task.phase == Phase::Failing;
            let sighting = history.as_ref().map_or(Sighting::Unknown, |history| history.sighting(task.name));
            let how = match sighting {
                // With a shared tag, the call that it finished may have been an earlier one.
                Sighting::Entered(State::Done)
                    if task.name.is_tagged() && has_waited && self.teams[task.team].shape.size == 2 =>
                {
                    ""
                }
                // It ran ahead, but a rank that it failed in an earlier call may never come to this one.
                Sighting::Entered(State::Done)
                    if has_waited
                        && matches!(fate, Fate::Died | Fate::Unreachable)
                        && (patrol.broken.get(&task.name.channel).is_some()
                            || history.as_ref().is_some_and(|history| history.runs_before(task.name))) =>
                {
                    ""
                }
                Sighting::Entered(State::Done) => return None,
                Sighting::Entered(State::Running) => " during the call",
                Sighting::Entered(State::TimedOut) => " after timing out in the call",
                Sighting::Entered(State::Failed) => " after failing in the call",
                Sighting::NeverEntered => " without entering the call",
                Sighting::Unknown if has_waited || is_broken => "",
                Sighting::Unknown => return None,
            };
            let mut records = history.iter().flat_map(|history| &history.records);
            let timed_out = sighting == Sighting::Entered(State::TimedOut)
                || matches!(fate, Fate::Left | Fate::Exited)
                    && records.any(|record| record.state == State::TimedOut);
            let status = if timed_out { Status::TimedOut } else { Status::Failed };
            Some(Error::new(status, format_args!("{} {fate}{how}", self.describe(task.owner, *peer))))
        })
    }

    /// Holds back a transport's error for a moment. A broken connection usually means that a peer
    /// has died or timed out, which the watch is about to report by name.
    pub(super) fn await_explanation(&mut self, id: TaskId, error: Error) {
        let task = &mut self.tasks[id];
        (task.phase, task.failure, task.wait) = (Phase::Failing, Some(error), None);
        self.patrol.next_round = Duration::ZERO;
    }

    /// Prints a failure, tells the other ranks, and aborts if the client would ignore it.
    #[cold]
    pub(super) fn record_failure(&mut self, id: TaskId, error: Error) -> i32 {
        let task = &self.tasks[id];
        if task.options.standing {
            return self.tasks[id].failure.insert(error).status() as i32;
        }
        let (status, who) = (error.status() as i32, self.describe(task.owner, 0));
        if let Some(watch) = self.watch.as_ref().filter(|_| !task.is_known_to_all) {
            watch.announce(Failure {
                name: task.name,
                status,
                reason: format!("{who} gave up: {error}"),
                evidence: None,
            });
        }
        // This rank has been told, so the next call need not fail for the same mismatch.
        self.teams[task.owner].previous = None;
        let rank = self.teams[task.owner].rank;
        let error =
            error.during(format_args!("{} failed on rank {rank} ({})", task.signature.kind(), task.name));
        tracing::error!("{error}");
        if self.patrol.aborts_on_error {
            tracing::error!(
                "aborting, since MPI would take the failure for success or rerun the call alone; see UCC_ON_ERROR"
            );
            self.watch.iter().for_each(|watch| watch.flush());
            std::process::abort();
        }
        self.tasks[id].failure = Some(error);
        status
    }

    fn describe(&self, team: tutti_component::TeamId, peer: PeerId) -> String {
        let rank = self.teams[team].peers.iter().position(|&member| member == peer).unwrap_or_default();
        format!("rank {rank} ({})", self.teams.peers.placement(peer))
    }
}
