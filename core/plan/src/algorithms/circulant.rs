//! Träff's circulant graph: ⌈log₂ size⌉ rounds and `size - 1` blocks a rank, on any team.

use std::iter::successors;

use crate::builder::Builder;

pub(crate) fn allgather(plan: &mut Builder) {
    let team = plan.team;
    plan.bundle(team.size / 2);
    let skips = Vec::from_iter(successors(Some(team.size), |&skip| (skip > 1).then(|| skip.div_ceil(2))));
    for round in skips.windows(2).rev() {
        let (before, after) = (round[1], round[0]);
        plan.send(team.behind(before), (0..after - before).map(|distance| team.ahead(distance)));
        plan.receive(team.ahead(before), (before..after).map(|distance| team.ahead(distance)));
    }
}

pub(crate) fn reduce_scatter(plan: &mut Builder) {
    plan.reduce_along(allgather);
}

pub(crate) fn allreduce(plan: &mut Builder) {
    plan.cut_into(plan.team.size);
    reduce_scatter(plan);
    allgather(plan);
}
