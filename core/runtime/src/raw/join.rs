//! How contexts meet: four rounds over the out-of-band channel, which succeed on all or on none.
//!
//! 1. A greeting of fixed size. Members of one context's group need no more than this.
//! 2. Cards, with each rank's placement, components, addresses and tuning.
//! 3. Where each watch listens, sent once this rank's TLs have reached out to their peers.
//! 4. Verdicts, sent once the watches are connected: which TLs work here, and how well.
//!
//! The rounds are an `async fn` only so that a team's creation can be resumed; its caller polls it.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Display;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::addr::SocketAddrArg;
use serde::{Deserialize, Serialize};
use tutti_component::{Capabilities, Error, Peer, PeerId, Result, Status, bail, error};
use tutti_net::{Filter, LocalAddress};

use super::group::{Agreed, Group};
use super::oob::{Oob, allgather, encode};
use super::placement::{Placement, crowded_kernels};
use super::scheduler::Scheduler;
use super::{Context, mix};
use crate::registry::{self, Entry};
use crate::settings::core::{CROWDED, HOST_TIMEOUT};
use crate::watch::{Contact, Watch};

/// Changes whenever ranks of two builds could misread each other.
const PROTOCOL: u64 = u64::from_be_bytes(*b"tutti\0\0\x01");
const GREETING_BYTES: usize = 64;
const MAX_CARD_BYTES: usize = 4 << 20;
const DOORS_BYTES: usize = 256;
const REASON_CHARS: usize = 240;

#[derive(Serialize, Deserialize)]
struct Greeting {
    protocol: u64,
    endpoint: u64,
    /// The identity of the group that its context was created in, if it has one yet.
    home: Option<u64>,
    nonce: u64,
    card_bytes: usize,
}

