//! Parallel aggregated trees and Sparbit: binomial trees whose largest messages go to the nearest
//! ranks. PAT caps the blocks in a message, which bounds scratch at the price of more rounds.

use crate::builder::Builder;

/// The radix is the cap.
pub(crate) fn allgather(plan: &mut Builder) {
    spread(plan, plan.team.radix);
}

pub(crate) fn reduce_scatter(plan: &mut Builder) {
    plan.reduce_along(allgather);
}

pub(crate) fn allreduce(plan: &mut Builder) {
    plan.cut_into(plan.team.size);
    reduce_scatter(plan);
    allgather(plan);
}

pub(crate) fn sparbit(plan: &mut Builder) {
    spread(plan, plan.team.size);
}

fn spread(plan: &mut Builder, cap: u32) {
    let team = plan.team;
    let span = team.size.next_power_of_two();
    let period = (span >> cap.ilog2()).max(2);
    plan.bundle((team.size - 1).div_ceil(period));

    // Fetches the blocks that start `first` ranks ahead, `gap` apart. All come from one rank.
    let mut fetch = |first: u32, gap: u32| {
        let hop = 1 << first.trailing_zeros();
        let wanted = (first..team.size).step_by(gap as usize);
        plan.send(team.behind(hop), wanted.clone().map(|distance| team.ahead(distance - hop)));
        plan.receive(team.ahead(hop), wanted.map(|distance| team.ahead(distance)));
    };
    // Messages double until they reach the cap, and then walk the rest of the trees depth first.
    (period.ilog2()..span.ilog2()).rev().for_each(|bit| fetch(1 << bit, 2 << bit));
    (1..period.min(team.size)).for_each(|first| fetch(first, period));
}
