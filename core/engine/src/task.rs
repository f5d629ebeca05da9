//! One collective: its program, run over each of its segments in turn.

use tutti_component::{
    Allocation, CallName, Datatype, Error, Executor, HostBuffer, MemoryType, PeerId, Rank, ReduceOp, Result,
    Span, Store, TaskId, TeamId, Ticket,
};

use crate::layout::Layout;
use crate::mailbox::Mailbox;
use crate::ops::{Operands, SegmentRun};
use crate::program::{Instruction, Program};
use crate::{Fingerprint, Link, Loan, Pace};

/// What a task knows from init on.
pub(crate) struct Call {
    pub team: TeamId,
    pub rank: Rank,
    pub program: usize,
    pub layout: Layout,
    pub datatype: Datatype,
    pub op: ReduceOp,
    pub memory: MemoryType,
    pub fingerprint: Fingerprint,
    pub has_private_counts: bool,
    pub final_store: Store,
    pub window: usize,
    pub name: CallName,
    /// While it holds a fresh number, the memory that this task offered may be read.
    pub witness: Option<HostBuffer>,
}

/// How far one segment has got.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor {
    /// The next instruction.
    pub step: u32,
    /// Within it, how many ranks have been sent to or have been heard from.
    pub peers_done: u32,
    /// Within an overlong message, the bytes already sent to the next rank.
    pub bytes_done: usize,
    pub is_placing: bool,
    /// Device work that must finish before the next instruction.
    pub pending: Ticket,
}

pub(crate) struct Task {
    pub call: Call,
    pub scratch: Option<Allocation>,
    /// The scratch of one segment.
    pub lane_bytes: usize,
    /// Set once the task has failed and is waiting for its memory to be left alone.
    pub failure: Option<Error>,
    /// The first unfinished segment.
    oldest: usize,
    /// The lane that it runs in. The next segments take the next lanes, round the window.
    oldest_lane: usize,
    lanes: [Cursor; Pace::CREDIT],
}

/// What a task works with.
pub(crate) struct Tools<'a, L> {
    pub mailbox: &'a mut Mailbox<L>,
    pub executor: &'a dyn Executor,
    pub program: &'a Program,
    /// The peer behind each rank.
    pub peers: &'a [PeerId],
    pub operands: &'a mut Operands,
    /// Set whenever anything happens.
    pub has_moved: bool,
}

fn loan(task: TaskId, lane: usize) -> Loan {
    Loan::from(task) << 8 | lane as Loan
}

impl Default for Task {
    fn default() -> Self {
        let call = Call {
            team: 0,
            rank: 0,
            program: 0,
            layout: Layout::default(),
            datatype: Datatype::BYTES,
            op: ReduceOp::Sum,
            memory: MemoryType::Host,
            fingerprint: Fingerprint::default(),
            has_private_counts: false,
            final_store: Store::Cached,
            window: 1,
            name: CallName::default(),
            witness: None,
        };
        Self {
            call,
            scratch: None,
            lane_bytes: 0,
            failure: None,
            oldest: 0,
            oldest_lane: 0,
            lanes: Default::default(),
        }
    }
}

impl Task {
    #[inline]
    pub fn rewind(&mut self, name: CallName) {
        (self.call.name, self.oldest, self.oldest_lane) = (name, 0, 0);
        self.lanes[0] = Cursor::default();
        if self.call.window > 1 {
            self.lanes = Default::default();
        }
    }

    /// Runs as far as it can without waiting, and says whether the task is complete.
    #[inline]
    pub fn advance<L: Link>(&mut self, id: TaskId, tools: &mut Tools<'_, L>) -> Result<bool> {
        let (segments, window) = (self.call.layout.segments, self.call.window);
        if segments == 1 {
            return self.run(id, 0, 0, &tools.program.short, tools);
        }
        let program = if segments > Pace::CREDIT { &tools.program.long } else { &tools.program.short };
        // A bounded turn, so that other tasks and the deadline get theirs.
        for _ in 0..64 {
            // Once the oldest is under way, later ones get their sends out before this rank is busy.
            let is_under_way = self.lanes[self.oldest_lane].step > 0;
            if is_under_way {
                self.run_ahead(id, program, tools)?;
            }
            if !self.run(id, self.oldest, self.oldest_lane, program, tools)? {
                return if is_under_way {
                    Ok(false)
                } else {
                    self.run_ahead(id, program, tools).map(|()| false)
                };
            }
            self.lanes[self.oldest_lane] = Cursor::default();
            self.oldest += 1;
            self.oldest_lane = if self.oldest_lane + 1 == window { 0 } else { self.oldest_lane + 1 };
            if self.oldest == segments {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn run_ahead<L: Link>(
        &mut self,
        id: TaskId,
        program: &[Instruction],
        tools: &mut Tools<'_, L>,
    ) -> Result<()> {
        let window = self.call.window;
        for ahead in 1..window.min(self.call.layout.segments - self.oldest) {
            let lane = self.oldest_lane + ahead;
            self.run(
                id,
                self.oldest + ahead,
                if lane < window { lane } else { lane - window },
                program,
                tools,
            )?;
        }
        Ok(())
    }

    #[inline]
    fn run<L: Link>(
        &mut self,
        id: TaskId,
        segment: usize,
        lane: usize,
        program: &[Instruction],
        tools: &mut Tools<'_, L>,
    ) -> Result<bool> {
        let scratch = self.scratch.as_ref();
        let scratch =
            scratch.map_or(Span::EMPTY, |all| all.span().slice(lane * self.lane_bytes, self.lane_bytes));
        let (call, cursor) = (&self.call, &mut self.lanes[lane]);
        SegmentRun { call, cursor, segment, scratch, loan: loan(id, lane), tools }.run(program)
    }

    /// Starts to give up: nothing new is begun, and whatever has the task's memory is told to stop.
    pub fn fail(&mut self, id: TaskId, reason: Error, mailbox: &mut Mailbox<impl Link>) {
        if self.failure.is_none() {
            self.failure = Some(reason);
            if let Some(witness) = &self.call.witness {
                witness.span().slice(0, 8).write(&[0; 8]);
            }
            (0..self.call.window).for_each(|lane| mailbox.link.recall(loan(id, lane)));
            mailbox.abandon(self.call.name);
        }
    }

    /// Whether no link or device can touch the memory of this failed task any more.
    pub fn is_quiet<L: Link>(&self, id: TaskId, tools: &mut Tools<'_, L>) -> bool {
        (0..self.call.window).all(|lane| {
            let pending = self.lanes[lane].pending;
            tools.mailbox.link.holds(loan(id, lane)) != Ok(true)
                && (pending == Ticket::DONE || tools.executor.is_done(pending) != Ok(false))
        })
    }
}
