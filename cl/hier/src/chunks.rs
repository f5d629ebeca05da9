//! How a call is cut into chunks, so that its stages overlap.

use std::ops::Range;

use tutti_component::CollType::{self, *};
use tutti_component::{AlgorithmInfo, Fragments, Pipeline, Setting, SettingType, Settings};

use crate::algorithms::TABLE;

/// One chunk for each of the three main stages, and one that waits.
const DEPTH: usize = 4;

/// For rails on `tl/mpi`. An MPI matches collectives by their order, which two chunks in flight could
/// change, and pipelines long calls itself.
pub const ONE_AT_A_TIME: Pipeline = Pipeline::On(Fragments {
    threshold: None,
    size: Some(16 << 20),
    count: None,
    depth: Some(1),
    order: None,
});

const GENERAL: Setting = Setting::new(
    "PIPELINE",
    SettingType::Pipeline,
    "auto",
    "How calls are cut into chunks, unless their algorithm's own setting says. Sizes are those of the whole vector.",
)
.shared();

/// UCC's settings, with the algorithm that each is for.
const OWN: [(CollType, &str, Setting); 4] = [
    (Allreduce, "rab", own("ALLREDUCE_RAB_PIPELINE")),
    (Allreduce, "split_rail", own("ALLREDUCE_SPLIT_RAIL_PIPELINE")),
    (Bcast, "2step", own("BCAST_2STEP_PIPELINE")),
    (Reduce, "2step", own("REDUCE_2STEP_PIPELINE")),
];

const fn own(name: &'static str) -> Setting {
    Setting::new(name, SettingType::Pipeline, "auto", "How that algorithm cuts its vector into chunks.")
        .shared()
}

pub fn settings() -> impl Iterator<Item = Setting> {
    [GENERAL].into_iter().chain(OWN.map(|(.., setting)| setting))
}

/// What the user asked of each algorithm.
pub fn pipelines(settings: &Settings) -> Vec<Pipeline> {
    let of = |info: AlgorithmInfo| {
        let own = OWN.iter().find(|(kind, name, _)| (*kind, *name) == (info.collective, info.name));
        let asked = own.map(|(.., setting)| settings.pipeline(setting));
        asked.filter(|&asked| asked != Pipeline::Auto).unwrap_or_else(|| settings.pipeline(&GENERAL))
    };
    TABLE.iter().map(|row| of(row.info)).collect()
}

/// The chunks of one call.
#[derive(Clone, Copy)]
pub struct Chunks {
    pub count: usize,
    /// The most in flight.
    pub depth: usize,
}

impl Chunks {
    pub const ONE: Self = Self { count: 1, depth: 1 };

    /// Cuts `bytes` as the user asked, and otherwise into chunks of at most `usual` bytes.
    pub fn new(pipeline: Pipeline, bytes: usize, usual: usize) -> Self {
        let asked = match pipeline {
            Pipeline::Auto => Fragments::default(),
            Pipeline::On(asked) if bytes > asked.threshold.unwrap_or(0) => asked,
            Pipeline::On(_) | Pipeline::Off => return Self::ONE,
        };
        let count =
            bytes.div_ceil(asked.size.unwrap_or(usual)).max(asked.count.unwrap_or(1).min(bytes)).max(1);
        Self { count, depth: asked.depth.unwrap_or(DEPTH).min(count) }
    }
}

/// The usual chunk of a vector that crosses `rails` rails of `nodes` nodes each. Several chunks hide
/// the stages within the node, but each must give every rail messages that are worth sending.
pub fn usual(bytes: usize, rails: usize, nodes: usize) -> usize {
    let messages = rails * nodes;
    (bytes / 16).clamp(messages * (64 << 10), messages * (256 << 10))
}

/// Part `index` of `whole`, when that is cut between elements into `parts`. None is longer than the first.
pub fn part(whole: Range<usize>, parts: usize, index: usize, element: usize) -> Range<usize> {
    let even = whole.len().div_ceil(parts);
    // Long parts start on a cache line if the whole does.
    let unit = if even >= 4096 && 64usize.is_multiple_of(element) { 64 } else { element };
    let at = |index: usize| whole.start + (index * even.next_multiple_of(unit)).min(whole.len());
    at(index)..at(index + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_cover_the_whole_in_whole_elements() {
        for (elements, element, parts) in
            [(1, 4, 3), (10, 12, 4), (100_001, 8, 7), (5, 100_000, 2), (0, 1, 2)]
        {
            let (whole, mut end) = (24..24 + elements * element, 24);
            for piece in (0..parts).map(|index| part(whole.clone(), parts, index, element)) {
                assert_eq!((piece.start, piece.len() % element), (end, 0));
                assert!(piece.len() <= part(whole.clone(), parts, 0, element).len());
                end = piece.end;
            }
            assert_eq!(end, whole.end);
        }
    }

    #[test]
    fn an_algorithms_own_setting_outranks_the_general_one() {
        let given = [("PIPELINE", "nfrags=5"), ("ALLREDUCE_RAB_PIPELINE", "thresh=100:fragsize=64:pdepth=2")];
        let pipelines =
            pipelines(&given.into_iter().map(|(name, value)| (name.into(), value.into())).collect());
        let cut = |name, bytes| {
            let row = TABLE.iter().position(|row| (row.info.collective, row.info.name) == (Allreduce, name));
            let Chunks { count, depth } = Chunks::new(pipelines[row.unwrap()], bytes, 1 << 20);
            [count, depth]
        };
        assert_eq!([cut("rab", 100), cut("rab", 640), cut("split_rail", 640)], [[1, 1], [10, 2], [5, 4]]);
    }
}
