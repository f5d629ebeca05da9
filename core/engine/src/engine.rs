//! The transport layer that a link becomes: teams, tasks, and cached programs.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tutti_component::{
    Activity, AlgorithmId, CallName, Capabilities, Collective, Completion, Devices, Error, HostBuffer,
    MemoryType, Packer, Peer, PeerId, Posted, Rank, Result, Settings, Setup, Span, Store, TaskId, TeamId,
    TeamInfo, TeamShape, Transport,
};
use tutti_plan::{ALGORITHMS, Params};

use crate::layout::Cut;
use crate::mailbox::Mailbox;
use crate::program::{Program, Recipe};
use crate::scratch::ScratchPool;
use crate::script::LEND_FROM;
use crate::task::{Call, Task};
use crate::tuning::Tuning;
use crate::{Fingerprint, Link, Pace};

/// Tasks polled in vain before a sweep, when ranks have cores of their own: some microseconds.
const PATIENCE: usize = 512;
/// The same when crowded, where each poll in vain lets the other ranks run.
const CROWDED_PATIENCE: usize = 8;
/// Polls between sweeps while some tasks keep moving and so hide one that is stuck.
const BUSY_PATIENCE: usize = 1 << 14;
/// The cache of programs is emptied when it has more than this many.
const MAX_PROGRAMS: usize = 4096;
/// Polls of a task whose caller is waiting, before it joins the running ones: some microseconds.
const LINGER: usize = 512;

struct Team {
    rank: Rank,
    shape: TeamShape,
    peers: Arc<[PeerId]>,
    can_pull: bool,
    tuning: Arc<Tuning>,
}

/// Runs every algorithm of the table over `L`.
pub struct Engine<L> {
    mailbox: Mailbox<L>,
    devices: Devices,
    teams: Vec<Option<Team>>,
    tunings: Vec<Arc<Tuning>>,
    tasks: Vec<Option<Task>>,
    running: Vec<TaskId>,
    programs: FxHashMap<Recipe, Arc<Program>>,
    scratch: ScratchPool,
    /// The last number given to a witness. It starts at random, so no other process has the same.
    witnessed: u64,
    patience: usize,
    /// Counts towards the next sweep.
    waited: usize,
    polls: usize,
}

impl<L: Link> Engine<L> {
    /// The transport layer over `link`.
    pub fn open(link: L, setup: &Setup<'_>) -> Box<dyn Transport> {
        Box::new(Self {
            mailbox: Mailbox::new(link),
            devices: setup.devices.clone(),
            teams: Vec::new(),
            tunings: Vec::new(),
            tasks: Vec::new(),
            running: Vec::new(),
            programs: FxHashMap::default(),
            scratch: ScratchPool::default(),
            witnessed: setup.endpoint >> 1,
            patience: PATIENCE,
            waited: 0,
            polls: 0,
        })
    }

    /// Starts a task, which may look `linger` times for its messages.
    #[inline(always)]
    fn start(&mut self, id: TaskId, name: CallName, linger: usize) -> Result<Posted> {
        self.mailbox.check_unused(name)?;
        let task = task(&mut self.tasks, id);
        if task.lane_bytes > 0 {
            task.scratch = Some(self.scratch.take(
                &self.devices,
                task.call.memory,
                task.lane_bytes * task.call.window,
            )?);
        }
        if let Some(witness) = &task.call.witness {
            self.witnessed += 1;
            witness.span().slice(0, 8).write(&self.witnessed.to_ne_bytes());
        }
        task.rewind(id, name, linger);
        if let Some(outcome) = advance(task, &mut self.mailbox, &mut self.scratch) {
            return outcome.map(|()| Posted::Complete);
        }
        task.stop_lingering();
        self.running.push(id);
        self.waited = 0;
        Ok(Posted::Running)
    }

    /// Unblocks peers whose messages nothing here is taking yet, and says whether any moved.
    #[cold]
    fn sweep(&mut self) -> bool {
        let has_moved = self.mailbox.sweep();
        for &id in &self.running {
            let call = &task(&mut self.tasks, id).call;
            for &rank in &call.program.senders {
                self.mailbox.invite(call.peers[rank as usize], call.name);
            }
        }
        has_moved
    }
}

