//! The watch thread: relays news, answers inquiries, and holds its own rank's.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use tutti_component::{CallName, Rank, Status};

use super::journal::{History, Signature};
use super::mesh::{Happening, LinkId, Mesh};
use super::protocol::{Answer, Departure, Endpoint, Failure, Fate, Frame, Inquiry};
use super::recent::Recent;
use super::report::Findings;
use super::{Command, News, Shared, Suspicion};

/// How long ranks have to answer an inquiry, before they are reported as stopped.
const ANSWER_TIME: Duration = Duration::from_secs(2);
/// An inquiry about a call makes others about it needless for this long.
const QUIET_TIME: Duration = Duration::from_millis(400);
/// How long set-up waits for neighbours.
const MEETING_TIME: Duration = Duration::from_secs(10);
/// How long a goodbye may wait for a neighbour that is not reading.
const GOODBYE_TIME: Duration = Duration::from_millis(100);

enum Purpose {
    Suspicion(Suspicion),
    Status(LinkId),
}

/// An inquiry of this rank's own.
struct Hearing {
    purpose: Purpose,
    ranks: Vec<Endpoint>,
    answers: HashMap<Endpoint, Answer>,
    deadline: Instant,
}

pub struct Agent {
    endpoint: Endpoint,
    shared: Arc<Shared>,
    mesh: Mesh,
    /// The ranks of the first group, which `tutti status` reports on.
    job: Vec<Endpoint>,
    meetings: u64,
    meeting_until: Option<Instant>,
    failures: Recent<CallName, ()>,
    /// The link that each inquiry came over, and so its answers go back over.
    routes: Recent<u64, Option<LinkId>>,
    last_asked: Recent<CallName, Instant>,
    claims: Recent<CallName, Rank>,
    /// When some rank last set out to report a stall.
    last_claimed: Option<Instant>,
    hearings: HashMap<u64, Hearing>,
    next_inquiry: u64,
}

impl Agent {
    pub fn new(endpoint: Endpoint, shared: Arc<Shared>, mesh: Mesh) -> Self {
        let (failures, routes, last_asked, claims, hearings) = Default::default();
        let (job, meeting_until, last_claimed, next_inquiry) = (Vec::new(), None, None, endpoint);
        Self {
            endpoint,
            shared,
            mesh,
            job,
            meetings: 0,
            meeting_until,
            failures,
            routes,
            last_asked,
            claims,
            last_claimed,
            hearings,
            next_inquiry,
        }
    }

    pub fn run(mut self, commands: &Receiver<Command>) {
        loop {
            let deadline =
                self.hearings.values().map(|hearing| hearing.deadline).chain(self.meeting_until).min();
            self.mesh.wait(PollFd::new(&self.shared.wake, PollFlags::IN), deadline);
            _ = rustix::io::read(&self.shared.wake, &mut [0; 8]);
            self.catch_up();
            for command in commands.try_iter() {
                match command {
                    Command::Listen(listener) => self.mesh.listen(listener, false),
                    Command::Meet(group) => {
                        if self.job.is_empty() {
                            self.job = group.iter().map(|contact| contact.endpoint).collect();
                        }
                        self.meeting_until = Some(Instant::now() + MEETING_TIME);
                        self.mesh.meet(group);
                        self.meetings += 1;
                    }
                    Command::Announce(failure) => self.announce(failure),
                    Command::Inquire(suspicion) => self.look_into(suspicion),
                    Command::Publish(choice) => self.on_choice(self.endpoint, choice, None),
                    Command::Leave(fate, _done) => return self.leave(fate),
                }
            }
            self.catch_up();
            self.conclude();
        }
    }

    fn history(&self) -> History {
        History::read(&self.shared.journal)
    }

    fn catch_up(&mut self) {
        for happening in std::mem::take(&mut self.mesh.happenings) {
            match happening {
                Happening::Lost(departure) => self.on_departure(departure, None),
                Happening::Joined(link) => {
                    for &(endpoint, choice) in self.shared.choices.lock().iter() {
                        self.mesh.send(link, &Frame::Choice(endpoint, choice));
                    }
                    for departure in self.mesh.departures.clone().into_values() {
                        self.mesh.send(link, &Frame::Departure(departure));
                    }
                }
                Happening::Frame(link, Frame::Departure(departure)) => {
                    self.on_departure(departure, Some(link))
                }
                Happening::Frame(link, Frame::Choice(endpoint, choice)) => {
                    self.on_choice(endpoint, choice, Some(link))
                }
                Happening::Frame(link, Frame::Failure(failure)) => self.on_failure(failure, Some(link)),
                Happening::Frame(link, Frame::Inquiry(inquiry)) => self.on_inquiry(inquiry, Some(link)),
                Happening::Frame(_, Frame::Answer(answer)) => self.on_answer(answer),
                Happening::Frame(link, Frame::StatusRequest) => {
                    self.open(Purpose::Status(link), self.job.clone(), None, None)
                }
                Happening::Frame(..) => {}
            }
        }
    }

