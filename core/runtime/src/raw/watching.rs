//! The watch's part in a meeting: start it, open it to other nodes, and introduce the group.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::task::Poll;
use std::time::Duration;

use rustix::net::addr::SocketAddrArg;
use tutti_component::{Result, Status};
use tutti_net::{Filter, LocalAddress};

use super::Context;
use super::join::{Card, Greeting, random};
use super::scheduler::Scheduler;
use crate::registry::{self, Entry};
use crate::settings::core::HOST_TIMEOUT;
use crate::watch::{Contact, Watch};

/// Where a rank's watch listens for other nodes, or why it cannot work.
pub(super) type Doors = Result<Vec<SocketAddr>, String>;
pub(super) const DOORS_BYTES: usize = 256;

/// Starts the watch if need be, and gives its secret.
pub(super) fn start(core: &mut Scheduler) -> Result<u128> {
    if core.watch.is_none() {
        let secret = u128::from(random()?) << 64 | u128::from(random()?);
        let host_timeout = Duration::from_secs(core.teams.config.core().number(&HOST_TIMEOUT).unwrap_or(30));
        core.watch = Some(Watch::start(core.teams.peers.endpoint(0), secret, host_timeout)?);
    }
    Ok(core.watch.as_ref().map_or(0, |watch| watch.secret))
}

pub(super) fn doors(watching: &Result<Watching>) -> Doors {
    watching.as_ref().map(|watching| watching.doors.clone()).map_err(|error| {
        let fitting = |&(start, _): &(usize, char)| start < DOORS_BYTES - 8;
        error.to_string().char_indices().take_while(fitting).map(|(_, letter)| letter).collect()
    })
}

fn is_node_only(cards: &[Card]) -> bool {
    cards.iter().any(|card| card.watches_node_only)
}

/// A watch that is ready to meet a group.
#[derive(Default)]
pub(super) struct Watching {
    /// This host's addresses.
    ours: Vec<LocalAddress>,
    doors: Vec<SocketAddr>,
    reserve: Vec<OwnedFd>,
}

impl Watching {
    pub fn prepare(core: &mut Scheduler, cards: &[Card]) -> Result<Self> {
        let Some(watch) = core.watch.as_mut().filter(|_| cards.len() > 1) else { return Ok(Self::default()) };
        let reserve = watch.reserve(cards.len())?;
        if is_node_only(cards) || cards.iter().all(|card| card.placement.node == cards[0].placement.node) {
            return Ok(Self { reserve, ..Self::default() });
        }
        // It follows the user's choice of interfaces for whichever TL has one, in use or not.
        let has_choice = |entry: &&Entry| {
            entry.manifest.settings.iter().any(|setting| setting.name == tutti_net::IFACE.name)
        };
        let settings =
            registry::components().iter().find(has_choice).map(|entry| core.teams.config.settings(entry));
        let ours = match tutti_net::local_addresses(&Filter::from_settings(&settings.unwrap_or_default())) {
            Err(error) if error.status() == Status::NotSupported => Vec::new(),
            found => found?,
        };
        if watch.addresses.is_empty() {
            watch.listen(ours.iter().map(|address| address.scoped(address.ip, 0)))?;
        }
        Ok(Self { ours, doors: watch.addresses.clone(), reserve })
    }

    pub async fn meet(
        self,
        context: Context,
        greetings: &[Greeting],
        cards: &[Card],
        doors: &[Doors],
        rank: usize,
    ) -> Result<()> {
        let contact = |((greeting, Card { placement, watch, .. }), doors): ((&Greeting, &Card), &Doors)| {
            let doors = doors.as_deref().unwrap_or_default();
            let addresses = match placement.node == cards[rank].placement.node {
                true => vec![crate::watch::local_address(placement.pid, greeting.endpoint)],
                false => {
                    tutti_net::routes(&self.ours, doors, false).iter().map(SocketAddrArg::as_any).collect()
                }
            };
            let secret = *watch.as_ref().unwrap_or(&0);
            Contact { endpoint: greeting.endpoint, secret, description: placement.to_string(), addresses }
        };
        let is_node_only = is_node_only(cards);
        let members = greetings.iter().zip(cards).zip(doors);
        let watched = members
            .filter(|((_, card), _)| !is_node_only || card.placement.node == cards[rank].placement.node);
        let group: Vec<_> = watched.map(contact).collect();
        drop(self.reserve);
        context.with_if_open(|core| {
            core.watch.as_mut().filter(|_| cards.len() > 1).map(|watch| watch.meet(group))
        });
        poll_fn(|_| match context.with(|core| Ok(core.watch.as_ref().is_none_or(Watch::has_met))) {
            Ok(false) => Poll::Pending,
            outcome => Poll::Ready(outcome.map(drop)),
        })
        .await
    }
}
