//! One round: every rank sends its whole vector to every other, and each reduces them all.

use crate::builder::{Builder, input, output};

pub(crate) fn allreduce(plan: &mut Builder) {
    plan.send(plan.others(), [input(0)]);
    plan.reduce_all(output(0), input(0));
}
