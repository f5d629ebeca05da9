//! The life of a request: init, post, progress and finalize. All of it runs under the context's lock.

use std::time::Instant;

use smallvec::SmallVec;
use tutti_component::{
    Activity, CallName, CollType, Collective, Completion, Component, Composer, Devices, Error, Kind, Posted,
    Rank, Result, Schedule, Services, Setup, Status, TaskId, TeamId, bail, error,
};

use super::arguments::{self, ExtentSpace, Seat};
use super::graph::GraphRun;
use super::group::Peers;
use super::library::report_left_out;
use super::placement::Placement;
use super::tasks::{Phase, Route, Tasks};
use super::teams::Teams;
use super::transports::{MAX_TRANSPORTS, OpenTransport, Transports, declines};
use super::{ActiveSet, Arguments, Callback, Context, Library, Options, Request, join, mix};
use crate::registry::Entry;
use crate::settings::{Config, Level};

/// The tag of an active set that was given none. A client's tag has 32 bits.
const UNTAGGED_SET: u64 = 1 << 32;

pub(super) struct OpenLayer {
    pub entry: &'static Entry,
    pub composer: Box<dyn Composer>,
}

/// What `post` needs to know once the lock is released.
pub(super) struct AfterPost {
    pub callback: Option<Callback>,
    pub blocking: bool,
}

pub(super) struct Scheduler {
    context: Context,
    devices: Devices,
    trace: Level,
    pub layers: Vec<OpenLayer>,
    pub transports: Transports,
    pub teams: Teams,
    pub tasks: Tasks,
    pub is_crowded: bool,
    /// Running requests whose callers do nothing but wait.
    pub blocked_callers: usize,
    /// Callbacks to call once the lock is released, each with its status.
    pub callbacks: Vec<(Callback, i32)>,
    /// Requests that outlived their post, oldest first.
    running: Vec<TaskId>,
    /// Tasks that have ended and are yet to be dealt with.
    pub ended: Vec<Completion>,
    earliest_deadline: Option<Instant>,
    extents: ExtentSpace,
}

impl Scheduler {
    pub fn open(context: Context, library: &Library, config: Config) -> Result<Self> {
        let endpoint = join::random()?;
        let (mut layers, mut transports) = (Vec::new(), Transports::default());
        let entries = || library.entries.iter().filter(|entry| config.enabled(entry));
        let names: Vec<_> = entries().filter(|e| e.kind() == Kind::Tl).map(|tl| tl.manifest.name).collect();
        for &entry in entries() {
            let setup = Setup {
                endpoint,
                settings: &config.settings(entry),
                devices: &library.devices,
                is_requested: config.is_requested(entry),
                transports: &names,
            };
            let opened = match entry.component {
                Component::Cl(cl) => {
                    cl.open(&setup).map(|composer| layers.push(OpenLayer { entry, composer }))
                }
                Component::Tl(_) if transports.open.len() == MAX_TRANSPORTS => {
                    Err(error!(NoResource, "a context holds at most {MAX_TRANSPORTS} transport layers"))
                }
                Component::Tl(tl) => tl
                    .open(&setup)
                    .map(|transport| transports.open.push(OpenTransport { entry, transport, running: 0 })),
                Component::Mc(_) | Component::Ec(_) => Ok(()),
            };
            if let Err(error) = opened {
                report_left_out(entry, &error);
                transports.failures.extend((!declines(&error)).then(|| format!("{entry}: {error}")));
            }
        }
        let mut peers = Peers::default();
        peers.add(endpoint, &Placement::of_this_thread());
        Ok(Self {
            context,
            devices: library.devices.clone(),
            trace: config.coll_trace(),
            layers,
            transports,
            teams: Teams::new(config, peers),
            tasks: Tasks::new(context),
            is_crowded: false,
            blocked_callers: 0,
            callbacks: Vec::new(),
            running: Vec::new(),
            ended: Vec::new(),
            earliest_deadline: None,
            extents: ExtentSpace::default(),
        })
    }

