//! What things cost.

use serde::Serialize;

/// A cluster's costs. Times are in microseconds, and rates in GB/s.
///
/// Each node has one NIC, which sends one message at a time and receives one at a time, and a switch
/// that never limits. Each rank has a core, and the cores of a node share its memory.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Model {
    /// From one NIC to another.
    pub latency: f64,
    /// A core's time to send a message of a network transport, and again to receive one. It is the
    /// same for a peer on the node.
    pub message_cost: f64,
    /// A NIC's rate in each direction.
    pub link: f64,
    /// Whether cores copy the network's data at both ends, as with sockets.
    pub copies: bool,
    /// From one core to another of its node.
    pub local_latency: f64,
    /// Like `message_cost`, for shared memory.
    pub local_message_cost: f64,
    /// The rate at which one core copies. A reduction of *k* sources counts as (*k* + 1) / 2 copies.
    pub core: f64,
    /// The rate at which all cores of a node copy together.
    pub memory: f64,
}

impl Model {
    /// An RDMA network, fitted to UCC's published reduce-scatter on 8 nodes of one rank. The costs of
    /// a core are round figures of `tl/shm` on an Ice Lake Xeon, and the memory is 16 channels of
    /// DDR4-3200.
    pub const RDMA: Self = Self {
        latency: 1.51,
        message_cost: 0.334,
        link: 16.8,
        copies: false,
        local_latency: 0.2,
        local_message_cost: 0.03,
        core: 10.0,
        memory: 200.0,
    };

    /// The same nodes with sockets on 1 Gbit/s Ethernet. A message costs what it does on loopback.
    pub const TCP: Self = Self { latency: 20.0, message_cost: 2.5, link: 0.125, copies: true, ..Self::RDMA };
}
