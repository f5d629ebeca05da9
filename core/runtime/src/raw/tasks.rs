//! The table of a context's tasks: requests, and the stages that graphs start for them.

use std::time::Instant;

use tutti_component::{CallName, CollType, Error, TaskId, TeamId};

use super::graph::GraphRun;
use super::{Context, Options, Request};

/// What runs a task.
pub(super) enum Route {
    /// Nothing: there is no data to move.
    Empty,
    /// The TL in this slot.
    Transport(usize),
    Graph(Box<GraphRun>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Free,
    /// It may be posted.
    Ready,
    /// Posted, but an earlier request with the same tag is still running.
    Queued,
    Running,
    /// It may only be finalized.
    Spent,
}

pub(super) struct Task {
    pub request: &'static Request,
    pub phase: Phase,
    pub route: Route,
    /// The team that the client named, and the one that it runs on: an active set's differs.
    pub owner: TeamId,
    pub team: TeamId,
    pub kind: CollType,
    pub name: CallName,
    pub options: Options,
    pub deadline: Option<Instant>,
    /// For a stage, the graph that started it.
    pub parent: Option<TaskId>,
    pub failure: Option<Error>,
}

pub(super) struct Tasks {
    context: Context,
    all: Vec<Task>,
    free: Vec<TaskId>,
}

impl std::ops::Index<TaskId> for Tasks {
    type Output = Task;

    #[inline]
    fn index(&self, task: TaskId) -> &Task {
        &self.all[task as usize]
    }
}

impl std::ops::IndexMut<TaskId> for Tasks {
    #[inline]
    fn index_mut(&mut self, task: TaskId) -> &mut Task {
        &mut self.all[task as usize]
    }
}

impl Tasks {
    pub fn new(context: Context) -> Self {
        Self { context, all: Vec::new(), free: Vec::new() }
    }

    /// A free task's id. It stays free until `claim`, so a failed init has nothing to undo.
    #[inline]
    pub fn next(&mut self) -> TaskId {
        match self.free.last() {
            Some(&task) => task,
            None => self.grow(),
        }
    }

    /// Takes the task that `next` named.
    #[inline]
    pub fn claim(&mut self) -> &mut Task {
        let task = self.free.pop().expect("`next` came first");
        &mut self.all[task as usize]
    }

    #[inline]
    pub fn release(&mut self, task: TaskId) {
        self[task].phase = Phase::Free;
        self.free.push(task);
    }

    #[cold]
    fn grow(&mut self) -> TaskId {
        let task = self.all.len() as TaskId;
        self.adopt([&*Box::leak(Box::new(Request::new(self.context, task)))]);
        task
    }

    /// Adds a free task for each handle. Their ids must continue this table's.
    pub fn adopt(&mut self, requests: impl IntoIterator<Item = &'static Request>) {
        for request in requests {
            self.free.push(request.task);
            self.all.push(Task {
                request,
                phase: Phase::Free,
                route: Route::Empty,
                owner: 0,
                team: 0,
                kind: CollType::Barrier,
                name: CallName::default(),
                options: Options::default(),
                deadline: None,
                parent: None,
                failure: None,
            });
        }
    }

    /// The handles, for the next context, if the client holds none of them.
    pub fn into_spare_requests(self) -> Option<Vec<&'static Request>> {
        (self.free.len() == self.all.len()).then(|| self.all.iter().map(|task| task.request).collect())
    }
}
