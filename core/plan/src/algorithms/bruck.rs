//! Bruck's patterns: ⌈log size⌉ rounds at any radix, on any team, with ever farther peers.

use tutti_component::Rank;

use super::linear;
use crate::builder::{Builder, input, output};
use crate::{Params, Place};

/// Without blocks, this is the dissemination barrier.
pub(crate) fn allgather(plan: &mut Builder) {
    allgather_missing(plan, |_, _| true);
}

/// An allgather that leaves out every block unless `lacks(receiver, block)`.
pub(super) fn allgather_missing(plan: &mut Builder, lacks: impl Fn(Rank, u32) -> bool) {
    let team = plan.team;
    plan.bundle(team.largest_subtree());
    for stride in team.strides() {
        let message = |from: Rank, to: Rank, distance: u32| {
            let known = (0..stride.min(team.size - distance)).map(|offset| (from + offset) % team.size);
            Some(Vec::from_iter(known.filter(|&block| lacks(to, block)))).filter(|blocks| !blocks.is_empty())
        };
        let outgoing = Vec::from_iter(team.distances(stride).filter_map(|distance| {
            let to = team.behind(distance);
            Some((to, message(team.rank, to, distance)?))
        }));
        for alike in outgoing.chunk_by(|a, b| a.1 == b.1) {
            plan.multicast(alike.iter().map(|(to, _)| *to), alike[0].1.iter().copied());
        }
        for distance in team.distances(stride) {
            if let Some(blocks) = message(team.ahead(distance), team.rank, distance) {
                plan.receive(team.ahead(distance), blocks);
            }
        }
    }
}

pub(crate) fn alltoall(plan: &mut Builder) {
    let team = plan.team;
    if team.size <= team.radix {
        return linear::alltoall(plan);
    }
    // In place, the output may still hold a block that has yet to leave.
    let arrived = exchange(plan, |plan, from| if team.in_place { plan.scratch(from) } else { output(from) });
    team.others().for_each(|from| plan.hold(from, arrived[from as usize]));
}

/// Brings every rank's block for this rank to `land(plan, that rank)`, and lists them in rank order.
///
/// A block covers one digit of its journey in each round, so it is sent several times.
pub(super) fn exchange(plan: &mut Builder, land: impl Fn(&mut Builder, Rank) -> Place) -> Vec<Place> {
    let team = plan.team;
    plan.bundle(
        team.strides().map(|stride| journeys(team, stride, stride).count() as u32).max().unwrap_or(1),
    );

    // Indexed by the length of the whole journey.
    let mut here = Vec::from_iter((0..team.size).map(|journey| input(team.ahead(journey))));
    for stride in team.strides() {
        for leg in team.distances(stride) {
            let leaving = journeys(team, stride, leg).map(|journey| here[journey as usize]);
            plan.send_places(vec![team.ahead(leg)], leaving.collect());
        }
        for leg in team.distances(stride) {
            let arriving = journeys(team, stride, leg).map(|journey| {
                here[journey as usize] = match journey - journey % stride - leg {
                    0 => land(plan, team.behind(journey)),
                    remaining => plan.scratch(team.ahead(remaining)),
                };
                here[journey as usize]
            });
            let places = arriving.collect();
            plan.receive_places(team.behind(leg), places);
        }
    }
    here.reverse();
    here.rotate_right(team.ahead(1) as usize);
    here
}

/// The journeys that advance by `leg` in the round of `stride`.
fn journeys(team: Params, stride: u32, leg: u32) -> impl Iterator<Item = u32> {
    (leg..team.size).filter(move |journey| journey / stride % team.radix == leg / stride)
}
