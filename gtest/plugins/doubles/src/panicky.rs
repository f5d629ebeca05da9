//! `tl/panicky` takes every allreduce, and panics in the method that `PANIC_IN` names.

use tutti_component::{
    Activity, AlgorithmId, CallName, Capabilities, CollType, Collective, Completion, Error, Manifest, Offer,
    Posted, Result, Settings, Setup, TaskId, TeamId, TeamInfo, TeamShape, Transport, TransportLayer,
};

struct Panicky;

tutti_component::register!(Tl, Panicky);

fn enter(method: &str) {
    assert!(std::env::var("PANIC_IN").as_deref() != Ok(method), "trouble\nin {method}");
}

impl TransportLayer for Panicky {
    fn manifest(&self) -> Manifest {
        enter("manifest");
        Manifest::new("panicky", "a test double", 99)
    }

    fn offers(&self, _: &TeamShape, _: Capabilities, _: &Settings) -> Vec<Offer> {
        vec![Offer::always(CollType::Allreduce, 99, 0)]
    }

    fn open(&self, _: &Setup<'_>) -> Result<Box<dyn Transport>> {
        enter("open");
        Ok(Box::new(Self))
    }
}

impl Transport for Panicky {
    fn create_team(&mut self, _: &TeamInfo<'_>, _: Capabilities, _: &Settings) -> Result<()> {
        Ok(())
    }

    fn destroy_team(&mut self, _: TeamId) {}

    fn init(&mut self, _: TaskId, _: TeamId, _: AlgorithmId, _: &Collective<'_>) -> Result<()> {
        enter("init");
        Ok(())
    }

    fn post(&mut self, _: TaskId, _: CallName) -> Result<Posted> {
        enter("post");
        Ok(Posted::Running)
    }

    fn progress(&mut self, _: &mut Vec<Completion>) -> Activity {
        enter("progress");
        Activity::Idle
    }

    fn abort(&mut self, _: TaskId, _: Error) {
        enter("abort");
    }

    fn finalize(&mut self, _: TaskId) {}
}