#[inline(always)]
fn task(tasks: &mut [Option<Task>], id: TaskId) -> &mut Task {
    tasks[id as usize].as_mut().expect("init came first")
}

/// Advances a running task, and gives its outcome if it has ended.
#[inline(always)]
fn advance<L: Link>(
    task: &mut Task,
    mailbox: &mut Mailbox<L>,
    scratch: &mut ScratchPool,
) -> Option<Result<()>> {
    if task.failure.is_none() {
        match task.advance(mailbox) {
            Ok(true) => {}
            Ok(false) => return None,
            Err(error) => task.fail(error, mailbox),
        }
    }
    if task.failure.is_some() && !task.is_quiet(&mut mailbox.link) {
        return None;
    }
    mailbox.retire(&task.call.name);
    if task.scratch.is_some() {
        scratch.give_back(task.call.memory, task.scratch.take()?);
    }
    Some(task.failure.take().map_or(Ok(()), Err))
}

/// Points `held` at `wanted`, sparing the atomic counts when it does so already.
#[inline]
fn share<T: ?Sized>(held: &mut Arc<T>, wanted: &Arc<T>) {
    if !Arc::ptr_eq(held, wanted) {
        *held = wanted.clone();
    }
}

impl<L: Link> Transport for Engine<L> {
    fn address(&self) -> Vec<u8> {
        self.mailbox.link.address()
    }

