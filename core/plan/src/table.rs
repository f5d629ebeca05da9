//! Every algorithm, one row each. Selection, listings and tests all read this table.

use tutti_component::{AlgorithmInfo, CollType};

use crate::algorithms::one_shot;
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

/// The table. A TL that runs plans lists it in this order, so an index here is an `AlgorithmId`.
pub static ALGORITHMS: &[Algorithm] =
    &[row(CollType::Allreduce, 5, "one_shot", one_shot::allreduce, "every rank reduces every input")];
