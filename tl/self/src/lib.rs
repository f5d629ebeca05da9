//! `tl/self`: on a team of one, every collective is one copy or nothing.

#![forbid(unsafe_code)]

use strum::VariantArray;
use tutti_component::{
    Activity, AlgorithmId, CallName, Capabilities, CollType, Collective, Completion, Devices, Error,
    Manifest, MemoryType, Offer, Posted, Result, Score, Settings, Setup, Span, Store, TaskId, TeamId,
    TeamInfo, TeamShape, Ticket, Transport, TransportLayer,
};

const SCORE: Score = 50;

struct SelfLayer;

tutti_component::register!(Tl, SelfLayer);

impl TransportLayer for SelfLayer {
    fn manifest(&self) -> Manifest {
        Manifest::new("self", "teams of one rank", SCORE)
    }

    fn offers(&self, shape: &TeamShape, _: Capabilities, _: &Settings) -> Vec<Offer> {
        let collectives = CollType::VARIANTS.iter().filter(|_| shape.size == 1);
        collectives.map(|&collective| Offer::always(collective, SCORE, 0)).collect()
    }

    fn open(&self, setup: &Setup<'_>) -> Result<Box<dyn Transport>> {
        Ok(Box::new(Copier { devices: setup.devices.clone(), copies: Vec::new(), running: Vec::new() }))
    }
}

#[derive(Clone, Copy, Default)]
struct Transfer {
    dst: Span,
    src: Span,
    memory: MemoryType,
}

/// A copy that a device is still making.
struct Running {
    task: TaskId,
    ticket: Ticket,
    abort_reason: Option<Error>,
}

struct Copier {
    devices: Devices,
    /// Indexed by task.
    copies: Vec<Transfer>,
    running: Vec<Running>,
}

impl Transport for Copier {
    fn create_team(&mut self, _: &TeamInfo<'_>, _: Capabilities, _: &Settings) -> Result<()> {
        Ok(())
    }

    fn destroy_team(&mut self, _: TeamId) {}

    fn init(&mut self, task: TaskId, _: TeamId, _: AlgorithmId, call: &Collective<'_>) -> Result<()> {
        self.copies.resize(self.copies.len().max(task as usize + 1), Transfer::default());
        self.copies[task as usize] = match call.in_place {
            true => Transfer::default(),
            false => {
                Transfer { dst: call.output.block(0, 1), src: call.input.block(0, 1), memory: call.memory() }
            }
        };
        Ok(())
    }

    fn post(&mut self, task: TaskId, _: CallName) -> Result<Posted> {
        let Transfer { dst, src, memory } = self.copies[task as usize];
        let ticket = if dst.is_empty() {
            Ticket::DONE
        } else {
            self.devices.executor(memory)?.copy(dst, src, Store::Cached)?
        };
        if ticket == Ticket::DONE {
            return Ok(Posted::Complete);
        }
        self.running.push(Running { task, ticket, abort_reason: None });
        Ok(Posted::Running)
    }

    fn progress(&mut self, ended: &mut Vec<Completion>) -> Activity {
        self.running.retain_mut(|Running { task, ticket, abort_reason }| {
            let executor = self.devices.executor(self.copies[*task as usize].memory);
            let error = match executor.and_then(|executor| executor.is_done(*ticket)) {
                Ok(false) => return true,
                outcome => abort_reason.take().or(outcome.err()),
            };
            ended.push(Completion { task: *task, error });
            false
        });
        Activity::Idle
    }

    fn abort(&mut self, task: TaskId, reason: Error) {
        // The device still writes the buffer, so the task ends only when the copy does.
        if let Some(running) = self.running.iter_mut().find(|running| running.task == task) {
            running.abort_reason.get_or_insert(reason);
        }
    }

    fn finalize(&mut self, _: TaskId) {}
}