    #[inline]
    pub fn init(
        &mut self,
        owner: TeamId,
        incarnation: u64,
        arguments: &impl Arguments,
        options: &Options,
    ) -> Result<&'static Request> {
        let kind = arguments.kind();
        let state = self.teams.check(owner, incarnation)?;
        let root = if kind.is_rooted() { arguments.root() } else { 0 };
        if root >= state.shape.size.into() {
            bail!(InvalidParam, "root {root} is outside a team of {} ranks", state.shape.size);
        }
        let mut seat = Seat { rank: state.rank, size: state.shape.size, root: root as Rank };
        let sequence = options.tag.map_or(state.sequence, |tag| CallName::TAGGED | u64::from(tag));
        let mut name = CallName { channel: incarnation, sequence, round: 0 };
        let mut team = owner;
        if let Some(set) = options.active_set {
            (team, seat) = active_team(&mut self.teams, owner, kind, set, seat)?;
            // With the root in the name, a send and a receive between one pair may share a tag.
            name.channel = mix(self.teams[team].incarnation, root);
            name.sequence = CallName::TAGGED | options.tag.map_or(UNTAGGED_SET, u64::from);
        }

        let call = arguments::check(arguments, seat, &self.devices, &mut self.extents)?;
        let id = self.tasks.next();
        let route = if call.bytes == 0 && !kind.is_signal() && !kind.has_private_counts() {
            Route::Empty
        } else {
            route(&mut self.layers, &mut self.transports, &mut self.teams, team, id, &call, self.trace)?
        };

