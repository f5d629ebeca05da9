//! Which CL, TL and algorithm run a call. It depends only on the settings and the team's shape,
//! so every rank, and a tool with no job, gets the same answer.
//!
//! A `bidder` is one component's offers under the user's TUNE rules and tuner `rows`. The `map` merges
//! all bidders into the table that init looks a call up in.

mod bidder;
mod explain;
mod map;
mod paces;
mod reproducible;
mod rows;
mod summary;

use tutti_component::{Capabilities, TeamShape};

use self::bidder::Bidder;
pub use self::explain::{Bid, Choice, Explanation, Rival};
pub use self::map::{Candidate, ScoreMap};
pub use self::paces::is_paced;
pub(crate) use self::paces::{PACES, paces};
pub(crate) use self::reproducible::keep_rank_order;
pub use self::rows::flaw;
pub(crate) use self::rows::spells_out;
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
