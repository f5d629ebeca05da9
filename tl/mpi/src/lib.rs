//! `tl/mpi`: the stages between hosts, as collectives of the program's own MPI.
//!
//! They then travel on whatever fabric the MPI uses, with its offloads, and Tutti opens no connection.
//! The MPI front attaches a [`Fabric`] to each team that spans hosts, and `cl/hier` cuts rails from it.
//!
//! An MPI's blocking collectives are its fastest, but a TL may not block. So a post only leaves the stage
//! with the fabric, and the thread that waits for the call runs it, holding no lock of Tutti's.

#![forbid(unsafe_code)]

mod fabric;
mod transport;

use strum::VariantArray;
use tutti_component::{
    Capabilities, CollType, Datatype, Manifest, MemoryTypes, Offer, Result, Score, Settings, Setup,
    TeamShape, Transport, TransportLayer,
};

pub use fabric::Fabric;

/// Its name in `UCC_TLS`.
pub const NAME: &str = "mpi";

/// Below Tutti's own networks, which are open beside it only if the user names them.
const SCORE: Score = 2;

/// A shorter bcast or reduce is faster whole: the MPI's tree has as few hops between hosts, and no stage to wait for.
const ROOTED_FROM: usize = 32 << 10;

/// Whether any call of this collective is run in stages.
#[inline]
pub const fn has_stages(kind: CollType) -> bool {
    use CollType::*;
    matches!(kind, Allgather | Allgatherv | Allreduce | Barrier | Bcast | Reduce)
}

/// Whether stages within the nodes make such a call faster than the MPI runs it whole. `bytes` is the size
/// that selection goes by.
pub fn gains_from_stages(kind: CollType, bytes: usize, datatype: &Datatype) -> bool {
    let is_long_enough = !kind.is_rooted() || bytes >= ROOTED_FROM;
    has_stages(kind) && is_long_enough && datatype.scalar().is_some()
}

struct Mpi;

tutti_component::register!(Tl, Mpi);

impl TransportLayer for Mpi {
    fn manifest(&self) -> Manifest {
        Manifest::new(NAME, "the program's own MPI, between hosts", SCORE)
    }

    fn offers(&self, shape: &TeamShape, _: Capabilities, _: &Settings) -> Vec<Offer> {
        let offer = |&kind| Offer { memory: MemoryTypes::HOST, ..Offer::always(kind, SCORE, 0) };
        CollType::VARIANTS.iter().filter(|_| shape.nodes > 1).map(offer).collect()
    }

    fn open(&self, _: &Setup<'_>) -> Result<Box<dyn Transport>> {
        Ok(Box::<transport::Rails>::default())
    }
}
