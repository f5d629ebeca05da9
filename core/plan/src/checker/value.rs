//! The symbols that stand for data.

use std::ops::Range;

use tutti_component::Rank;

use super::flaw::{Flaw, ensure};

#[derive(Clone)]
pub(super) struct RankSet(Vec<u64>);

impl RankSet {
    pub(super) fn new(size: Rank) -> Self {
        Self(vec![0; size.div_ceil(64) as usize])
    }

    pub(super) fn contains(&self, rank: Rank) -> bool {
        self.0[rank as usize / 64] & (1 << (rank % 64)) != 0
    }

    pub(super) fn insert(&mut self, rank: Rank) {
        self.0[rank as usize / 64] |= 1 << (rank % 64);
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(ours, theirs)| *ours |= theirs);
    }

    fn len(&self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Value {
    /// What a rank contributed.
    Input { rank: Rank, block: u32 },
    /// An index into [`Reductions`].
    Reduced(u32),
}

struct Reduction {
    block: u32,
    ranks: RankSet,
    operands: Vec<Value>,
    /// Its ranks, if they are consecutive and were combined in rank order.
    run: Option<Range<Rank>>,
}

/// Every reduction made so far, on any rank.
pub(super) struct Reductions {
    size: Rank,
    made: Vec<Reduction>,
}

impl Reductions {
    pub(super) fn new(size: Rank) -> Self {
        Self { size, made: Vec::new() }
    }

    /// Reduces values of one block, of which no two hold the same rank's input.
    pub(super) fn combine(&mut self, operands: Vec<Value>) -> Result<Value, Flaw> {
        let block = self.block(operands[0]);
        let mut ranks = RankSet::new(self.size);
        for &operand in &operands {
            let other = self.block(operand);
            ensure!(other == block, Result, "reduces block {block} with block {other}");
            match operand {
                Value::Input { rank, .. } => ranks.insert(rank),
                Value::Reduced(index) => ranks.merge(&self.made[index as usize].ranks),
            }
        }
        let inputs: u32 = operands.iter().map(|&operand| self.inputs(operand)).sum();
        ensure!(inputs == ranks.len(), Result, "counts an input of block {block} twice");
        let extend = |left: Range<Rank>, &operand: &Value| {
            self.run(operand).filter(|right| right.start == left.end).map(|right| left.start..right.end)
        };
        let run = self.run(operands[0]).and_then(|first| operands[1..].iter().try_fold(first, extend));
        self.made.push(Reduction { block, ranks, operands, run });
        Ok(Value::Reduced(self.made.len() as u32 - 1))
    }

    pub(super) fn block(&self, value: Value) -> u32 {
        match value {
            Value::Input { block, .. } => block,
            Value::Reduced(index) => self.made[index as usize].block,
        }
    }

    /// How many ranks' inputs `value` holds.
    pub(super) fn inputs(&self, value: Value) -> u32 {
        match value {
            Value::Input { .. } => 1,
            Value::Reduced(index) => self.made[index as usize].ranks.len(),
        }
    }

    /// Whether `value` holds the inputs of ranks `0..count` and no others.
    pub(super) fn holds_first(&self, value: Value, count: u32) -> bool {
        match value {
            Value::Input { rank, .. } => rank == 0 && count == 1,
            Value::Reduced(index) => {
                let ranks = &self.made[index as usize].ranks;
                ranks.len() == count && (count == self.size || (0..count).all(|rank| ranks.contains(rank)))
            }
        }
    }

    /// The ranks in `value`, if they are consecutive and were combined in rank order.
    pub(super) fn run(&self, value: Value) -> Option<Range<Rank>> {
        match value {
            Value::Input { rank, .. } => Some(rank..rank + 1),
            Value::Reduced(index) => self.made[index as usize].run.clone(),
        }
    }

    /// Whether two values were computed alike, and so have the same bits.
    pub(super) fn alike(&self, a: Value, b: Value) -> bool {
        match (a, b) {
            (Value::Reduced(a), Value::Reduced(b)) if a != b => {
                let [a, b] = [a, b].map(|index| &self.made[index as usize].operands);
                a.len() == b.len() && a.iter().zip(b).all(|(&a, &b)| self.alike(a, b))
            }
            _ => a == b,
        }
    }

    pub(super) fn describe(&self, value: Value) -> String {
        match value {
            Value::Input { rank, block } => format!("block {block} of rank {rank}"),
            _ => format!("block {} reduced over {} ranks", self.block(value), self.inputs(value)),
        }
    }
}
