//! Direct messages, to `radix - 1` peers at a time, so that no rank is flooded.

use crate::builder::Builder;

pub(crate) fn allgather(plan: &mut Builder) {
    let team = plan.team;
    for batch in Vec::from_iter(1..team.size).chunks(team.radix as usize - 1) {
        plan.multicast(batch.iter().map(|&distance| team.ahead(distance)), [team.rank]);
        for &distance in batch {
            plan.receive(team.behind(distance), [team.behind(distance)]);
        }
    }
}

/// In each round two ranks swap, so a block has left before its place is filled, as in place needs.
pub(crate) fn pairwise(plan: &mut Builder) {
    let team = plan.team;
    let partners = if team.size.is_power_of_two() {
        Vec::from_iter((1..team.size).map(|round| team.rank ^ round))
    } else {
        Vec::from_iter((0..team.size).map(|round| (round + team.size - team.rank) % team.size))
    };
    for batch in partners.chunks(team.radix as usize - 1) {
        let peers = batch.iter().copied().filter(|&peer| peer != team.rank);
        peers.clone().for_each(|peer| plan.send(peer, [peer]));
        peers.for_each(|peer| plan.receive(peer, [peer]));
    }
}
