//! The notation that algorithms are written in.

use tutti_component::Rank;

use crate::{Place, Plan, Source, Step, Storage};

/// All that a plan depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Params {
    /// The rank whose steps are wanted.
    pub rank: Rank,
    /// The number of ranks.
    pub size: Rank,
    /// The root, or 0.
    pub root: Rank,
    /// The fan-out of algorithms that have one, at least 2.
    pub radix: u32,
    /// Whether this rank works in place. Ranks may differ, so it never changes the messages.
    pub in_place: bool,
}

/// Block `block` of the input.
pub(crate) fn input(block: u32) -> Place {
    Place { storage: Storage::Input, block }
}

/// Block `block` of the output.
pub(crate) fn output(block: u32) -> Place {
    Place { storage: Storage::Output, block }
}

/// Collects one rank's steps.
pub struct Builder {
    pub(crate) params: Params,
    plan: Plan,
}

impl Builder {
    pub(crate) fn new(params: Params) -> Self {
        Self { params, plan: Plan { steps: Vec::new(), blocks: 1, bundle: 1, scratch: 0 } }
    }

    pub(crate) fn finish(self) -> Plan {
        self.plan
    }

    /// Cuts the vector of an allreduce, reduce or bcast into `blocks` blocks.
    pub(crate) fn cut_into(&mut self, blocks: u32) {
        self.plan.blocks = blocks;
    }

    /// Block `block`, kept in scratch slot `slot`.
    pub(crate) fn scratch(&mut self, slot: u32, block: u32) -> Place {
        self.plan.scratch = self.plan.scratch.max(slot + 1);
        Place { storage: Storage::Scratch(slot), block }
    }

    pub(crate) fn is_root(&self) -> bool {
        self.params.rank == self.params.root
    }

    /// Every other rank, starting from the next, so that no rank is everyone's first.
    pub(crate) fn others(&self) -> impl DoubleEndedIterator<Item = Rank> + use<> {
        let Params { rank, size, .. } = self.params;
        (1..size).map(move |distance| (rank + distance) % size)
    }

    pub(crate) fn send(&mut self, to: Rank, blocks: impl IntoIterator<Item = Place>) {
        self.multicast([to], blocks);
    }

    /// Sends `blocks` to each rank in `to`, if there is any.
    pub(crate) fn multicast(
        &mut self,
        to: impl IntoIterator<Item = Rank>,
        blocks: impl IntoIterator<Item = Place>,
    ) {
        let to = Vec::from_iter(to);
        if !to.is_empty() {
            self.plan.steps.push(Step::Send { to, blocks: Vec::from_iter(blocks) });
        }
    }

    pub(crate) fn receive(&mut self, from: Rank, blocks: impl IntoIterator<Item = Place>) {
        self.plan.steps.push(Step::Receive { from, blocks: Vec::from_iter(blocks) });
    }

    /// Copies this rank's own block from the input to the output, unless they are one memory.
    pub(crate) fn keep_own_block(&mut self) {
        let Params { rank, in_place, .. } = self.params;
        if !in_place {
            self.plan.steps.push(Step::Copy { dst: vec![output(rank)], src: vec![input(rank)] });
        }
    }

    /// Reduces `own` with the next message from every other rank, in rank order.
    pub(crate) fn reduce_all(&mut self, dst: Place, own: Place) {
        let Params { rank, size, in_place, .. } = self.params;
        let source = |from| if from == rank { Source::Local(vec![own]) } else { Source::Arriving(from) };
        if size > 1 {
            let sources = (0..size).map(source).collect();
            self.plan.steps.push(Step::Reduce { dst: vec![dst], sources, is_final: true });
        } else if !in_place {
            self.plan.steps.push(Step::Copy { dst: vec![dst], src: vec![own] });
        }
    }
}
