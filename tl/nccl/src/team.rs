//! A team's communicator, and its calls in the one order that NCCL needs on all ranks.
//!
//! Each rank writes on a call's board a sum over the names of the calls that it has greeted before.
//! Where the sums differ, the ranks posted in different orders, and the call is declined.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use rustc_hash::FxHashSet;
use tutti_component::{
    CallName, CollType, Completion, Enqueued, Error, Rank, Result, Span, Status, Stream, TaskId, bail, error,
};
use tutti_cuda::{Event, Gpu, Queue};

use crate::calls::{balance, shape};
use crate::nccl::{Communicator, Library, Operation, UniqueId};

/// The board has the sum and its complement. Until there is a communicator, its id follows, and then
/// a word for each rank's GPU. Where counts are private, each rank's balance comes last.
const ID_AT: usize = 16;
const GPUS_AT: usize = ID_AT + size_of::<UniqueId>();

fn balances_at(size: Rank) -> usize {
    GPUS_AT + 8 * size as usize
}

pub fn board_len(kind: CollType, size: Rank) -> usize {
    balances_at(size) + if kind.has_private_counts() { 8 * size as usize } else { 0 }
}

enum Link {
    /// Rank 0 keeps the id that it has offered.
    Absent(Option<UniqueId>),
    Forming(JoinHandle<Result<Communicator>>),
    Ready(Arc<Communicator>),
    /// Why later calls are declined. `NotSupported` means that no rank has launched anything.
    Closed(Error),
}

struct Run {
    task: TaskId,
    /// What it adds to the sum.
    name: u64,
    operations: Vec<Operation>,
    /// Its board, once all ranks have greeted it in the same order.
    board: Option<Vec<u8>>,
    /// A launch that may wait for peers, and so must not hold up timeouts or other teams.
    launching: Option<JoinHandle<Result<()>>>,
    launched: Option<Event>,
}

/// More are forgotten, which costs only a thread for each next call.
const MOST_SHAPES: usize = 4096;

pub struct Team {
    pub rank: Rank,
    pub size: Rank,
    library: &'static Library,
    /// Tells apart ranks that NCCL lets share a GPU.
    salt: u64,
    link: Link,
    queue: Option<Queue>,
    sum: u64,
    /// Those of the calls that have been launched.
    shapes: FxHashSet<u64>,
    /// In the order greeted.
    runs: VecDeque<Run>,
    /// The end of a task that is on a client's stream and is about to be greeted.
    enqueued: Option<Event>,
    dropped: Vec<Completion>,
}

impl Team {
    pub fn new(library: &'static Library, salt: u64, rank: Rank, size: Rank) -> Self {
        let (link, runs) = (Link::Absent(None), VecDeque::new());
        Self {
            rank,
            size,
            library,
            salt,
            link,
            queue: None,
            sum: 0,
            shapes: FxHashSet::default(),
            runs,
            enqueued: None,
            dropped: Vec::new(),
        }
    }

