//! The transport layer that a link becomes: teams, tasks, and cached programs.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tutti_component::{
    Activity, AlgorithmId, CallName, Capabilities, Collective, Completion, Devices, Error, HostBuffer,
    MemoryType, Peer, PeerId, Posted, Rank, Result, Settings, Setup, Store, TaskId, TeamId, TeamInfo,
    TeamShape, Transport,
};
use tutti_plan::{ALGORITHMS, Params};

use crate::layout::Cut;
use crate::mailbox::Mailbox;
use crate::ops::Operands;
use crate::program::{Program, Recipe};
use crate::scratch::ScratchPool;
use crate::task::{Task, Tools};
use crate::tuning::Tuning;
use crate::{Fingerprint, Link, Pace};

/// Tasks polled in vain before a sweep, when ranks have cores of their own: some microseconds.
const PATIENCE: usize = 512;
/// The same when crowded, where each poll in vain lets the other ranks run.
const CROWDED_PATIENCE: usize = 8;
/// Polls between sweeps while some tasks keep moving and so hide one that is stuck.
const BUSY_PATIENCE: usize = 1 << 14;
/// The cache of programs is emptied when it has more than this many and none is in use.
const MAX_PROGRAMS: usize = 4096;

struct Team {
    rank: Rank,
    shape: TeamShape,
    peers: Box<[PeerId]>,
    can_pull: bool,
    tuning: Arc<Tuning>,
}

/// Runs every algorithm of the table over `L`.
pub struct Engine<L> {
    mailbox: Mailbox<L>,
    devices: Devices,
    teams: Vec<Option<Team>>,
    tunings: Vec<Arc<Tuning>>,
    tasks: Vec<Task>,
    live_tasks: usize,
    running: Vec<TaskId>,
    programs: Vec<Program>,
    recipes: FxHashMap<Recipe, usize>,
    scratch: ScratchPool,
    operands: Operands,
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
            live_tasks: 0,
            running: Vec::new(),
            programs: Vec::new(),
            recipes: FxHashMap::default(),
            scratch: ScratchPool::default(),
            operands: Operands::default(),
            witnessed: setup.endpoint >> 1,
            patience: PATIENCE,
            waited: 0,
            polls: 0,
        })
    }

    #[cold]
    fn compile(&mut self, recipe: Recipe) -> usize {
        if self.programs.len() > MAX_PROGRAMS && self.live_tasks == 0 {
            self.programs.clear();
            self.recipes.clear();
        }
        self.programs.push(Program::compile(recipe));
        self.recipes.insert(recipe, self.programs.len() - 1);
        self.programs.len() - 1
    }

    /// Advances a running task, and gives its outcome if it has ended.
    #[inline]
    fn advance(&mut self, id: TaskId, has_moved: &mut bool) -> Option<Result<()>> {
        let task = &mut self.tasks[id as usize];
        let mut tools = Tools {
            mailbox: &mut self.mailbox,
            executor: self.devices.executors[task.call.memory as usize].as_deref().expect("init checked it"),
            program: &self.programs[task.call.program],
            peers: &team(&self.teams, task.call.team).peers,
            operands: &mut self.operands,
            has_moved: false,
        };
        let mut is_complete = false;
        if task.failure.is_none() {
            match task.advance(id, &mut tools) {
                Ok(finished) => is_complete = finished,
                Err(error) => task.fail(id, error, tools.mailbox),
            }
        }
        *has_moved |= tools.has_moved;
        if !(is_complete || task.failure.is_some() && task.is_quiet(id, &mut tools)) {
            return None;
        }
        self.mailbox.retire(task.call.name);
        if let Some(scratch) = task.scratch.take() {
            self.scratch.give_back(task.call.memory, scratch);
        }
        Some(task.failure.take().map_or(Ok(()), Err))
    }

    /// Unblocks peers whose messages nothing here is taking yet, and says whether any moved.
    #[cold]
    fn sweep(&mut self) -> bool {
        let has_moved = self.mailbox.sweep();
        for &id in &self.running {
            let call = &self.tasks[id as usize].call;
            let peers = &team(&self.teams, call.team).peers;
            for &rank in &self.programs[call.program].senders {
                self.mailbox.invite(peers[rank as usize], call.name);
            }
        }
        has_moved
    }
}