    fn connect(&mut self, group: &[Peer<'_>]) -> Result<()> {
        group.iter().for_each(|peer| self.mailbox.meet(peer.id));
        self.mailbox.link.connect(group)
    }

    fn poll_connect(&mut self) -> Result<bool> {
        self.mailbox.link.poll_connect()
    }

    fn finish_connect(&mut self, group: &[PeerId]) -> Result<Capabilities> {
        self.mailbox.link.finish_connect(group)
    }

    fn create_team(
        &mut self,
        info: &TeamInfo<'_>,
        capabilities: Capabilities,
        settings: &Settings,
    ) -> Result<()> {
        if !self.tunings.iter().any(|tuning| tuning.is_from(settings)) {
            self.tunings.push(Arc::new(Tuning::new(settings)));
        }
        let tuning =
            self.tunings.iter().find(|tuning| tuning.is_from(settings)).expect("it was just added").clone();
        let (rank, shape, peers) = (info.rank, info.shape, info.peers.into());
        self.teams.resize_with(self.teams.len().max(info.id as usize + 1), || None);
        self.teams[info.id as usize] =
            Some(Team { rank, shape, peers, can_pull: L::can_pull(capabilities), tuning });
        if shape.crowded {
            self.patience = CROWDED_PATIENCE;
            self.mailbox.link.note_crowding();
        }
        Ok(())
    }

    fn destroy_team(&mut self, team: TeamId) {
        self.teams[team as usize] = None;
    }

    fn init(
        &mut self,
        id: TaskId,
        team_id: TeamId,
        algorithm: AlgorithmId,
        call: &Collective<'_>,
    ) -> Result<()> {
        let team = self.teams[team_id as usize].as_ref().expect("the core names only teams that it made");
        let Team { rank, shape, can_pull, ref tuning, ref peers } = *team;
        let (memory, max_message) = (call.memory(), self.mailbox.link.max_message());
        let executor = self.devices.executor(memory)?;
        let is_pulling = can_pull && ALGORITHMS[algorithm as usize].single_copy;
        let mut pace = L::pace(&shape, call, is_pulling);
        pace.window = pace.window.max(self.mailbox.link.min_window().min(Pace::CREDIT));
        let streams = memory == MemoryType::Host && tuning.outgrows_cache(call, &shape);
        let can_lend = |span: Span| span.len() >= LEND_FROM && self.mailbox.link.can_lend(span);
        // Writing lines that a peer still has in its own cache costs more than staging them.
        let lends_output = streams || tuning.outgrows_core(call);
        let lendable = [
            (lends_output || !call.in_place) && can_lend(call.input.span),
            lends_output && can_lend(call.output.span),
        ];
        if lendable != [false; 2] && !is_pulling && pace.window == 2 {
            // A segment that is lent ends only once the peers have read it.
            pace.window = 4;
        }
        let (radix, mut pace) = tuning.adjust(algorithm, call, pace);
        if !is_pulling {
            pace.segment = pace.segment.min(max_message);
        }
        let params = Params { rank, size: shape.size, root: call.root, radix, in_place: call.in_place };
        let recipe = Recipe { params, algorithm, is_staged: [memory != MemoryType::Host; 2], is_pulling };
        if self.programs.len() > MAX_PROGRAMS {
            self.programs.clear();
        }
        let program = &*self.programs.entry(recipe).or_insert_with(|| Arc::new(Program::compile(recipe)));

        if id as usize >= self.tasks.len() {
            self.tasks.resize_with(id as usize + 1, || None);
        }
        // A task is overwritten in place, so that its lists keep their memory.
        let Task { call: bound, lane_bytes, is_resolved, .. } = self.tasks[id as usize]
            .get_or_insert_with(|| Task::new(Call::unbound(program, executor, peers, call, max_message)));
        if is_pulling && bound.witness.is_none() {
            bound.witness = Some(HostBuffer::new(64)?);
        }
        share(&mut bound.program, program);
        share(&mut bound.executor, executor);
        share(&mut bound.peers, peers);
        let piece = if program.bundle == 1 { pace.segment } else { pace.segment / program.bundle as usize };
        bound.layout.bind(call, Cut { ranks: shape.size, blocks: program.blocks, piece });
        (bound.datatype, bound.op, bound.memory) = (call.datatype, call.op, memory);
        bound.fingerprint = Fingerprint::new(call, algorithm);
        bound.has_private_counts = call.kind.has_private_counts();
        bound.final_store = if streams { Store::Streaming } else { Store::Cached };
        bound.lendable = lendable;
        bound.window = pace.window.min(bound.layout.segments);
        *lane_bytes = (program.slots as usize * bound.layout.piece).next_multiple_of(64);
        *is_resolved = false;
        Ok(())
    }

    fn set_packer(&mut self, id: TaskId, packer: &Packer) -> bool {
        let Task { call, lane_bytes, .. } = task(&mut self.tasks, id);
        let recipe = Recipe { is_staged: packer.sides, ..call.program.recipe };
        let program = self.programs.entry(recipe).or_insert_with(|| Arc::new(Program::compile(recipe)));
        share(&mut call.program, program);
        call.executor = packer.executor.clone();
        call.lendable = [false; 2];
        *lane_bytes = (program.slots as usize * call.layout.piece).next_multiple_of(64);
        true
    }

    fn is_reusable(&self) -> bool {
        true
    }

    fn rebind(&mut self, id: TaskId, buffers: [Span; 2]) -> bool {
        let task = self.tasks[id as usize].as_mut().expect("init came first");
        // Lending changes the script and the window.
        let can_lend = |span: &Span| span.len() >= LEND_FROM && self.mailbox.link.can_lend(*span);
        let is_alike = task.call.lendable == [false; 2] && !buffers.iter().any(can_lend);
        if is_alike {
            task.rebind(buffers);
        }
        is_alike
    }

    fn post(&mut self, id: TaskId, name: CallName) -> Result<Posted> {
        self.start(id, name, 0)
    }

    fn post_and_linger(&mut self, id: TaskId, name: CallName) -> Result<Posted> {
        self.start(id, name, LINGER)
    }

    fn progress(&mut self, ended: &mut Vec<Completion>) -> Activity {
        self.mailbox.has_moved = self.mailbox.link.poll() == Activity::Moved;
        self.running.retain(|&id| {
            let outcome = advance(task(&mut self.tasks, id), &mut self.mailbox, &mut self.scratch);
            outcome.map(|outcome| ended.push(Completion { task: id, error: outcome.err() })).is_none()
        });
        let mut has_moved = self.mailbox.has_moved;
        self.waited = if has_moved { 0 } else { self.waited + self.running.len() };
        self.polls += self.running.len();
        if self.waited > self.patience || self.polls > BUSY_PATIENCE {
            (self.waited, self.polls) = (0, 0);
            has_moved |= self.sweep();
        }
        if has_moved { Activity::Moved } else { Activity::Idle }
    }

    fn abort(&mut self, id: TaskId, reason: Error) {
        task(&mut self.tasks, id).fail(reason, &mut self.mailbox);
    }

    fn finalize(&mut self, _: TaskId) {}
}
