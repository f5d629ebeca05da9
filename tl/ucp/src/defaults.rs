//! At what pace a call runs.

use tutti_component::{Collective, TeamShape};
use tutti_engine::Pace;

#[inline]
pub fn pace(_shape: &TeamShape, _call: &Collective<'_>) -> Pace {
    Pace { segment: 256 << 10, window: 4 }
}
