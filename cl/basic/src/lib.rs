//! `cl/basic`: runs each call whole, on the best TL for the team.

#![forbid(unsafe_code)]

use strum::VariantArray;
use tutti_component::{
    AlgorithmId, CollType, Collective, CollectiveLayer, Composer, Manifest, Offer, Result, Schedule, Score,
    Services, Settings, Setup, TaskId, TeamId, TeamShape,
};

const SCORE: Score = 10;

struct Basic;

tutti_component::register!(Cl, Basic);

impl CollectiveLayer for Basic {
    fn manifest(&self) -> Manifest {
        Manifest::new("basic", "runs each call whole on the best transport", SCORE)
    }

    fn offers(&self, _: &TeamShape, _: &Settings) -> Vec<Offer> {
        CollType::VARIANTS.iter().map(|&collective| Offer::always(collective, SCORE, 0)).collect()
    }

    fn open(&self, _: &Setup<'_>) -> Result<Box<dyn Composer>> {
        Ok(Box::new(Self))
    }
}

impl Composer for Basic {
    fn init(
        &mut self,
        _: TaskId,
        _: TeamId,
        _: AlgorithmId,
        _: &Collective<'_>,
        _: &mut dyn Services,
    ) -> Result<Schedule> {
        Ok(Schedule::Whole)
    }
}
