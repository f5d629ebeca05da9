//! `cl/twostage` runs an allreduce chunk by chunk: a reduce to the last rank, on a sub-team in
//! reverse order, and then a broadcast on the whole team.

use std::collections::HashMap;

use tutti_component::{
    AlgorithmId, CollType, Collective, CollectiveLayer, Composer, Graph, Manifest, MemoryType, Offer, Rank,
    Result, Schedule, Services, Settings, Setup, Side, Stage, TaskId, TeamId, TeamShape,
};

/// A multiple of the size of every predefined type.
const CHUNK_BYTES: usize = 1024;

struct TwoStage;

tutti_component::register!(Cl, TwoStage);

impl CollectiveLayer for TwoStage {
    fn manifest(&self) -> Manifest {
        Manifest::new("twostage", "a test double", 50)
    }

    fn offers(&self, _: &TeamShape, _: &Settings) -> Vec<Offer> {
        vec![Offer::always(CollType::Allreduce, 50, 0)]
    }

    fn open(&self, _: &Setup<'_>) -> Result<Box<dyn Composer>> {
        Ok(Box::new(Tasks::default()))
    }
}

struct Task {
    call: Collective<'static>,
    rank: Rank,
    last: Rank,
}

#[derive(Default)]
struct Tasks(HashMap<TaskId, Task>);

impl Composer for Tasks {
    fn init(
        &mut self,
        task: TaskId,
        team: TeamId,
        _: AlgorithmId,
        call: &Collective<'_>,
        services: &mut dyn Services,
    ) -> Result<Schedule> {
        let (rank, last) = (services.team(team).rank, services.team(team).shape.size - 1);
        let reversed = services.subteam(team, &Vec::from_iter((0..=last).rev()))?;
        assert_eq!(services.team(reversed).rank, last - rank);
        assert!(services.team(reversed).peers.iter().eq(services.team(team).peers.iter().rev()));
        let transport = services.transport_for(reversed, CollType::Reduce, MemoryType::Host, CHUNK_BYTES);
        tracing::info!(target: "tutti_cl_twostage", transport, "composing");

        let [input, output] = [call.input, call.output].map(|side| Side::new(side.span, side.memory));
        self.0.insert(task, Task { call: Collective { input, output, ..*call }, rank, last });
        let stages = vec![Stage { team: reversed, after: 0 }, Stage { team, after: 1 }];
        Ok(Schedule::Staged(Graph { stages, chunks: call.bytes.div_ceil(CHUNK_BYTES) as u64, depth: 2 }))
    }

    fn stage(&mut self, task: TaskId, stage: usize, chunk: u64) -> Result<Option<Collective<'_>>> {
        let Task { call, rank, last } = self.0[&task];
        let offset = chunk as usize * CHUNK_BYTES;
        let bytes = CHUNK_BYTES.min(call.bytes - offset);
        let [input, output] =
            [call.input, call.output].map(|side| Side::new(side.span.slice(offset, bytes), side.memory));
        Ok(Some(match stage {
            0 if rank == last => Collective { kind: CollType::Reduce, bytes, input, output, ..call },
            0 => Collective {
                kind: CollType::Reduce,
                in_place: false,
                bytes,
                input,
                output: Side::default(),
                ..call
            },
            _ => Collective {
                in_place: true,
                root: last,
                bytes,
                input: output,
                output,
                ..Collective::new(CollType::Bcast)
            },
        }))
    }

    fn finalize(&mut self, task: TaskId) {
        self.0.remove(&task).expect("only a staged task is finalized");
    }
}