#[derive(Serialize, Deserialize)]
struct Card {
    placement: Placement,
    /// The secret of its watch, or why it has none.
    watch: Result<u128, String>,
    layers: Vec<String>,
    transports: Vec<(String, Vec<u8>)>,
    /// TLs that are installed and wanted here but failed to start, with the reason.
    failures: Vec<String>,
    tuning: Vec<(String, String)>,
    problems: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Verdict {
    /// For each TL that all members have.
    capabilities: Vec<Option<Capabilities>>,
    first_failure: Option<String>,
    /// That failure is the watch's, which no job may run without.
    is_fatal: bool,
}

/// The outcome of a meeting.
pub(super) struct Meeting {
    pub group: Arc<Group>,
    /// The peer behind each rank of the channel.
    pub members: Vec<PeerId>,
    /// Random, and equal on all members.
    pub identity: u64,
}

pub(super) fn random() -> Result<u64> {
    getrandom::u64().map_err(|cause| error!(NoResource, "the system gave no random number: {cause}"))
}

pub(super) async fn join(context: Context, oob: &mut dyn Oob) -> Result<Meeting> {
    let rank = oob.rank() as usize;
    if oob.rank() >= oob.size() {
        bail!(InvalidParam, "out-of-band rank {rank} is not below the number of ranks, {}", oob.size());
    }
    let has_company = oob.size() > 1;
    let (card, endpoint, home) = context.with(|core| {
        Ok((encode(&card(core, has_company)), core.teams.peers.endpoint(0), core.teams.home.clone()))
    })?;
    let home_identity = home.as_ref().map(|home| home.identity);
    let greeting = Greeting {
        protocol: PROTOCOL,
        endpoint,
        home: home_identity,
        nonce: random()?,
        card_bytes: card.len(),
    };
    let greetings: Vec<Greeting> = allgather(oob, encode(&greeting), GREETING_BYTES, || ()).await?;
    check_greetings(&greetings, rank, endpoint)?;
    let identity = greetings.iter().fold(0, |identity, greeting| mix(identity, greeting.nonce));

    if let Some(group) = home.filter(|_| greetings.iter().all(|greeting| greeting.home == home_identity)) {
        let members: Option<_> =
            context.with(|core| Ok(greetings.iter().map(|g| core.teams.peers.find(g.endpoint)).collect()))?;
        let members = members.ok_or_else(|| error!(Failed, "a stranger claims to share this context"))?;
        return Ok(Meeting { group, members, identity });
    }

    let card_bytes = greetings.iter().map(|greeting| greeting.card_bytes).max().unwrap_or(0);
    let cards: Vec<Card> = allgather(oob, card, card_bytes, || ()).await?;
    report_problems(&cards, rank);
    check_tuning(&cards)?;
    if let Some((culprit, reason)) =
        cards.iter().enumerate().find_map(|(rank, card)| Some((rank, card.watch.as_ref().err()?)))
    {
        return Err(setup_failure(&cards, culprit, reason));
    }

    let mut setup = context.with(|core| Ok(Connecting::start(core, &greetings, &cards, rank)))?;
    poll_fn(|_| match oob.check() {
        Ok(()) if !setup.poll(context) => Poll::Pending,
        outcome => Poll::Ready(outcome),
    })
    .await?;
    let listening = context.with(|core| listen(core, &cards));
    let doors = encode(&listening.as_ref().map_or(&[][..], |(_, doors)| doors));
    let doors: Vec<Vec<SocketAddr>> = allgather(oob, doors, DOORS_BYTES, || _ = setup.poll(context)).await?;

    let mut verdict = context.with(|core| Ok(setup.finish(core)))?;
    match listening {
        Ok((ours, _)) => meet_watches(context, &ours, (&greetings, &cards, &doors), rank).await?,
        Err(error) => (verdict.first_failure, verdict.is_fatal) = (Some(brief(&error)), true),
    }
    let verdict_bytes = 16 + 11 * verdict.capabilities.len() + 4 * REASON_CHARS;
    let verdicts: Vec<Verdict> = allgather(oob, encode(&verdict), verdict_bytes, || ()).await?;
    let group = context.with(|core| setup.agree(core, identity, &cards, &verdicts, rank))?;
    Ok(Meeting { members: group.members.clone(), group: Arc::new(group), identity })
}

fn brief(reason: &impl Display) -> String {
    reason.to_string().chars().take(REASON_CHARS).collect()
}

fn setup_failure(cards: &[Card], culprit: usize, reason: &str) -> Error {
    error!(NoResource, "set-up failed on rank {culprit} ({}): {reason}", cards[culprit].placement)
}

fn start_watch(core: &mut Scheduler) -> Result<u128> {
    if core.watch.is_none() {
        let secret = u128::from(random()?) << 64 | u128::from(random()?);
        let host_timeout = Duration::from_secs(core.teams.config.core().number(&HOST_TIMEOUT).unwrap_or(30));
        core.watch = Some(Watch::start(core.teams.peers.endpoint(0), secret, host_timeout)?);
    }
    Ok(core.watch.as_ref().map_or(0, |watch| watch.secret))
}

/// Opens the watch to other nodes, if the group has any. Gives this host's addresses and the watch's.
fn listen(core: &mut Scheduler, cards: &[Card]) -> Result<(Vec<LocalAddress>, Vec<SocketAddr>)> {
    let spans_nodes = cards.iter().any(|card| card.placement.node != cards[0].placement.node);
    let Some(watch) = core.watch.as_mut().filter(|_| spans_nodes) else { return Ok(Default::default()) };
    // It follows the user's choice of interfaces for whichever TL has one, in use or not.
    let has_choice =
        |entry: &&Entry| entry.manifest.settings.iter().any(|setting| setting.name == tutti_net::IFACE.name);
    let settings =
        registry::components().iter().find(has_choice).map(|entry| core.teams.config.settings(entry));
    let ours = match tutti_net::local_addresses(&Filter::from_settings(&settings.unwrap_or_default())) {
        Err(error) if error.status() == Status::NotSupported => Vec::new(),
        found => found?,
    };
    if watch.addresses.is_empty() {
        watch.listen(ours.iter().map(|address| address.scoped(address.ip, 0)))?;
    }
    Ok((ours, watch.addresses.clone()))
}

async fn meet_watches(
    context: Context,
    ours: &[LocalAddress],
    (greetings, cards, doors): (&[Greeting], &[Card], &[Vec<SocketAddr>]),
    rank: usize,
) -> Result<()> {
    let contact =
        |((greeting, Card { placement, watch, .. }), doors): ((&Greeting, &Card), &Vec<SocketAddr>)| {
            let addresses = match placement.node == cards[rank].placement.node {
                true => vec![crate::watch::local_address(placement.pid, greeting.endpoint)],
                false => tutti_net::routes(ours, doors, false).iter().map(SocketAddrArg::as_any).collect(),
            };
            let secret = *watch.as_ref().unwrap_or(&0);
            Contact { endpoint: greeting.endpoint, secret, description: placement.to_string(), addresses }
        };
    let group: Vec<_> = greetings.iter().zip(cards).zip(doors).map(contact).collect();
    context
        .with_if_open(|core| core.watch.as_mut().filter(|_| cards.len() > 1).map(|watch| watch.meet(group)));
    poll_fn(|_| match context.with(|core| Ok(core.watch.as_ref().is_none_or(Watch::has_met))) {
        Ok(false) => Poll::Pending,
        outcome => Poll::Ready(outcome.map(drop)),
    })
    .await
}

fn card(core: &mut Scheduler, has_company: bool) -> Card {
    let watch = if has_company { start_watch(core).map_err(|error| error.to_string()) } else { Ok(0) };
    let (layers, transports) = (core.layers.iter().map(|cl| cl.entry), core.transports.open.iter());
    Card {
        placement: core.teams.peers.placement(0).clone(),
        watch,
        layers: core.layers.iter().map(|cl| cl.entry.manifest.name.into()).collect(),
        transports: transports
            .clone()
            .map(|tl| (tl.entry.manifest.name.into(), tl.transport.address()))
            .collect(),
        failures: core.transports.failures.clone(),
        tuning: core.teams.config.tuning_of(layers.chain(transports.clone().map(|tl| tl.entry))),
        problems: core.teams.config.problems().into_iter().chain(crate::registry::faults()).collect(),
    }
}

fn check_greetings(greetings: &[Greeting], rank: usize, endpoint: u64) -> Result<()> {
    let mut seen = HashSet::new();
    for (other, greeting) in greetings.iter().enumerate() {
        if greeting.protocol != PROTOCOL {
            bail!(NotSupported, "rank {other} runs another library, or another version of Tutti");
        } else if greeting.card_bytes > MAX_CARD_BYTES {
            bail!(InvalidParam, "the addresses and settings of rank {other} exceed {MAX_CARD_BYTES} bytes");
        } else if !seen.insert(greeting.endpoint) {
            bail!(InvalidParam, "rank {other} uses the same context as an earlier rank");
        }
    }
    if greetings[rank].endpoint != endpoint {
        bail!(InvalidParam, "the out-of-band allgather does not put this rank at position {rank}");
    }
    Ok(())
}

/// Prints each complaint about the settings once a job: on the first rank that has it.
fn report_problems(cards: &[Card], rank: usize) {
    static REPORTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    for problem in &cards[rank].problems {
        let is_first = !cards[..rank].iter().any(|card| card.problems.contains(problem));
        if is_first && REPORTED.lock().insert(problem.clone()) {
            tracing::warn!("{problem}");
        }
    }
}

/// Ranks that chose different algorithms would wait for each other for ever.
fn check_tuning(cards: &[Card]) -> Result<()> {
    let value = |card: &Card, variable: &str| {
        let found = card.tuning.iter().find(|(name, _)| name == variable);
        found.map_or("not set".into(), |(_, value)| format!("{value:?}"))
    };
    // A component that some rank lacks is dropped, so its tuning does not matter.
    let has_owner = |card: &Card, variable: &str| {
        let transports = card.transports.iter().map(|(name, _)| format!("UCC_TL_{name}_"));
        let mut prefixes = card.layers.iter().map(|name| format!("UCC_CL_{name}_")).chain(transports);
        !["UCC_TL_", "UCC_CL_"].iter().any(|kind| variable.starts_with(kind))
            || prefixes.any(|prefix| variable.starts_with(&prefix.to_uppercase()))
    };
    for (rank, card) in cards.iter().enumerate().filter(|(_, card)| card.tuning != cards[0].tuning) {
        for (variable, _) in cards[0].tuning.iter().chain(&card.tuning) {
            let (first, other) = (value(&cards[0], variable), value(card, variable));
            if first != other && cards.iter().all(|card| has_owner(card, variable)) {
                bail!(
                    InvalidParam,
                    "{variable} is {first} on rank 0 but {other} on rank {rank}; it must be equal"
                );
            }
        }
    }
    Ok(())
}

/// The TLs that all members have, on their way to being connected.
struct Connecting {
    members: Vec<PeerId>,
    /// Each TL's slot, with its failure on this rank.
    transports: Vec<(usize, Option<Error>)>,
}

impl Connecting {
    fn start(core: &mut Scheduler, greetings: &[Greeting], cards: &[Card], rank: usize) -> Self {
        let people = || greetings.iter().zip(cards);
        let members: Vec<_> =
            people().map(|(g, card)| core.teams.peers.add(g.endpoint, &card.placement)).collect();
        let mut transports = Vec::new();
        for (slot, tl) in core.transports.open.iter_mut().enumerate() {
            let group: Option<Vec<Peer>> = (people().zip(&members))
                .map(|((greeting, Card { placement, transports, .. }), &id)| {
                    let (_, address) = transports.iter().find(|(name, _)| name == tl.entry.manifest.name)?;
                    let is_local = placement.node == cards[rank].placement.node;
                    let (host, pid) = (&placement.host, placement.pid);
                    Some(Peer { id, endpoint: greeting.endpoint, is_local, host, pid, address })
                })
                .collect();
            match group {
                Some(group) => transports.push((slot, tl.transport.connect(&group).err())),
                None => tracing::info!("{} is left out: some rank lacks it", tl.entry),
            }
        }
        Self { members, transports }
    }

