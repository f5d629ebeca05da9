//! One round: every block goes straight to the ranks that need it.
//!
//! A rank's own copy comes between its sends and its receives, when it would otherwise wait.

use crate::builder::{Builder, Params, input, output};

pub(crate) fn allreduce(plan: &mut Builder) {
    plan.multicast(plan.others(), [input(0)]);
    plan.reduce_all(output(0), input(0));
}

pub(crate) fn reduce(plan: &mut Builder) {
    if plan.is_root() {
        plan.reduce_all(output(0), input(0));
    } else {
        plan.send(plan.params.root, [input(0)]);
    }
}

pub(crate) fn bcast(plan: &mut Builder) {
    if plan.is_root() {
        plan.multicast(plan.others(), [output(0)]);
    } else {
        plan.receive(plan.params.root, [output(0)]);
    }
}

pub(crate) fn reduce_scatter(plan: &mut Builder) {
    let rank = plan.params.rank;
    plan.others().for_each(|peer| plan.send(peer, [input(peer)]));
    plan.reduce_all(output(rank), input(rank));
}

pub(crate) fn allgather(plan: &mut Builder) {
    plan.multicast(plan.others(), [input(plan.params.rank)]);
    collect(plan);
}

pub(crate) fn alltoall(plan: &mut Builder) {
    plan.others().for_each(|peer| plan.send(peer, [input(peer)]));
    collect(plan);
}

pub(crate) fn gather(plan: &mut Builder) {
    let Params { rank, root, .. } = plan.params;
    if rank == root { collect(plan) } else { plan.send(root, [input(rank)]) }
}

pub(crate) fn scatter(plan: &mut Builder) {
    let Params { rank, root, .. } = plan.params;
    if rank == root {
        plan.others().for_each(|peer| plan.send(peer, [input(peer)]));
        plan.keep_own_block();
    } else {
        plan.receive(root, [output(rank)]);
    }
}

pub(crate) fn barrier(plan: &mut Builder) {
    plan.multicast(plan.others(), []);
    plan.others().rev().for_each(|peer| plan.receive(peer, []));
}

pub(crate) fn fanin(plan: &mut Builder) {
    if plan.is_root() {
        plan.others().for_each(|peer| plan.receive(peer, []));
    } else {
        plan.send(plan.params.root, []);
    }
}

pub(crate) fn fanout(plan: &mut Builder) {
    if plan.is_root() {
        plan.multicast(plan.others(), []);
    } else {
        plan.receive(plan.params.root, []);
    }
}

/// Fills the output with every rank's block, starting with the rank that sent here first.
fn collect(plan: &mut Builder) {
    plan.keep_own_block();
    plan.others().rev().for_each(|peer| plan.receive(peer, [output(peer)]));
}
