//! One component's offers with the user's rules laid over them.

use std::cmp::Reverse;

use strum::EnumCount;
use tutti_component::{
    AlgorithmId, Capabilities, CollType, Component, Kind, MemoryType, MemoryTypes, Offer, TeamShape,
};

use super::Candidate;
use crate::registry::Entry;
use crate::settings::core::REPRODUCIBLE;
use crate::settings::tune::Rule;
use crate::settings::{Config, Origin};

/// What a finished map keeps of a component, to explain itself.
#[derive(Clone, Debug)]
pub(super) struct Profile {
    pub kind: Kind,
    pub name: &'static str,
    pub algorithms: Box<[&'static str]>,
    /// The memory types that it offers at some size, by collective.
    pub offered: [MemoryTypes; CollType::COUNT],
    /// The variable that keeps it off this team.
    pub exclusion: Option<Origin>,
    /// Where each rule comes from, by [`Candidate::rule`].
    pub rules: Vec<Origin>,
}

pub(super) struct Bidder {
    pub profile: Profile,
    /// By collective, then best first.
    offers: Vec<Offer>,
    /// Each with its index in the profile.
    rules: Vec<(u16, Rule)>,
}

impl Bidder {
    pub fn new(config: &Config, shape: &TeamShape, entry: &Entry, capabilities: Capabilities) -> Self {
        let exclusion = config.exclusion(entry).or_else(|| config.size_exclusion(entry, shape));
        let settings = config.settings_for(entry, shape);
        let mut offers = match entry.component {
            Component::Cl(layer) if exclusion.is_none() => layer.offers(shape, &settings),
            Component::Tl(layer) if exclusion.is_none() => layer.offers(shape, capabilities, &settings),
            _ => Vec::new(),
        };
        offers.retain(|offer| offer.score > 0 && !offer.bytes.is_empty());
        offers.sort_by_key(|offer| (offer.collective, Reverse(offer.score)));
        let is_reproducible = config.core().flag(&REPRODUCIBLE);
        let allow = |collective, algorithm: &mut AlgorithmId| {
            !is_reproducible || keep_rank_order(entry, shape, collective, algorithm)
        };
        offers.retain_mut(|offer| allow(offer.collective, &mut offer.algorithm));
        let mut offered = [MemoryTypes(0); CollType::COUNT];
        for offer in &offers {
            offered[offer.collective as usize].0 |= offer.memory.0;
        }

        let (mut origins, mut rules) = (Vec::<Origin>::new(), Vec::new());
        if let Some((variable, parsed)) = config.rules(entry, shape) {
            for mut rule in parsed {
                rule.algorithm =
                    rule.algorithm.and_then(|mut named| allow(rule.collective, &mut named).then_some(named));
                if origins.last().is_none_or(|last| *last.text != *rule.text) {
                    origins.push(Origin { text: rule.text.to_string(), ..variable.clone() });
                }
                rules.push((origins.len() as u16 - 1, rule));
            }
        }
        let algorithms = entry.manifest.algorithms.iter().map(|info| info.name).collect();
        let (kind, name) = (entry.kind(), entry.manifest.name);
        Self {
            profile: Profile { kind, name, algorithms, offered, exclusion, rules: origins },
            offers,
            rules,
        }
    }

    /// The part of its offers and rules that speaks of one collective.
    pub fn of(&self, collective: CollType) -> Bids<'_> {
        let start = self.offers.partition_point(|offer| offer.collective < collective);
        let end = self.offers.partition_point(|offer| offer.collective <= collective);
        let rules = self.rules.iter().filter(|(_, rule)| rule.collective == collective).collect();
        Bids { offers: &self.offers[start..end], rules }
    }
}

/// The algorithms of a TL that reduce all inputs at once and in rank order, best for large calls first.
const IN_RANK_ORDER: [&str; 5] = ["two_shot", "linear", "one_shot", "star", "gathered"];

/// Replaces an algorithm whose rounding depends on more than the inputs, and says whether the
/// component has one that does not.
fn keep_rank_order(
    entry: &Entry,
    shape: &TeamShape,
    collective: CollType,
    algorithm: &mut AlgorithmId,
) -> bool {
    let algorithms = &entry.manifest.algorithms;
    if !collective.reduces() || shape.size == 1 {
        return true;
    } else if entry.kind() == Kind::Cl {
        // One that names algorithms reduces in stages.
        return algorithms.iter().all(|info| info.collective != collective);
    } else if algorithms.get(usize::from(*algorithm)).is_some_and(|info| IN_RANK_ORDER.contains(&info.name)) {
        return true;
    }
    let find =
        |name: &&str| algorithms.iter().position(|info| (info.collective, info.name) == (collective, name));
    IN_RANK_ORDER.iter().find_map(find).inspect(|&index| *algorithm = index as AlgorithmId).is_some()
}

/// A component's offers and rules for one collective.
pub(super) struct Bids<'a> {
    offers: &'a [Offer],
    rules: Vec<&'a (u16, Rule)>,
}

impl Bids<'_> {
    /// The memory types and the first and last size of each offer and rule.
    pub fn ranges(&self) -> impl Iterator<Item = (MemoryTypes, usize, usize)> {
        let offers = self.offers.iter().map(|offer| (offer.memory, &offer.bytes));
        let rules = self.rules.iter().map(|(_, rule)| (rule.memory, &rule.bytes));
        offers.chain(rules).map(|(memory, bytes)| (memory, *bytes.start(), *bytes.end()))
    }

    /// Appends its candidates for one call, in its own order of preference. If a rule withdraws
    /// it, that is one candidate with a score of 0.
    pub fn append(&self, component: u16, memory: MemoryType, bytes: usize, list: &mut Vec<Candidate>) {
        let offers = self.offers.iter().filter(|offer| offer.memory.contains(memory));
        // Where a rule reaches past the sizes on offer, the nearest offer fills in what it omits.
        let distance = |offer: &&Offer| bytes.abs_diff(bytes.clamp(*offer.bytes.start(), *offer.bytes.end()));
        let Some(usual) = offers.clone().min_by_key(distance) else { return };
        let rules =
            self.rules.iter().filter(|(_, rule)| rule.memory.contains(memory) && rule.bytes.contains(&bytes));
        // Two rules meet only at a boundary, which goes to the higher score, then the upper range.
        let ruling = rules.max_by_key(|(_, rule)| (rule.score.unwrap_or(usual.score), *rule.bytes.start()));

        let own = list.len();
        let mut rescored = None;
        if let Some((index, rule)) = ruling {
            let (algorithm, score) =
                (rule.algorithm.unwrap_or(usual.algorithm), rule.score.unwrap_or(usual.score));
            list.push(Candidate { component, algorithm, score, rule: Some(*index) });
            rescored = rule.score.map(|score| (score, Some(*index)));
            if score == 0 {
                return;
            }
        }
        for offer in offers.filter(|offer| offer.bytes.contains(&bytes)) {
            if list[own..].iter().all(|earlier| earlier.algorithm != offer.algorithm) {
                let (score, rule) = rescored.unwrap_or((offer.score, None));
                list.push(Candidate { component, algorithm: offer.algorithm, score, rule });
            }
        }
    }
}
