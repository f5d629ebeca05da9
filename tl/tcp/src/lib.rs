//! `tl/tcp`: collectives over plain TCP sockets.
//!
//! Two contexts share a few channels, each one connection that carries messages both ways. A
//! channel opens when either side first needs it: a `dial` tries the peer's addresses, and the
//! peer's `door` admits the one that proves it belongs to the job.

mod buffers;
mod channel;
mod config;
mod dial;
mod door;
mod inbox;
mod link;
mod network;
mod outbox;
#[allow(unsafe_code)]
mod socket;
mod spans;
#[cfg(test)]
mod tests;
mod wire;
mod workspace;

use tutti_component::{
    Capabilities, Manifest, Offer, Result, Score, Settings, Setup, TeamShape, Transport, TransportLayer,
};
use tutti_engine::Engine;

/// Below shared memory and RDMA, and above UCX's own TCP.
const SCORE: Score = 8;

struct Tcp;

tutti_component::register!(Tl, Tcp);

impl TransportLayer for Tcp {
    fn manifest(&self) -> Manifest {
        let own = Manifest::new("tcp", "TCP sockets, with no other library", SCORE);
        tutti_engine::manifest(Manifest { settings: config::SETTINGS.into(), ..own })
    }

    fn offers(&self, shape: &TeamShape, _: Capabilities, _: &Settings) -> Vec<Offer> {
        tutti_engine::network_offers(shape, SCORE)
    }

    fn open(&self, setup: &Setup<'_>) -> Result<Box<dyn Transport>> {
        Ok(Engine::open(link::TcpLink::open(setup.endpoint, setup.settings)?, setup))
    }
}