        let state = &mut self.teams[owner];
        state.requests += 1;
        state.sequence += u64::from(!name.is_tagged());
        let task = self.tasks.claim();
        (task.phase, task.route, task.parent) = (Phase::Ready, route, None);
        (task.owner, task.team, task.kind, task.name, task.options) = (owner, team, kind, name, *options);
        task.request.set_status(Request::INITIALIZED);
        Ok(task.request)
    }

    #[inline]
    pub fn post(&mut self, id: TaskId) -> Result<(Posted, AfterPost)> {
        let task = &mut self.tasks[id];
        match task.phase {
            Phase::Ready => {}
            Phase::Queued | Phase::Running => {
                bail!(InvalidParam, "the request was posted again while running")
            }
            Phase::Spent if task.options.persistent => {
                bail!(InvalidParam, "the request was posted after it failed")
            }
            Phase::Spent => bail!(InvalidParam, "the request was posted again, but is not persistent"),
            Phase::Free => bail!(InvalidParam, "the request was posted after it was finalized"),
        }
        let after = AfterPost { callback: task.options.callback, blocking: task.options.blocking };
        let (name, timeout) = (task.name, task.options.timeout);
        task.request.set_status(Request::RUNNING);
        self.trace_event("post", id);

        let is_queued = name.is_tagged() && self.first_named(name).is_some();
        self.tasks[id].phase = if is_queued { Phase::Queued } else { Phase::Running };
        match if is_queued { Ok(Posted::Running) } else { self.start(id) } {
            Ok(Posted::Complete) => {
                self.settle(id, None);
                return Ok((Posted::Complete, after));
            }
            Ok(Posted::Running) => {}
            // Clients take an error from post for a refusal, so a failure goes the usual way.
            Err(error) => self.ended.push(Completion { task: id, error: Some(error) }),
        }
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.tasks[id].deadline = deadline;
        if deadline.is_some() {
            self.earliest_deadline = self.earliest_deadline.into_iter().chain(deadline).min();
        }
        self.blocked_callers += usize::from(after.blocking);
        self.running.push(id);
        self.context.set_running(self.running.len());
        Ok((Posted::Running, after))
    }

    #[inline]
    fn start(&mut self, id: TaskId) -> Result<Posted> {
        let task = &self.tasks[id];
        match task.route {
            Route::Transport(slot) => self.transports.post(slot, id, task.name),
            Route::Graph(_) => Ok(self.start_graph(id)),
            Route::Empty => Ok(Posted::Complete),
        }
    }

    fn first_named(&self, name: CallName) -> Option<TaskId> {
        self.running.iter().copied().find(|&other| self.tasks[other].name == name)
    }

    #[inline]
    pub fn progress(&mut self) -> Activity {
        let activity = self.transports.progress(&mut self.ended);
        if self.earliest_deadline.is_some() {
            self.expire_deadlines();
        }
        if self.ended.is_empty() {
            return activity;
        }
        let mut next = 0;
        while let Some(Completion { task, error }) = self.ended.get_mut(next) {
            // The id may be reused before the list is cleared, so it must not stay there.
            let (id, error) = (std::mem::replace(task, TaskId::MAX), error.take());
            match self.tasks[id].parent {
                Some(graph) => self.end_stage(graph, id, error),
                None => self.end_request(id, error),
            }
            next += 1;
        }
        self.ended.clear();
        Activity::Moved
    }

    #[inline]
    fn end_request(&mut self, id: TaskId, error: Option<Error>) {
        let position = self.running.iter().position(|&other| other == id);
        self.running.remove(position.expect("only a running request ends"));
        self.context.set_running(self.running.len());
        let task = &self.tasks[id];
        let (name, callback) = (task.name, task.options.callback);
        self.blocked_callers -= usize::from(task.options.blocking);
        let status = self.settle(id, error);
        self.callbacks.extend(callback.map(|callback| (callback, status)));

        if name.is_tagged()
            && let Some(heir) = self.first_named(name).filter(|&heir| self.tasks[heir].phase == Phase::Queued)
        {
            self.tasks[heir].phase = Phase::Running;
            match self.start(heir) {
                Ok(Posted::Running) => {}
                outcome => self.ended.push(Completion { task: heir, error: outcome.err() }),
            }
        }
    }

    /// Publishes the end of a run, and returns its status.
    #[inline]
    fn settle(&mut self, id: TaskId, error: Option<Error>) -> i32 {
        let status = error.map_or(Request::OK, |error| self.record_failure(id, error));
        let task = &mut self.tasks[id];
        task.phase =
            if task.options.persistent && status == Request::OK { Phase::Ready } else { Phase::Spent };
        // The other side of a tag may be a fresh request each time.
        task.name.round = task.name.round.wrapping_add(u16::from(!task.name.is_tagged()));
        task.request.set_status(status);
        status
    }

    #[cold]
    fn record_failure(&mut self, id: TaskId, error: Error) -> i32 {
        let task = &mut self.tasks[id];
        let team = &self.teams[task.owner];
        let error =
            error.during(format_args!("{} failed on rank {} of {}", task.kind, team.rank, team.shape.size));
        tracing::error!("{error}");
        task.failure.insert(error).status() as i32
    }

    pub fn failure(&self, id: TaskId) -> Error {
        self.tasks[id]
            .failure
            .clone()
            .unwrap_or_else(|| error!(InvalidParam, "the request has been finalized"))
    }

    fn expire_deadlines(&mut self) {
        let now = Instant::now();
        if self.earliest_deadline.is_some_and(|earliest| now < earliest) {
            return;
        }
        for id in self.running.clone() {
            let task = &mut self.tasks[id];
            if task.deadline.take_if(|deadline| *deadline <= now).is_some() {
                let timeout = task.options.timeout.unwrap_or_default();
                self.abort(id, Error::new(Status::TimedOut, format_args!("timed out after {timeout:?}")));
            }
        }
        self.earliest_deadline = self.running.iter().filter_map(|&id| self.tasks[id].deadline).min();
    }

    /// Makes a running task end with `reason`, unless it has ended already.
    pub fn abort(&mut self, id: TaskId, reason: Error) {
        let task = &mut self.tasks[id];
        match (task.phase, &task.route) {
            _ if self.ended.iter().any(|ended| ended.task == id) => {}
            (Phase::Queued, _) => {
                task.phase = Phase::Running;
                self.ended.push(Completion { task: id, error: Some(reason) });
            }
            (Phase::Running, &Route::Transport(slot)) => {
                self.transports.open[slot].transport.abort(id, reason)
            }
            (Phase::Running, Route::Graph(_)) => self.abort_graph(id, reason),
            _ => {}
        }
    }

    pub fn abort_all(&mut self, reason: &Error) {
        for id in self.running.clone() {
            self.abort(id, reason.clone());
        }
    }

    #[inline]
    pub fn finalize(&mut self, id: TaskId) -> Result<()> {
        match self.tasks[id].phase {
            Phase::Ready | Phase::Spent => self.trace_event("finalize", id),
            Phase::Queued | Phase::Running => bail!(InvalidParam, "the request was finalized while running"),
            Phase::Free => bail!(InvalidParam, "the request was finalized twice"),
        }
        let task = &mut self.tasks[id];
        match task.route {
            Route::Transport(slot) => self.transports.open[slot].transport.finalize(id),
            Route::Graph(ref run) => {
                self.layers[run.layer].composer.finalize(id);
                task.route = Route::Empty;
            }
            Route::Empty => {}
        }
        task.failure = None;
        let owner = task.owner;
        self.tasks.release(id);
        let state = &mut self.teams[owner];
        state.requests -= 1;
        if state.is_destroyed && state.requests == 0 {
            self.remove_team(owner);
        }
        Ok(())
    }

    pub fn destroy_team(&mut self, team: TeamId, incarnation: u64) -> Result<()> {
        let state = self.teams.check(team, incarnation)?;
        state.is_destroyed = true;
        if state.requests == 0 {
            self.remove_team(team);
        }
        Ok(())
    }

    fn remove_team(&mut self, team: TeamId) {
        self.layers.iter_mut().for_each(|cl| cl.composer.destroy_team(team));
        let state = self.teams.remove(team);
        for (slot, tl) in self.transports.open.iter_mut().enumerate() {
            if state.known_to & 1 << slot != 0 {
                tl.transport.destroy_team(team);
            }
        }
        state.subteams.into_values().for_each(|subteam| self.remove_team(subteam));
    }

    #[inline]
    fn trace_event(&self, event: &str, id: TaskId) {
        if self.trace >= Level::Debug {
            let task = &self.tasks[id];
            let rank = self.teams[task.owner].rank;
            if rank == 0 || self.trace >= Level::Trace {
                let number = task.name.sequence & !CallName::TAGGED;
                tracing::info!(target: "coll_trace", "{event} {} number {number} on rank {rank}", task.kind);
            }
        }
    }
}

