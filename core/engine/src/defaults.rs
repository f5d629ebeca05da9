//! What a TL that runs plans tells the core about itself.

use std::ops::RangeInclusive;

use tutti_component::{CollType, Manifest, MemoryTypes, Offer, Score};
use tutti_plan::ALGORITHMS;

/// The manifest of a TL that runs the whole algorithm table, with the engine's settings added.
pub fn manifest(mut own: Manifest) -> Manifest {
    own.algorithms = ALGORITHMS.iter().map(|row| row.info).collect();
    own.settings.extend(crate::tuning::settings());
    own
}

/// From this size on, run the algorithm of this name.
pub type Switch = (usize, &'static str);

/// The offers for one collective, given its defaults in rising order of size from 0. A default
/// that a later one starts at or before is passed over.
pub fn offers(collective: CollType, score: Score, defaults: &[Switch]) -> Vec<Offer> {
    let range = |index: usize| -> Option<RangeInclusive<usize>> {
        let next = defaults[index + 1..].iter().map(|&(from, _)| from).min();
        Some(defaults[index].0..=next.map_or(Some(usize::MAX), |next| next.checked_sub(1))?)
    };
    let offer = |(index, &(_, name)): (usize, &Switch)| {
        let algorithm = tutti_plan::find(collective, name).expect("a default is in the table");
        let bytes = range(index).filter(|bytes| !bytes.is_empty())?;
        Some(Offer { collective, memory: MemoryTypes::ALL, bytes, score, algorithm })
    };
    defaults.iter().enumerate().filter_map(offer).collect()
}