    /// Whether every TL has either failed or done its part.
    fn poll(&mut self, context: Context) -> bool {
        let poll_all = |core: &mut Scheduler| {
            let mut is_done = true;
            for (slot, failure) in self.transports.iter_mut().filter(|(_, failure)| failure.is_none()) {
                match core.transports.open[*slot].transport.poll_connect() {
                    Ok(has_finished) => is_done &= has_finished,
                    Err(error) => *failure = Some(error),
                }
            }
            Ok(is_done)
        };
        context.with(poll_all).unwrap_or(true)
    }

    fn finish(&mut self, core: &mut Scheduler) -> Verdict {
        let mut verdict = Verdict { capabilities: Vec::new(), first_failure: None, is_fatal: false };
        for (slot, failure) in &mut self.transports {
            let tl = &mut core.transports.open[*slot];
            let outcome = failure.take().map_or_else(|| tl.transport.finish_connect(&self.members), Err);
            if let Err(error) = &outcome {
                super::library::report_left_out(tl.entry, error);
                if error.status() != Status::NotSupported {
                    verdict.first_failure.get_or_insert(brief(&error.clone().during(tl.entry)));
                }
            }
            verdict.capabilities.push(outcome.ok());
        }
        verdict
    }

    fn agree(
        self,
        core: &mut Scheduler,
        identity: u64,
        cards: &[Card],
        verdicts: &[Verdict],
        rank: usize,
    ) -> Result<Group> {
        let transports = self.transports.iter().enumerate().filter_map(|(index, &(slot, _))| {
            let common = |bits, verdict: &Verdict| Some(bits & (*verdict.capabilities.get(index)?)?);
            let capabilities = verdicts.iter().try_fold(Capabilities::MAX, common)?;
            Some(Agreed { entry: core.transports.open[slot].entry, slot, capabilities })
        });
        let layers = core.layers.iter().enumerate().filter_map(|(slot, cl)| {
            let is_everywhere =
                cards.iter().all(|card| card.layers.iter().any(|n| n == cl.entry.manifest.name));
            is_everywhere.then_some(Agreed { entry: cl.entry, slot, capabilities: 0 })
        });
        let placements = cards.iter().map(|card| &card.placement);
        let crowded_kernels = match core.teams.config.core().text(&CROWDED) {
            "auto" => crowded_kernels(placements),
            forced => placements.filter(|_| forced == "y").map(|placement| placement.kernel).collect(),
        };
        let group = Group {
            identity,
            members: self.members,
            layers: layers.collect(),
            transports: transports.collect(),
            crowded_kernels,
            selections: Mutex::default(),
        };
        if let Some(culprit) = verdicts.iter().position(|verdict| verdict.is_fatal) {
            return Err(setup_failure(
                cards,
                culprit,
                verdicts[culprit].first_failure.as_deref().unwrap_or_default(),
            ));
        }
        // A broken TL matters only if nothing is left that serves the whole group.
        let failures =
            cards.iter().zip(verdicts).map(|(c, v)| c.failures.first().or(v.first_failure.as_ref()));
        if let Some((culprit, reason)) = failures.enumerate().find_map(|(rank, reason)| Some((rank, reason?)))
            && !core.teams.is_served(&group, &group.members)
        {
            return Err(setup_failure(cards, culprit, reason));
        }
        core.is_crowded |= group.crowded_kernels.contains(&cards[rank].placement.kernel);
        Ok(group)
    }
}
