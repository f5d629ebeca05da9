//! Recursive exchange at a mixed radix: UCC's k-nomial allreduce, allgather, reduce-scatter and
//! barrier, and nearest-first halving.
//!
//! Members are numbered with one digit a round, and in each round those that differ only in that
//! digit exchange. Where the team's size has a prime factor above the radix, a few ranks are
//! guests: the rank before each is its host, and acts for both.

use std::ops::Range;

use tutti_component::Rank;

use super::pat;
use crate::Params;
use crate::builder::Builder;

/// Whole vectors, in the fewest rounds.
pub(crate) fn allreduce(plan: &mut Builder) {
    let butterfly = Butterfly::knomial(plan.team);
    butterfly.reduce_with_guests(plan, 0..1, 0..1, |plan| {
        for &round in &butterfly.rounds {
            let peers = butterfly.peers(round).map(|peer| butterfly.ranks_of(peer).start);
            plan.multicast(peers.clone(), [0]);
            plan.reduce(peers, [0]);
        }
        plan.mark_final();
    });
}

pub(crate) fn scatter_reduce_allgather(plan: &mut Builder) {
    let butterfly = Butterfly::knomial(plan.team);
    let blocks = 0..butterfly.members;
    let allgather = |plan: &mut Builder| butterfly.spread(plan, |member| member..member + 1);
    plan.cut_into(blocks.end);
    butterfly.reduce_with_guests(plan, blocks.clone(), blocks, |plan| {
        plan.reduce_along(allgather);
        allgather(plan);
    });
}

pub(crate) fn reduce_scatter(plan: &mut Builder) {
    let butterfly = Butterfly::knomial(plan.team);
    let pair = butterfly.ranks_of(butterfly.me);
    butterfly.reduce_with_guests(plan, 0..plan.team.size, pair.start + 1..pair.end, |plan| {
        plan.reduce_along(|plan| butterfly.spread(plan, |member| butterfly.ranks_of(member)));
    });
}

pub(crate) fn allgather(plan: &mut Builder) {
    let team = plan.team;
    let butterfly = Butterfly::knomial(team);
    let all_but = |guest| (0..team.size).filter(move |&block| block != guest);
    if butterfly.guests > 0 {
        plan.bundle(team.size - 1);
    }
    if let Some(host) = butterfly.host() {
        plan.send(host, [team.rank]);
        return plan.receive(host, all_but(team.rank));
    }
    butterfly.guest().into_iter().for_each(|guest| plan.receive(guest, [guest]));
    butterfly.spread(plan, |member| butterfly.ranks_of(member));
    butterfly.guest().into_iter().for_each(|guest| plan.send(guest, all_but(guest)));
}

/// The largest messages go to the nearest ranks, which are the likeliest to share a host.
pub(crate) fn halving_allgather(plan: &mut Builder) {
    match Butterfly::nearest_last(plan.team) {
        Some(butterfly) => butterfly.spread(plan, |member| member..member + 1),
        None => pat::sparbit(plan),
    }
}

pub(crate) fn halving_reduce_scatter(plan: &mut Builder) {
    plan.reduce_along(halving_allgather);
}

pub(crate) fn halving_allreduce(plan: &mut Builder) {
    plan.cut_into(plan.team.size);
    halving_reduce_scatter(plan);
    halving_allgather(plan);
}

/// One digit of the members' numbers.
#[derive(Clone, Copy)]
struct Round {
    stride: u32,
    radix: u32,
}

/// Rounds that number exactly `members`, each with the first of `radices` that fits.
fn rounds(members: u32, radices: impl Iterator<Item = u32> + Clone) -> Option<Vec<Round>> {
    let (mut rounds, mut stride) = (Vec::new(), 1);
    while stride < members {
        let radix = radices.clone().find(|&radix| (members / stride).is_multiple_of(radix))?;
        rounds.push(Round { stride, radix });
        stride *= radix;
    }
    Some(rounds)
}

struct Butterfly {
    rank: Rank,
    /// The member that this rank is, or is the guest of.
    me: u32,
    members: u32,
    /// The first this many members have a guest.
    guests: u32,
    /// In the order of an allgather.
    rounds: Vec<Round>,
}

impl Butterfly {
    /// As many members as the radix allows, which is more than half the team.
    fn knomial(team: Params) -> Self {
        let (members, rounds) = (2..=team.size)
            .rev()
            .find_map(|members| Some((members, rounds(members, (2..=team.radix.min(members)).rev())?)))
            .unwrap_or((1, Vec::new()));
        let guests = team.size - members;
        let me = team.rank - guests.min(team.rank.div_ceil(2));
        Self { rank: team.rank, me, members, guests, rounds }
    }

    /// The whole team with its farthest peers first, if its size has only small prime factors.
    fn nearest_last(team: Params) -> Option<Self> {
        let mut rounds = rounds(team.size, [2, 3, 5, 7].into_iter())?;
        rounds.reverse();
        Some(Self { rank: team.rank, me: team.rank, members: team.size, guests: 0, rounds })
    }

    /// A member's own rank, and then its guest's if it has one.
    fn ranks_of(&self, member: u32) -> Range<Rank> {
        let first = |member: u32| member + member.min(self.guests);
        first(member)..first(member + 1)
    }

    fn host(&self) -> Option<Rank> {
        self.ranks_of(self.me).next().filter(|&host| host != self.rank)
    }

    fn guest(&self) -> Option<Rank> {
        self.ranks_of(self.me).nth(1)
    }

    /// The members that this one exchanges with in `round`, starting from the next.
    fn peers(&self, Round { stride, radix }: Round) -> impl DoubleEndedIterator<Item = u32> + Clone + use<> {
        let digit = self.me / stride % radix;
        let first = self.me - digit * stride;
        (1..radix).map(move |step| first + (digit + step) % radix * stride)
    }

    /// An allgather among the members, each of which starts with `blocks_of` itself.
    fn spread(&self, plan: &mut Builder, blocks_of: impl Fn(u32) -> Range<u32>) {
        plan.bundle(self.rounds.last().map_or(1, |last| self.members / last.radix));
        let mut heard = vec![self.me];
        for &round in &self.rounds {
            let ranks = self.peers(round).map(|peer| self.ranks_of(peer).start);
            plan.multicast(ranks, heard.iter().copied().flat_map(&blocks_of));
            let before = heard.clone();
            for peer in self.peers(round).rev() {
                let theirs = before.iter().map(|member| member + peer - self.me);
                plan.receive(self.ranks_of(peer).start, theirs.clone().flat_map(&blocks_of));
                heard.extend(theirs);
            }
            heard.sort_unstable();
        }
    }

    /// Runs a reduction among the members. A guest first hands in `inputs` and then gets `results`.
    fn reduce_with_guests(
        &self,
        plan: &mut Builder,
        inputs: Range<u32>,
        results: Range<u32>,
        among_members: impl FnOnce(&mut Builder),
    ) {
        if self.guests > 0 {
            plan.bundle(inputs.len() as u32);
        }
        if let Some(host) = self.host() {
            plan.send(host, inputs);
            return plan.receive(host, results);
        }
        plan.reduce(self.guest(), inputs);
        among_members(plan);
        plan.multicast(self.guest(), results);
    }
}
