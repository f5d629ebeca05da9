//! Two rounds in which all ranks share the arithmetic: rank `b` reduces block `b` in one pass.

use super::linear;
use crate::builder::Builder;

pub(crate) fn allreduce(plan: &mut Builder) {
    plan.cut_into(plan.team.size);
    linear::reduce_scatter(plan);
    linear::allgather(plan);
}

pub(crate) fn reduce(plan: &mut Builder) {
    plan.cut_into(plan.team.size);
    linear::reduce_scatter(plan);
    linear::gather(plan);
}
