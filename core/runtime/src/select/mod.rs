//! Which CL, TL and algorithm run a call. It depends only on the settings and the team's shape,
//! so every rank, and a tool with no job, gets the same answer.

mod bidder;
mod explain;
mod map;
mod rows;

use tutti_component::{Capabilities, TeamShape};

use self::bidder::Bidder;
pub use self::explain::{Bid, Choice, Explanation, Rival};
pub use self::map::{Candidate, ScoreMap};
pub(crate) use self::rows::{PACES, names, paces};
pub use self::rows::{flaw, is_paced};
use crate::registry::Entry;
use crate::settings::Config;

/// The choices for every team of one shape.
#[derive(Clone, Debug)]
pub struct Selection {
    /// The CLs.
    pub layers: ScoreMap,
    /// The TLs.
    pub transports: ScoreMap,
}

impl Selection {
    /// Collects the components' offers and lays the user's rules over them. Ties go to the
    /// earlier component of a slice.
    pub fn new(
        config: &Config,
        shape: &TeamShape,
        layers: &[&Entry],
        transports: &[(&Entry, Capabilities)],
    ) -> Self {
        let bidder = |entry, capabilities| Bidder::new(config, shape, entry, capabilities);
        let transports: Vec<_> = transports.iter().map(|&(entry, able)| bidder(entry, able)).collect();
        let layers = layers.iter().map(|entry| bidder(entry, 0).following(&transports)).collect();
        Self { layers: ScoreMap::new(layers), transports: ScoreMap::new(transports) }
    }
}
