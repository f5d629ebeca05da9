//! Running an algorithm backwards.
//!
//! An algorithm that brings each block to each rank once moves it down a tree. With its steps and
//! its messages reversed, the block moves up that tree. So a bcast gives a reduce, an allgather a
//! reduce-scatter, and a scatter a gather, and none can deadlock unless the original does.

use std::collections::HashSet;

use crate::builder::Builder;
use crate::{Place, Step};

impl Builder {
    /// Runs `spread` backwards, reducing wherever it sends.
    pub(crate) fn reduce_along(&mut self, spread: impl FnOnce(&mut Self)) {
        let steps = self.rehearse(spread);
        for (step, at_source) in steps.iter().zip(first_moves(&steps)).rev() {
            match step {
                Step::Receive { from, blocks } => self.send(*from, numbers(blocks)),
                Step::Send { to, blocks } => {
                    self.reduce(to.iter().copied(), numbers(blocks));
                    if at_source {
                        self.mark_final();
                    }
                }
                _ => {}
            }
        }
    }

    /// Runs `scatter` backwards, receiving wherever it sends.
    pub(crate) fn gather_along(&mut self, scatter: impl FnOnce(&mut Self)) {
        for step in self.rehearse(scatter).iter().rev() {
            match step {
                Step::Receive { from, blocks } => self.send(*from, numbers(blocks)),
                Step::Send { to, blocks } => to.iter().for_each(|&from| self.receive(from, numbers(blocks))),
                _ => {}
            }
        }
    }
}

fn numbers(places: &[Place]) -> impl Iterator<Item = u32> {
    places.iter().map(|place| place.block)
}

/// For each step, whether it moves blocks that this rank has neither sent nor received before.
fn first_moves(steps: &[Step]) -> Vec<bool> {
    let mut moved = HashSet::new();
    let is_first = |step: &Step| match step {
        Step::Send { blocks, .. } | Step::Receive { blocks, .. } => {
            numbers(blocks).filter(|&block| moved.insert(block)).count() == blocks.len()
        }
        _ => false,
    };
    steps.iter().map(is_first).collect()
}