    /// The team's GPU, which is that of its first buffers.
    fn gpu(&mut self, buffers: Option<u32>) -> Result<&'static Gpu> {
        if let Link::Closed(reason) = &self.link {
            bail!(NotSupported, "{reason}");
        }
        let queue =
            self.queue.take().map_or_else(|| Queue::new(buffers.map_or_else(Gpu::in_use, Gpu::get)?), Ok)?;
        let gpu = self.queue.insert(queue).gpu();
        if buffers.is_some_and(|ordinal| ordinal != gpu.ordinal) {
            bail!(NotSupported, "the team's communicator is on GPU {}, and a buffer is not", gpu.ordinal);
        }
        Ok(gpu)
    }

    pub fn enqueue(
        &mut self,
        operations: &[Operation],
        buffers: Option<u32>,
        stream: Stream,
    ) -> Result<Enqueued> {
        let on_stream = Gpu::of_stream(stream)?.ordinal;
        let Some(gpu) = self.gpu(buffers.or(Some(on_stream))).ok().filter(|gpu| gpu.ordinal == on_stream)
        else {
            return Ok(Enqueued::Never);
        };
        match &self.link {
            Link::Ready(communicator) if self.runs.iter().all(|run| run.launched.is_some()) => {
                let is_captured = tutti_cuda::is_capturing(stream)?;
                let launched = communicator.launch(operations, stream);
                let end =
                    launched.and_then(|()| (!is_captured).then(|| Event::record(gpu, stream)).transpose());
                self.enqueued = end.inspect_err(|error| self.close(error.clone()))?;
                Ok(if is_captured { Enqueued::Captured } else { Enqueued::Yes })
            }
            _ => Ok(Enqueued::NotYet),
        }
    }

    pub fn greet(
        &mut self,
        task: TaskId,
        name: CallName,
        operations: Vec<Operation>,
        buffers: Option<u32>,
        board: Span,
    ) -> Result<()> {
        let gpu = self.gpu(buffers)?;
        // A tagged call that was triggered is behind a gate of its own.
        if (name.is_tagged() || matches!(self.link, Link::Absent(_))) && tutti_cuda::any_gate_is_shut() {
            bail!(NotSupported, "NCCL's set-up could wait for a stream that is being held");
        } else if let Link::Absent(id) = &mut self.link {
            if self.rank == 0 {
                let offered = id.map_or_else(|| gpu.enter(|| self.library.unique_id()), Ok)?;
                board.slice(ID_AT, size_of::<UniqueId>()).write(&id.insert(offered).0);
            }
            board.slice(GPUS_AT + 8 * self.rank as usize, 8).write(&(gpu.identity ^ self.salt).to_le_bytes());
        }
        if board.len() > balances_at(self.size) {
            let place = board.slice(balances_at(self.size) + 8 * self.rank as usize, 8);
            place.write(&balance(&operations, self.rank).to_le_bytes());
        }
        board.slice(0, ID_AT).write(bytemuck::bytes_of(&[self.sum, !self.sum]));
        let name = [name.sequence, name.round.into(), 1].into_iter().fold(name.channel, |digest, word| {
            (digest.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        });
        self.sum = self.sum.wrapping_add(name);
        self.runs.push_back(Run {
            task,
            name,
            operations,
            board: None,
            launching: None,
            launched: self.enqueued.take(),
        });
        Ok(())
    }

    pub fn meet(&mut self, task: TaskId, board: Span) {
        if board.word(0) & board.word(1) != 0 {
            return self
                .abort(task, error!(NotSupported, "the ranks posted their calls in different orders"));
        }
        let balances = (balances_at(self.size) / 8..board.len() / 8).map(|index| board.word(index));
        if balances.fold(0, u64::wrapping_add) != 0 {
            // NCCL would not notice, and the next TL tells where they differ.
            return self.abort(task, error!(NotSupported, "the ranks' counts differ"));
        }
        let mut kept = vec![0; if matches!(self.link, Link::Absent(_)) { board.len() } else { 0 }];
        board.slice(0, kept.len()).read(&mut kept);
        self.runs
            .iter_mut()
            .find(|run| run.task == task)
            .into_iter()
            .for_each(|run| run.board = Some(kept.clone()));
    }

    pub fn abort(&mut self, task: TaskId, reason: Error) {
        let Some(index) = self.runs.iter().position(|run| run.task == task) else { return };
        let Run { name, board, launched, .. } = &self.runs[index];
        let is_refusal = |error: &Error| error.status() == Status::NotSupported;
        let is_refused = matches!(&self.link, Link::Closed(why) if is_refusal(why));
        if is_refused || is_refusal(&reason) && board.is_none() && launched.is_none() {
            self.sum = self.sum.wrapping_sub(*name);
            self.runs.remove(index);
            self.dropped.push(Completion { task, error: Some(reason) });
        } else {
            // A peer may have launched it, and NCCL would pair that with this rank's next call.
            self.close(error!(Failed, "NCCL's communicator was aborted: {reason}"));
        }
    }

    /// Aborts the communicator, on a thread since that waits for the GPU.
    fn close(&mut self, reason: Error) {
        match std::mem::replace(&mut self.link, Link::Closed(reason)) {
            Link::Ready(communicator) => _ = thread::Builder::new().spawn(move || communicator.abort()),
            Link::Closed(earlier) => self.link = Link::Closed(earlier),
            Link::Absent(_) | Link::Forming(_) => {}
        }
    }

    pub fn progress(&mut self, ended: &mut Vec<Completion>) {
        if let Err(error) = self.launch_in_order() {
            self.close(error);
        }
        ended.append(&mut self.dropped);
        let failure = if let Link::Closed(reason) = &self.link { Some(reason) } else { None };
        let mut fault = None;
        self.runs.retain(|run| {
            let error = match (run.launched.as_ref().map(Event::is_done), failure) {
                (Some(Ok(false)), _) => return true,
                _ if run.launching.is_some() => return true,
                (Some(Err(error)), _) => Some(fault.insert(error).clone()),
                // Every rank refuses alike, so a refusal waits until all have come to the call.
                (_, Some(reason)) if reason.status() != Status::NotSupported || run.board.is_some() => {
                    Some(reason.clone())
                }
                (Some(Ok(true)), None) if run.board.is_some() => None,
                _ => return true,
            };
            ended.push(Completion { task: run.task, error });
            false
        });
        fault.into_iter().for_each(|error| self.close(error));
    }

    fn launch_in_order(&mut self) -> Result<()> {
        if matches!(&self.link, Link::Forming(thread) if thread.is_finished())
            && let Link::Forming(thread) = std::mem::replace(&mut self.link, Link::Absent(None))
        {
            self.link = Link::Ready(Arc::new(outcome(thread)?));
        }
        for run in self.runs.iter_mut().filter(|run| run.launched.is_none()) {
            let (Some(board), Some(queue)) = (&run.board, &self.queue) else { break };
            if let Some(thread) = run.launching.take_if(|thread| thread.is_finished()) {
                run.launched = Some(queue.mark()?);
                outcome(thread)?;
                continue;
            }
            match &self.link {
                _ if run.launching.is_some() => break,
                Link::Ready(communicator) if self.shapes.contains(&shape(&run.operations)) => {
                    communicator.launch(&run.operations, queue.stream())?;
                    run.launched = Some(queue.mark()?);
                }
                Link::Ready(communicator) => {
                    if self.shapes.len() == MOST_SHAPES {
                        self.shapes.clear();
                    }
                    self.shapes.insert(shape(&run.operations));
                    let (communicator, operations, stream) =
                        (communicator.clone(), run.operations.clone(), queue.stream());
                    run.launching = Some(spawn(move || communicator.launch(&operations, stream))?);
                    break;
                }
                Link::Absent(_) => self.link = form(self.library, queue.gpu(), board, self.rank, self.size)?,
                Link::Forming(_) | Link::Closed(_) => break,
            }
        }
        if let Link::Ready(communicator) = &self.link { communicator.health() } else { Ok(()) }
    }

    /// Closes the communicator of a team with no tasks, on a thread since that may wait for peers.
    pub fn retire(self) -> Option<JoinHandle<()>> {
        let Link::Ready(communicator) = self.link else { return None };
        thread::Builder::new().spawn(move || communicator.close()).ok()
    }
}

/// Starts to make the communicator, on a thread since that waits for every rank, even a dead one.
fn form(library: &'static Library, gpu: &'static Gpu, board: &[u8], rank: Rank, size: Rank) -> Result<Link> {
    let mut gpus = board[GPUS_AT..balances_at(size)].as_chunks::<8>().0.to_vec();
    gpus.sort_unstable();
    if gpus.windows(2).any(|pair| pair[0] == pair[1]) {
        bail!(NotSupported, "two ranks share a GPU, which NCCL refuses");
    }
    let id = UniqueId(board[ID_AT..GPUS_AT].try_into().expect("it is as long"));
    spawn(move || Communicator::join(library, gpu, id, rank, size)).map(Link::Forming)
}

fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<JoinHandle<Result<T>>> {
    thread::Builder::new()
        .spawn(work)
        .map_err(|error| error!(NoResource, "cannot start a thread for NCCL: {error}"))
}

fn outcome<T>(thread: JoinHandle<Result<T>>) -> Result<T> {
    thread.join().map_err(|_| error!(Failed, "a call of NCCL panicked"))?
}