    fn on_departure(&mut self, departure: Departure, source: Option<LinkId>) {
        if departure.endpoint != self.endpoint && self.mesh.record(&departure) {
            self.shared.tell(News::Departure(departure.clone()));
            self.mesh.flood(&Frame::Departure(departure), source);
        }
    }

    fn on_choice(&mut self, endpoint: Endpoint, choice: u64, source: Option<LinkId>) {
        if self.shared.choices.lock().insert((endpoint, choice)) {
            self.mesh.flood(&Frame::Choice(endpoint, choice), source);
        }
    }

    /// Tells the others of a call that has failed on this rank.
    fn announce(&mut self, mut failure: Failure) {
        if failure.status == Status::InvalidParam as i32 {
            let mut records = self.history().records;
            records.retain(|record| record.name.channel == failure.name.channel && !record.name.is_tagged());
            failure.evidence = Some((self.endpoint, records));
        }
        self.on_failure(failure, None);
    }

    fn on_failure(&mut self, failure: Failure, source: Option<LinkId>) {
        if source.is_some() {
            self.compare(&failure);
        }
        // Evidence is worth passing on even about a call that is known to have failed.
        if self.failures.insert(failure.name, ()) || source.is_none() && failure.evidence.is_some() {
            self.shared.tell(News::Failure(failure.clone()));
            self.mesh.flood(&Frame::Failure(failure), source);
        }
    }

    /// Shows the first call on which this rank and a failed one differ, if this rank finished it
    /// and so has no failure of its own to show it in.
    fn compare(&mut self, failure: &Failure) {
        let Some((reporter, theirs)) =
            failure.evidence.as_ref().filter(|(reporter, _)| *reporter != self.endpoint)
        else {
            return;
        };
        let ours = self.history();
        let pairs = theirs.iter().filter_map(|their| Some((ours.record(their.name)?, their)));
        let Some((our, their)) = pairs.into_iter().find(|(our, their)| our.signature != their.signature)
        else {
            return;
        };
        let teams = self.shared.teams.lock();
        let rank = |endpoint| teams.get(&our.name.channel)?.iter().position(|&member| member == endpoint);
        if let (Some(own), Some(other)) = (rank(self.endpoint), rank(*reporter))
            && our.state == super::State::Done
            && self.claims.insert(CallName { round: u16::MAX, ..our.name }, 0)
        {
            tracing::error!("{}", mismatch(our.name, (own, our.signature), (other, their.signature)));
        }
    }

    fn look_into(&mut self, suspicion: Suspicion) {
        let Suspicion { name, rank, stalled_for, .. } = suspicion;
        let is_needless = match stalled_for {
            // Whatever else waits behind one stall is part of that stall.
            Some(limit) => {
                self.claims.get(&name).is_some()
                    || self.last_claimed.is_some_and(|at| at.elapsed() < limit / 2)
            }
            None => self.last_asked.get(&name).is_some_and(|at| at.elapsed() < QUIET_TIME),
        };
        if !is_needless {
            let ranks = suspicion.members.clone();
            self.open(Purpose::Suspicion(suspicion), ranks, Some(name), stalled_for.map(|_| rank));
        }
    }

    fn open(&mut self, purpose: Purpose, ranks: Vec<Endpoint>, about: Option<CallName>, claim: Option<Rank>) {
        self.next_inquiry = self.next_inquiry.wrapping_add(1);
        let hearing =
            Hearing { purpose, ranks, answers: HashMap::new(), deadline: Instant::now() + ANSWER_TIME };
        self.hearings.insert(self.next_inquiry, hearing);
        self.on_inquiry(Inquiry { id: self.next_inquiry, about, claim }, None);
    }

    fn on_inquiry(&mut self, inquiry: Inquiry, source: Option<LinkId>) {
        if self.routes.get(&inquiry.id).is_some() {
            return;
        }
        self.routes.insert(inquiry.id, source);
        self.mesh.flood(&Frame::Inquiry(inquiry), source);
        let mut claim = None;
        if let Some(name) = inquiry.about {
            self.last_asked.insert(name, Instant::now());
            claim = self.claims.get(&name).copied().into_iter().chain(inquiry.claim).min();
            if let Some(claim) = claim.filter(|_| inquiry.claim.is_some()) {
                self.claims.insert(name, claim);
                self.last_claimed = Some(Instant::now());
            }
        }
        let history = self.history().condensed(inquiry.about);
        self.on_answer(Answer { id: inquiry.id, from: self.endpoint, history, claim });
    }