#[inline]
fn team(teams: &[Option<Team>], id: TeamId) -> &Team {
    teams[id as usize].as_ref().expect("a team outlives its tasks")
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
        let Team { rank, shape, can_pull, ref tuning, .. } = *team(&self.teams, team_id);
        let memory = call.memory();
        self.devices.executor(memory)?;
        let is_pulling = can_pull && ALGORITHMS[algorithm as usize].single_copy;
        let mut pace = L::pace(&shape, call, is_pulling);
        pace.window = pace.window.max(self.mailbox.link.min_window().min(Pace::CREDIT));
        let (radix, mut pace) = tuning.adjust(algorithm, call, pace);
        if !is_pulling {
            pace.segment = pace.segment.min(self.mailbox.link.max_message());
        }
        let streams = memory == MemoryType::Host && tuning.outgrows_cache(call, &shape);
        let params = Params { rank, size: shape.size, root: call.root, radix, in_place: call.in_place };
        let recipe = Recipe { params, algorithm, is_staged: memory != MemoryType::Host, is_pulling };
        let index = self.recipes.get(&recipe).copied().unwrap_or_else(|| self.compile(recipe));
        let program = &self.programs[index];

        if id as usize >= self.tasks.len() {
            self.tasks.resize_with(id as usize + 1, Task::default);
        }
        let Task { call: bound, lane_bytes, .. } = &mut self.tasks[id as usize];
        if is_pulling && bound.witness.is_none() {
            bound.witness = Some(HostBuffer::new(64)?);
        }
        let piece = if program.bundle == 1 { pace.segment } else { pace.segment / program.bundle as usize };
        bound.layout.bind(call, Cut { ranks: shape.size, blocks: program.blocks, piece });
        (bound.team, bound.rank, bound.program) = (team_id, rank, index);
        (bound.datatype, bound.op, bound.memory) = (call.datatype, call.op, memory);
        bound.fingerprint = Fingerprint::new(call, algorithm);
        bound.has_private_counts = call.kind.has_private_counts();
        bound.final_store = if streams { Store::Streaming } else { Store::Cached };
        bound.window = pace.window.min(bound.layout.segments);
        *lane_bytes = (program.slots as usize * bound.layout.piece).next_multiple_of(64);
        self.live_tasks += 1;
        Ok(())
    }

    fn post(&mut self, id: TaskId, name: CallName) -> Result<Posted> {
        self.mailbox.check_unused(name)?;
        let task = &mut self.tasks[id as usize];
        task.rewind(name);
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
        match self.advance(id, &mut false) {
            Some(outcome) => outcome.map(|()| Posted::Complete),
            None => {
                self.running.push(id);
                self.waited = 0;
                Ok(Posted::Running)
            }
        }
    }

    fn progress(&mut self, ended: &mut Vec<Completion>) -> Activity {
        let mut has_moved = self.mailbox.link.poll() == Activity::Moved;
        let mut kept = 0;
        for position in 0..self.running.len() {
            let task = self.running[position];
            match self.advance(task, &mut has_moved) {
                Some(outcome) => ended.push(Completion { task, error: outcome.err() }),
                None => {
                    self.running[kept] = task;
                    kept += 1;
                }
            }
        }
        self.running.truncate(kept);
        self.waited = if has_moved { 0 } else { self.waited + kept };
        self.polls += kept;
        if self.waited > self.patience || self.polls > BUSY_PATIENCE {
            (self.waited, self.polls) = (0, 0);
            has_moved |= self.sweep();
        }
        if has_moved { Activity::Moved } else { Activity::Idle }
    }

    fn abort(&mut self, id: TaskId, reason: Error) {
        self.tasks[id as usize].fail(id, reason, &mut self.mailbox);
    }

    fn finalize(&mut self, _: TaskId) {
        self.live_tasks -= 1;
    }
}
