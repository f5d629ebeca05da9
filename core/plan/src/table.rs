//! Every algorithm, one row each. Selection, listings and tests all read this table.

use tutti_component::CollType::{self, *};
use tutti_component::{AlgorithmId, AlgorithmInfo};

use crate::algorithms::{linear, star, two_shot};
use crate::{Builder, Params, Plan};

/// A row of the table.
#[derive(Clone, Copy)]
pub struct Algorithm {
    /// Its collective, name, number and summary.
    pub info: AlgorithmInfo,
    /// Whether receivers should read straight from the senders' memory where the link can.
    pub single_copy: bool,
    build: fn(&mut Builder),
}

impl Algorithm {
    /// The steps of one rank.
    pub fn plan(&self, params: Params) -> Plan {
        let mut builder = Builder::new(params);
        (self.build)(&mut builder);
        builder.finish()
    }
}

const fn row(
    collective: CollType,
    number: u32,
    name: &'static str,
    build: fn(&mut Builder),
    summary: &'static str,
) -> Algorithm {
    Algorithm { info: AlgorithmInfo { collective, name, number, summary }, single_copy: false, build }
}

const fn single_copy(collective: CollType, number: u32, build: fn(&mut Builder)) -> Algorithm {
    let summary = "linear, with receivers reading the senders' memory";
    Algorithm { single_copy: true, ..row(collective, number, "single_copy", build, summary) }
}

/// The algorithm of `collective` that is called `name`.
pub fn find(collective: CollType, name: &str) -> Option<AlgorithmId> {
    let index =
        ALGORITHMS.iter().position(|row| row.info.collective == collective && row.info.name == name)?;
    Some(index as AlgorithmId)
}

/// The table. A TL that runs plans lists it in this order, so an index here is an `AlgorithmId`.
#[rustfmt::skip]
pub static ALGORITHMS: &[Algorithm] = &[
    row(Allgather, 5, "linear", linear::allgather, "every rank multicasts its block"),
    single_copy(Allgather, 7, linear::allgather),
    row(Allgatherv, 2, "linear", linear::allgather, "every rank multicasts its block"),
    single_copy(Allgatherv, 3, linear::allgather),
    row(Allreduce, 5, "one_shot", linear::allreduce, "every rank reduces every input"),
    row(Allreduce, 6, "two_shot", two_shot::allreduce, "each rank reduces one block and multicasts it"),
    row(Allreduce, 7, "star", star::allreduce, "rank 0 reduces every input and multicasts"),
    row(Alltoall, 3, "linear", linear::alltoall, "all sends, then all receives"),
    single_copy(Alltoall, 4, linear::alltoall),
    row(Alltoallv, 3, "linear", linear::alltoall, "all sends, then all receives"),
    single_copy(Alltoallv, 4, linear::alltoall),
    row(Barrier, 1, "linear", linear::barrier, "every rank signals every other"),
    row(Barrier, 2, "star", star::barrier, "through rank 0 and back"),
    row(Bcast, 3, "linear", linear::bcast, "one multicast"),
    single_copy(Bcast, 4, linear::bcast),
    row(Fanin, 1, "linear", linear::fanin, "every rank signals the root"),
    row(Fanout, 1, "linear", linear::fanout, "the root signals every rank"),
    row(Gather, 1, "linear", linear::gather, "straight to the root"),
    single_copy(Gather, 2, linear::gather),
    row(Gatherv, 0, "linear", linear::gather, "straight to the root"),
    single_copy(Gatherv, 1, linear::gather),
    row(Reduce, 3, "linear", linear::reduce, "the root reduces every input"),
    row(Reduce, 4, "two_shot", two_shot::reduce, "each rank reduces one block for the root"),
    row(ReduceScatter, 2, "linear", linear::reduce_scatter, "straight to the owner"),
    row(ReduceScatterv, 1, "linear", linear::reduce_scatter, "straight to the owner"),
    row(Scatter, 0, "linear", linear::scatter, "straight from the root"),
    single_copy(Scatter, 1, linear::scatter),
    row(Scatterv, 0, "linear", linear::scatter, "straight from the root"),
    single_copy(Scatterv, 1, linear::scatter),
];
