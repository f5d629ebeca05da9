//! The algorithms, and which runs at which size. Those that UCC has keep its names and numbers.

use std::ops::RangeInclusive;

use tutti_component::CollType::{self, *};
use tutti_component::{AlgorithmId, AlgorithmInfo, Offer, Score, TeamShape};

use crate::SCORE;
use crate::ladder::Width;

const KIB: usize = 1 << 10;
/// Below `cl/basic`, so that only a TUNE string with a score runs it.
const ON_REQUEST: Score = 1;

pub struct Row {
    pub info: AlgorithmInfo,
    pub width: Width,
}

const fn first(collective: CollType, name: &'static str, summary: &'static str) -> Row {
    Row { info: AlgorithmInfo { collective, name, number: 0, summary }, width: Width::Leader }
}

const fn split_rail(collective: CollType, summary: &'static str) -> Row {
    Row { info: AlgorithmInfo { collective, name: "split_rail", number: 1, summary }, width: Width::Lanes }
}

const GAB: &str = "node gather, allgather among leaders, node bcast";
const GATHER_ON_RAILS: &str = "allgather on each rail, then in the node";
const SCATTER_BY_LEADERS: &str = "node reduce, reduce-scatter among leaders, node scatter";
const SCATTER_ON_RAILS: &str = "reduce-scatter in the node, then on each rail";
const NODE_SPLIT: &str = "blocks for the node and for other nodes, side by side";

pub static TABLE: &[Row] = &[
    first(Allgather, "gab", GAB),
    split_rail(Allgather, GATHER_ON_RAILS),
    first(Allgatherv, "gab", GAB),
    split_rail(Allgatherv, GATHER_ON_RAILS),
    first(Allreduce, "rab", "node reduce, allreduce among leaders, node bcast"),
    split_rail(Allreduce, "node reduce-scatter, allreduce on each rail, node allgather"),
    first(Alltoall, "node_split", NODE_SPLIT),
    split_rail(Alltoall, "alltoall in the node, then on each rail"),
    first(Alltoallv, "node_split", NODE_SPLIT),
    first(Barrier, "2step", "node fanin, barrier among leaders, node fanout"),
    first(Bcast, "2step", "the root's node, the leaders, the other nodes"),
    split_rail(Bcast, "the root's node, a slice on each rail, allgather in the other nodes"),
    first(Reduce, "2step", "in each node, then among leaders"),
    split_rail(Reduce, "node reduce-scatter, reduce on each rail, gather at the root"),
    first(ReduceScatter, "2step", SCATTER_BY_LEADERS),
    split_rail(ReduceScatter, SCATTER_ON_RAILS),
    first(ReduceScatterv, "2step", SCATTER_BY_LEADERS),
    split_rail(ReduceScatterv, SCATTER_ON_RAILS),
];

pub fn offers(shape: &TeamShape, has_domains: bool) -> Vec<Offer> {
    let has_levels = has_domains || shape.nodes > 1 && shape.max_per_node > 1;
    let offer = |(algorithm, row): (usize, &Row)| {
        let (score, bytes) = match shape.nodes {
            1 => within_a_node(row, shape)?,
            _ => (SCORE, across_nodes(row, shape)?),
        };
        Some(Offer { bytes, ..Offer::always(row.info.collective, score, algorithm as AlgorithmId) })
    };
    TABLE.iter().enumerate().filter(|_| has_levels).filter_map(offer).collect()
}

/// The sizes at which a row is the default.
fn across_nodes(row: &Row, shape: &TeamShape) -> Option<RangeInclusive<usize>> {
    let (ranks, lanes) = (shape.size as usize, shape.min_per_node as usize);
    // Lanes pay once a leader's pass over its node's data takes longer than a message for each lane.
    let vector = 32 * KIB;
    let switch = match row.info.collective {
        Barrier | Alltoallv => return Some(0..=usize::MAX),
        // Sorting blocks by rail saves messages and costs copies, so here the small calls use rails.
        Alltoall => {
            let is_even = shape.min_per_node == shape.max_per_node;
            let direct_from = if is_even { ranks * 4 * KIB } else { 0 };
            let on_rails = direct_from.checked_sub(1).map(|last| 0..=last);
            return if row.width == Width::Lanes { on_rails } else { Some(direct_from..=usize::MAX) };
        }
        // The size of a reduce-scatter is that of one block.
        ReduceScatter => vector.div_ceil(ranks),
        Bcast => lanes * vector,
        _ => vector,
    };
    Some(if row.width == Width::Leader { 0..=switch - 1 } else { switch..=usize::MAX })
}

/// Domains spare a small call most of its trips between caches. Reductions stay whole by default,
/// because shared memory then rounds them only once.
fn within_a_node(row: &Row, shape: &TeamShape) -> Option<(Score, RangeInclusive<usize>)> {
    match (row.info.collective, row.width) {
        (Alltoall | Alltoallv, _) => None,
        (Barrier | Bcast, Width::Leader) if !shape.crowded => Some((SCORE, 0..=32 * KIB - 1)),
        _ => Some((ON_REQUEST, across_nodes(row, shape)?)),
    }
}