    fn on_answer(&mut self, answer: Answer) {
        if let Some(hearing) = self.hearings.get_mut(&answer.id) {
            hearing.answers.insert(answer.from, answer);
        } else if let Some(&Some(link)) = self.routes.get(&answer.id) {
            self.mesh.send(link, &Frame::Answer(answer));
        }
    }

    /// Ends the meeting and the hearings that have nothing more to wait for.
    fn conclude(&mut self) {
        let now = Instant::now();
        if self.meeting_until.is_some_and(|until| until <= now || self.mesh.missing().is_empty()) {
            self.meeting_until = None;
            self.mesh.finish_meeting();
            self.shared.meetings.store(self.meetings, Release);
        }
        let departures = &self.mesh.departures;
        let is_over = |_: &u64, hearing: &mut Hearing| {
            let is_heard =
                |endpoint| hearing.answers.contains_key(endpoint) || departures.contains_key(endpoint);
            hearing.deadline <= now || hearing.ranks.iter().all(is_heard)
        };
        for (_, hearing) in self.hearings.extract_if(is_over).collect::<Vec<_>>() {
            self.judge(hearing);
        }
    }

    fn judge(&mut self, Hearing { purpose, ranks, answers, .. }: Hearing) {
        let findings =
            Findings { contacts: &self.mesh.contacts, departures: &self.mesh.departures, answers: &answers };
        let Suspicion { name, signature, rank, stalled_for, .. } = match purpose {
            Purpose::Suspicion(suspicion) => suspicion,
            Purpose::Status(link) => {
                let report = findings.status(&ranks, &self.shared.teams.lock());
                return self.mesh.send(link, &Frame::StatusReport(report));
            }
        };
        let dissent = |(other, &endpoint): (usize, &Endpoint)| {
            let theirs = findings.history(endpoint)?.record(name)?.signature;
            // Calls that share a tag may rightly differ.
            (theirs != signature && !name.is_tagged())
                .then(|| mismatch(name, (rank as usize, signature), (other, theirs)))
        };
        let is_running = self.history().record(name).is_none_or(|own| own.state == super::State::Running);
        if let Some(reason) = ranks.iter().enumerate().find_map(dissent) {
            self.on_failure(
                Failure { name, status: Status::InvalidParam as i32, reason, evidence: None },
                None,
            );
        } else if let Some(wait) = stalled_for
            && is_running
            && answers.values().all(|answer| answer.claim.is_none_or(|claim| claim >= rank))
        {
            let (size, standing) = (ranks.len(), findings.call(name, &ranks));
            tracing::warn!("stall: {signature} ({name}, {size} ranks) has waited {wait:?}{standing}");
        }
    }

    /// Finds a survivor when all neighbours have just gone. The rest would otherwise hear neither this
    /// rank's goodbye nor those that it was the last to hear, and take those ranks for dead.
    fn hand_on_departures(&mut self) {
        let (heard, deadline) = (self.mesh.departures.clone(), Instant::now() + ANSWER_TIME);
        while !self.mesh.has_living_neighbour()
            && !self.mesh.missing().is_empty()
            && Instant::now() < deadline
        {
            self.mesh.mend();
            if self.mesh.happenings.is_empty() {
                self.mesh.wait(PollFd::new(&self.shared.wake, PollFlags::empty()), Some(deadline));
            }
            for happening in std::mem::take(&mut self.mesh.happenings) {
                if let Happening::Lost(departure) | Happening::Frame(_, Frame::Departure(departure)) =
                    happening
                {
                    self.mesh.record(&departure);
                }
            }
        }
        heard.into_values().for_each(|departure| self.mesh.flood(&Frame::Departure(departure), None));
    }

    fn leave(mut self, fate: Fate) {
        let history = self.history();
        if !history.records.is_empty() {
            _ = super::witness::testify();
        }
        let history = Some(history.condensed(None));
        self.mesh.wait(PollFd::new(&self.shared.wake, PollFlags::empty()), Some(Instant::now()));
        self.catch_up();
        if !self.mesh.has_living_neighbour() && !self.mesh.is_meeting {
            self.hand_on_departures();
        }
        self.mesh.flood(&Frame::Departure(Departure { endpoint: self.endpoint, fate, history }), None);
        let deadline = Instant::now() + GOODBYE_TIME;
        while self.mesh.has_output() && Instant::now() < deadline {
            self.mesh.wait(PollFd::new(&self.shared.wake, PollFlags::empty()), Some(deadline));
        }
    }
}

fn mismatch(name: CallName, (rank, ours): (usize, Signature), (other, theirs): (usize, Signature)) -> String {
    format!("mismatched calls ({name}): rank {rank} called {ours}, but rank {other} called {theirs}")
}
