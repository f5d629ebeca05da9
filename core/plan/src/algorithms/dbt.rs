//! The double binary tree. Half the vector goes down each of two trees that hang from the root.
//! No rank forwards in both, so each sends at most one vector, in logarithmic depth.

use tutti_component::Rank;

use crate::Params;
use crate::builder::Builder;

pub(crate) fn bcast(plan: &mut Builder) {
    plan.cut_into(2);
    let mut halves = [0, 1].map(|half| (half, family(plan.team, half)));
    // Others wait for the half that this rank forwards.
    halves.sort_by_key(|(_, (_, children))| children.is_empty());
    for (half, (parent, children)) in halves {
        if let Some(parent) = parent {
            plan.receive(parent, [half]);
        }
        plan.multicast(children, [half]);
    }
}

pub(crate) fn reduce(plan: &mut Builder) {
    plan.cut_into(2);
    plan.reduce_along(bcast);
}

pub(crate) fn allreduce(plan: &mut Builder) {
    reduce(plan);
    bcast(plan);
}

/// This rank's parent and children in tree `half`.
///
/// Nodes 1 to `last` are numbered in order, so a node's lowest set bit is its height and the odd
/// ones are leaves. Node 0 is the root. The second tree shifts the other ranks by one node.
fn family(team: Params, half: u32) -> (Option<Rank>, Vec<Rank>) {
    let last = team.size - 1;
    let shifted = |node: u32, by: u32| if node == 0 { 0 } else { (node - 1 + by) % last + 1 };
    let rank_of = |node| team.rank_at(shifted(node, last - half));

    let node = shifted(team.position_of(team.rank), half);
    if node == 0 {
        return (None, Vec::from_iter(last.checked_ilog2().map(|height| rank_of(1 << height))));
    }
    let height = node.trailing_zeros();
    let before = node - (1 << height);
    let parent = Some(before | (2 << height)).filter(|&parent| parent <= last).unwrap_or(before);
    let left = height.checked_sub(1).map(|below| node - (1 << below));
    let right = (0..height).rev().map(|below| node + (1 << below)).find(|&child| child <= last);
    (Some(rank_of(parent)), left.into_iter().chain(right).map(rank_of).collect())
}