/// Offers a call to the team's CLs, best first, until one takes it.
#[inline]
fn route(
    layers: &mut [OpenLayer],
    transports: &mut Transports,
    teams: &mut Teams,
    team: TeamId,
    id: TaskId,
    call: &Collective<'_>,
    trace: Level,
) -> Result<Route> {
    for position in 0.. {
        // Looked up afresh each turn, because a CL may add sub-teams to `teams`.
        let state = &teams[team];
        let Some(candidate) =
            state.selection.layers.candidates(call.kind, call.memory(), call.bytes).get(position)
        else {
            break;
        };
        let (slot, algorithm) = (state.group.layers[candidate.component as usize].slot, candidate.algorithm);
        let cl = &mut layers[slot];
        let routed = match cl.composer.init(id, team, algorithm, call, teams) {
            Ok(Schedule::Whole) => transports.init(teams, team, id, call).map(|choice| {
                (Route::Transport(choice.slot), transports.open[choice.slot].entry, choice.algorithm)
            }),
            Ok(Schedule::Staged(graph)) => GraphRun::new(slot, graph)
                .map(|run| (Route::Graph(Box::new(run)), cl.entry, algorithm))
                .inspect_err(|_| cl.composer.finalize(id)),
            Err(error) => Err(error),
        };
        match routed {
            Ok((route, runner, algorithm)) => {
                if trace >= Level::Diag {
                    trace_init(teams, team, call, [cl.entry, runner], algorithm, trace);
                }
                return Ok(route);
            }
            Err(error) if declines(&error) => tracing::debug!("{} declines {call}: {error}", cl.entry),
            Err(error) => return Err(error),
        }
    }
    bail!(NotSupported, "no component offers {call} on {} memory", call.memory())
}

#[cold]
fn trace_init(
    teams: &Teams,
    team: TeamId,
    call: &Collective<'_>,
    [layer, runner]: [&Entry; 2],
    algorithm: u16,
    trace: Level,
) {
    let state = &teams[team];
    if state.rank == 0 || trace >= Level::Debug {
        let name = runner.manifest.algorithms.get(algorithm as usize).map_or("default", |info| info.name);
        let (rank, size, memory, team) = (state.rank, state.shape.size, call.memory(), state.incarnation);
        tracing::info!(
            target: "coll_trace",
            "init {call} in {memory} memory on rank {rank} of {size}, team {team:016x}: {layer} {runner} @{name}"
        );
    }
}

/// The sub-team of an active set, and the caller's seat in it.
fn active_team(
    teams: &mut Teams,
    owner: TeamId,
    kind: CollType,
    set: ActiveSet,
    seat: Seat,
) -> Result<(TeamId, Seat)> {
    if kind != CollType::Bcast {
        bail!(NotSupported, "an active set works only with bcast, not with {kind}");
    }
    let member = |index: u64| {
        let rank = i128::from(set.start) + i128::from(index) * i128::from(set.stride);
        Rank::try_from(rank).ok().filter(|&rank| rank < seat.size && index < seat.size.into())
    };
    let Some(members) = (0..set.size).map(member).collect::<Option<SmallVec<[Rank; 8]>>>() else {
        bail!(InvalidParam, "the active set {set:?} leaves a team of {} ranks", seat.size);
    };
    let Some(root) = members.iter().position(|&rank| rank == seat.root) else {
        bail!(InvalidParam, "root {} is not in the active set {set:?}", seat.root);
    };
    let team = teams.subteam(owner, &members).map_err(|error| error.during("active set"))?;
    Ok((team, Seat { rank: teams[team].rank, size: members.len() as Rank, root: root as Rank }))
}
