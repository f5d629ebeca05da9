//! The k-nomial tree. A position's parent is that position with its lowest non-zero digit cleared.

use std::ops::Range;

use tutti_component::Rank;

use super::bruck;
use crate::Params;
use crate::builder::Builder;

pub(crate) fn bcast(plan: &mut Builder) {
    if let Some(parent) = parent(plan.team) {
        plan.receive(parent, [0]);
    }
    plan.multicast(children(plan.team), [0]);
}

pub(crate) fn reduce(plan: &mut Builder) {
    plan.reduce_along(bcast);
}

pub(crate) fn scatter(plan: &mut Builder) {
    let team = plan.team;
    let blocks_under = |rank| subtree(team, rank).map(|position| team.rank_at(position));
    plan.bundle(team.largest_subtree());
    if let Some(parent) = parent(team) {
        plan.receive(parent, blocks_under(team.rank));
    }
    children(team).for_each(|child| plan.send(child, blocks_under(child)));
}

pub(crate) fn gather(plan: &mut Builder) {
    plan.gather_along(scatter);
}

/// A bcast in which the root sends the vector twice at most, however large the team.
pub(crate) fn scatter_allgather(plan: &mut Builder) {
    let team = plan.team;
    plan.cut_into(team.size);
    scatter(plan);
    bruck::allgather_missing(plan, |rank, block| !subtree(team, rank).contains(&team.position_of(block)));
}

pub(crate) fn scatter_reduce_gather(plan: &mut Builder) {
    plan.cut_into(plan.team.size);
    plan.reduce_along(scatter_allgather);
}

/// The round in which a position other than the root's joins its parent.
fn stride_of(team: Params, position: u32) -> u32 {
    team.strides().take_while(|&stride| position.is_multiple_of(stride)).last().unwrap_or(1)
}

/// The positions of `rank` and all below it.
fn subtree(team: Params, rank: Rank) -> Range<u32> {
    match team.position_of(rank) {
        0 => 0..team.size,
        position => position..team.size.min(position + stride_of(team, position)),
    }
}

fn parent(team: Params) -> Option<Rank> {
    let position = team.position_of(team.rank);
    let stride = stride_of(team, position);
    (position > 0).then(|| team.behind(position / stride % team.radix * stride))
}

/// Farthest first, since those have the most left to do.
fn children(team: Params) -> impl Iterator<Item = Rank> {
    let reach = subtree(team, team.rank).len() as u32;
    let distances = team.strides().flat_map(|stride| team.distances(stride));
    let distances = Vec::from_iter(distances.take_while(|&distance| distance < reach));
    distances.into_iter().rev().map(move |distance| team.ahead(distance))
}
