//! Which algorithm runs at which size, and at what pace.

use strum::VariantArray;
use tutti_component::{CollType, Collective, Offer, TeamShape};
use tutti_engine::{Pace, Switch};

use crate::SCORE;
use crate::pool::LARGE_SLOT;

const NEVER: usize = usize::MAX;

pub fn offers(shape: &TeamShape, can_pull: bool) -> Vec<Offer> {
    let of = |&collective| tutti_engine::offers(collective, SCORE, &switches(collective, shape, can_pull));
    CollType::VARIANTS.iter().flat_map(of).collect()
}

fn switches(collective: CollType, shape: &TeamShape, _can_pull: bool) -> Vec<Switch> {
    use CollType::*;
    let ranks = shape.size as usize;
    match collective {
        Allreduce => vec![(0, "one_shot"), (if ranks > 2 { 4096 } else { NEVER }, "two_shot")],
        _ => vec![(0, "linear")],
    }
}

#[inline]
pub fn pace(_shape: &TeamShape, _call: &Collective<'_>, is_pulling: bool) -> Pace {
    Pace { segment: if is_pulling { 1 << 20 } else { LARGE_SLOT }, window: 2 }
}
