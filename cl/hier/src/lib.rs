//! `cl/hier`: collectives in stages, so that only what must cross between nodes does.
//!
//! A `ladder` sorts a team into domains, nodes and rails. The collectives on a `vector`, those on
//! `blocks` and the `alltoall`s each outline their stages on it, and then describe one stage's call
//! on one chunk whenever the scheduler asks the `composer` for it.

#![forbid(unsafe_code)]

mod algorithms;
mod alltoall;
mod blocks;
mod chunks;
mod composer;
mod ladder;
mod local;
mod stage;
mod vector;

use tutti_component::{
    CollectiveLayer, Composer, Manifest, Offer, Result, Score, Settings, Setup, TeamShape,
};

const SCORE: Score = 50;

struct Hier;

tutti_component::register!(Cl, Hier);

impl CollectiveLayer for Hier {
    fn manifest(&self) -> Manifest {
        Manifest {
            settings: chunks::settings().chain([ladder::DOMAINS_FROM]).collect(),
            algorithms: algorithms::TABLE.iter().map(|row| row.info).collect(),
            ..Manifest::new("hier", "works within each node before it crosses the network", SCORE)
        }
    }

    fn offers(&self, shape: &TeamShape, settings: &Settings) -> Vec<Offer> {
        algorithms::offers(shape, ladder::has_domains(shape, settings))
    }

    fn open(&self, setup: &Setup<'_>) -> Result<Box<dyn Composer>> {
        Ok(Box::new(composer::Stager::new(setup)))
    }
}
