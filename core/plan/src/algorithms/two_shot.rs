//! Two rounds in which all ranks share the arithmetic: rank `b` reduces block `b` in one pass.

use super::linear;
use crate::builder::{Builder, Params, input, output};

pub(crate) fn allreduce(plan: &mut Builder) {
    plan.cut_into(plan.params.size);
    linear::reduce_scatter(plan);
    plan.multicast(plan.others(), [output(plan.params.rank)]);
    plan.others().rev().for_each(|peer| plan.receive(peer, [output(peer)]));
}

pub(crate) fn reduce(plan: &mut Builder) {
    let Params { rank, size, root, .. } = plan.params;
    plan.cut_into(size);
    if rank == root {
        linear::reduce_scatter(plan);
        plan.others().for_each(|peer| plan.receive(peer, [output(peer)]));
    } else {
        plan.others().for_each(|peer| plan.send(peer, [input(peer)]));
        let reduced = plan.scratch(0, rank);
        plan.reduce_all(reduced, input(rank));
        plan.send(root, [reduced]);
    }
}
