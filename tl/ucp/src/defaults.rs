//! At what pace a call runs.

use tutti_component::TeamShape;
use tutti_engine::Pace;

/// Within a node, what is in flight should stay in the cache. A network wants more ahead.
#[inline]
pub fn pace(shape: &TeamShape) -> Pace {
    if shape.nodes == 1 {
        Pace { segment: 128 << 10, window: 2 }
    } else {
        Pace { segment: 256 << 10, window: 4 }
    }
}
