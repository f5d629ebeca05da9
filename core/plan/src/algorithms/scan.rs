//! Prefix reductions. Data flows only to higher ranks, and is always combined in rank order.

use crate::Params;
use crate::builder::{Builder, input, output};

/// One round: every rank multicasts its input to all higher ranks.
pub(crate) fn linear(plan: &mut Builder) {
    plan.team.radix = plan.team.size.max(2);
    knomial(plan);
}

/// Recursive doubling (Hillis and Steele): each round multiplies the inputs that a rank holds by
/// the radix.
///
/// The first round of an exclusive scan takes the inputs of `radix` lower ranks and leaves out the
/// rank's own. Rank 0 then has no result, and takes no part in the later rounds.
pub(crate) fn knomial(plan: &mut Builder) {
    let team = plan.team;
    let is_exclusive = plan.is_exclusive();
    let lowest = u32::from(is_exclusive);
    if is_exclusive {
        plan.multicast(higher(team, 1).take(team.radix as usize), [0]);
        plan.replace_by_reduction(team.rank.saturating_sub(team.radix)..team.rank, 0);
    }
    if team.rank < lowest {
        return;
    }
    for stride in team.strides().skip(lowest as usize) {
        plan.multicast(higher(team, stride).take(team.radix as usize - 1), [0]);
        let lower = team.distances(stride).filter_map(|distance| team.rank.checked_sub(distance));
        plan.reduce(lower.filter(|&peer| peer >= lowest), [0]);
    }
}

/// A chain from rank 0. Segments follow one another down it, so each link carries the vector once.
pub(crate) fn ring(plan: &mut Builder) {
    let team = plan.team;
    let previous = team.rank.checked_sub(1);
    let next = higher(team, 1).next();
    match (previous, next) {
        (Some(previous), Some(next)) if plan.is_exclusive() => {
            // In place, the output holds the input until that has been combined.
            let prefix = if team.in_place { plan.scratch(0) } else { output(0) };
            plan.receive_places(previous, vec![prefix]);
            let passed_on = plan.reduce_to_scratch([prefix, input(0)]);
            plan.send_places(vec![next], vec![passed_on]);
            plan.hold(0, prefix);
        }
        (Some(previous), None) if plan.is_exclusive() => plan.receive(previous, [0]),
        _ => {
            plan.reduce(previous, [0]);
            plan.multicast(next, [0]);
        }
    }
}

/// The ranks above this one, `stride` apart.
fn higher(team: Params, stride: u32) -> impl Iterator<Item = u32> {
    (team.rank..team.size).step_by(stride as usize).skip(1)
}
