//! Neighbour exchange: half the ring's rounds, swapping two blocks with each side in turn.

use super::ring;
use crate::builder::Builder;

pub(crate) fn allgather(plan: &mut Builder) {
    let team = plan.team;
    if team.size % 2 == 1 || team.size == 2 {
        return ring::allgather(plan);
    }
    plan.bundle(2);

    // Ranks 2i and 2i + 1 are a pair. Inward is the side of a rank's partner.
    let is_even = team.rank & 1 == 0;
    let inward = |distance| if is_even { team.ahead(distance) } else { team.behind(distance) };
    let outward = |distance| inward(team.size - distance);
    let pair_of = |rank: u32| [rank & !1, rank | 1];

    plan.send(inward(1), [team.rank]);
    plan.receive(inward(1), [inward(1)]);
    let mut newest = pair_of(team.rank);
    for round in 1..team.size / 2 {
        let (peer, origin) =
            if round % 2 == 1 { (outward(1), outward(round)) } else { (inward(1), inward(round)) };
        plan.send(peer, newest);
        newest = pair_of(origin);
        plan.receive(peer, newest);
    }
}
