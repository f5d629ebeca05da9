//! The layer within one context: its rails, and the stages on them.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tutti_component::{
    Activity, AlgorithmId, CallName, Capabilities, Collective, Completion, Error, Posted, Rank, Result,
    Settings, Side, TaskId, TeamId, TeamInfo, Transport, bail,
};

use crate::fabric::{Fabric, Stage};

#[derive(Default)]
pub struct Rails {
    /// The fabric under each sub-team, and its members as ranks of the whole team.
    teams: FxHashMap<TeamId, (Arc<Fabric>, Arc<[Rank]>)>,
    tasks: FxHashMap<TaskId, (Arc<Fabric>, Stage)>,
    running: Vec<TaskId>,
}

impl Transport for Rails {
    fn create_team(&mut self, team: &TeamInfo<'_>, _: Capabilities, _: &Settings) -> Result<()> {
        if let Some(fabric) = team.parent.and_then(Fabric::of) {
            let members = fabric.ranks_of(team.peers);
            self.teams.insert(team.id, (fabric, members));
        }
        Ok(())
    }

    fn destroy_team(&mut self, team: TeamId) {
        self.teams.remove(&team);
    }

    fn init(&mut self, task: TaskId, team: TeamId, _: AlgorithmId, call: &Collective<'_>) -> Result<()> {
        let Some((fabric, members)) = self.teams.get(&team) else {
            bail!(NotSupported, "a whole call is best left to the MPI as it was made")
        };
        let [input, output] = [call.input, call.output].map(|side| Side::new(side.span, side.memory));
        let output_extents = call.output.extents.to_vec();
        let stage =
            Stage { members: members.clone(), call: Collective { input, output, ..*call }, output_extents };
        self.tasks.insert(task, (fabric.clone(), stage));
        Ok(())
    }

    fn post(&mut self, task: TaskId, _: CallName) -> Result<Posted> {
        let (fabric, stage) = &self.tasks[&task];
        fabric.submit(stage.clone())?;
        self.running.push(task);
        Ok(Posted::Running)
    }

    fn progress(&mut self, ended: &mut Vec<Completion>) -> Activity {
        self.running.retain(|&task| {
            let outcome = self.tasks[&task].0.take_outcome();
            outcome.map(|outcome| ended.push(Completion { task, error: outcome.err() })).is_none()
        });
        Activity::Idle
    }

    fn abort(&mut self, task: TaskId, reason: Error) {
        self.tasks[&task].0.withdraw(reason);
    }

    fn finalize(&mut self, task: TaskId) {
        self.tasks.remove(&task);
    }
}
