//! Each rank sends only to the next: the most rounds, but a host's link carries each block once.

use crate::builder::Builder;

pub(crate) fn allgather(plan: &mut Builder) {
    let team = plan.team;
    for hop in 1..team.size {
        plan.send(team.ahead(1), [team.behind(hop - 1)]);
        plan.receive(team.behind(1), [team.behind(hop)]);
    }
}

/// Not the allgather reversed, so that both halves of an allreduce flow the same way round.
pub(crate) fn reduce_scatter(plan: &mut Builder) {
    let team = plan.team;
    for hop in 1..team.size {
        plan.send(team.ahead(1), [team.behind(hop)]);
        plan.reduce([team.behind(1)], [team.behind(hop + 1)]);
    }
    plan.mark_final();
}

pub(crate) fn allreduce(plan: &mut Builder) {
    plan.cut_into(plan.team.size);
    reduce_scatter(plan);
    allgather(plan);
}

/// A chain from the root, which the engine's segments turn into a pipeline.
pub(crate) fn bcast(plan: &mut Builder) {
    let team = plan.team;
    if team.rank != team.root {
        plan.receive(team.behind(1), [0]);
    }
    if team.ahead(1) != team.root {
        plan.send(team.ahead(1), [0]);
    }
}

pub(crate) fn reduce(plan: &mut Builder) {
    plan.reduce_along(bcast);
}
