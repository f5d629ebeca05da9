//! Through rank 0 and back: two rounds, and the fewest messages.

use super::linear;
use crate::builder::Builder;

pub(crate) fn allreduce(plan: &mut Builder) {
    linear::reduce(plan);
    linear::bcast(plan);
}
