//! Allreduce, reduce, bcast and barrier: each rung up narrows the vector to one lane's slice, the
//! rail works on that slice, and each rung down widens it again.

use std::ops::Range;

use tutti_component::CollType::*;
use tutti_component::{Collective, Extent, Pipeline, Rank, Result, Side, TeamShape};

use crate::chunks::{self, Chunks};
use crate::ladder::{Ladder, Rung};
use crate::local::Local;
use crate::stage::{self, Outline, Shares, Step, Turn, extent, slice};

pub fn outline(call: &Collective<'_>, shape: &TeamShape, ladder: &Ladder, pipeline: Pipeline) -> Outline {
    let usual = chunks::usual(call.bytes, ladder.rails, shape.nodes as usize);
    let mut outline = Outline::new(Chunks::new(pipeline, call.bytes, usual));
    outline.then(ladder, (0..ladder.top()).map(Step::Up).chain([Step::Top]));
    outline.then(ladder, stage::divides_last(call).then_some(Step::Divide));
    outline.then(ladder, (0..ladder.top()).rev().map(Step::Down));
    if lacks_output(call, ladder) {
        let (rung, element) = (&ladder.rungs[0], call.datatype.size());
        let longest = chunks::part(0..call.bytes, outline.chunks.count, 0, element);
        // A shorter chunk may round its slices up further.
        let slice = longest.len().div_ceil(rung.lanes) + element.max(64);
        outline.scratch = if ladder.rungs.len() > 1 { slice } else { 0 };
    }
    outline
}

fn lacks_output(call: &Collective<'_>, ladder: &Ladder) -> bool {
    call.kind == Reduce && call.root != ladder.rank
}

fn share(rung: &Rung, member: usize, whole: Range<usize>, element: usize) -> Range<usize> {
    match rung.lane_of(member) {
        Some(_) if rung.lanes == 1 => whole,
        Some(lane) => chunks::part(whole, rung.lanes, lane, element),
        None => whole.start..whole.start,
    }
}

impl Turn<'_> {
    /// The part of the vector that this rank's rung at `level` works on.
    fn range(&self, level: usize) -> Range<usize> {
        let element = self.call.datatype.size();
        let narrow = |range, rung: &Rung| share(rung, rung.position, range, element);
        self.ladder.rungs[..level].iter().fold(self.piece(self.call.bytes), narrow)
    }

    /// Where this rank keeps that part. A rank with no output has room only for its own lane.
    fn held(&self, level: usize) -> Side<'static> {
        let range = self.range(level);
        match lacks_output(&self.call, self.ladder) {
            false => slice(self.call.output, range),
            true if level == 0 => Side::default(),
            true => {
                let start = self.range(1).start;
                slice(self.scratch, range.start - start..range.end - start)
            }
        }
    }

    fn shares<'r>(&self, level: usize, all: Side<'_>, room: &'r mut Vec<Extent>) -> Shares<'r> {
        let (rung, whole, element) =
            (&self.ladder.rungs[level], self.range(level), self.call.datatype.size());
        let of = |member| extent(share(rung, member, whole.clone(), element), whole.start);
        room.extend((0..rung.size()).map(of));
        Shares::packed(rung, all, room, self.held(level + 1))
    }
}

pub fn stage<'r>(
    turn: Turn<'_>,
    step: Step,
    local: &mut Local,
    room: &'r mut Vec<Extent>,
) -> Result<Option<Collective<'r>>> {
    let (call, ladder) = (turn.call, turn.ladder);
    let level = if let Step::Up(level) | Step::Down(level) = step { level } else { ladder.top() };
    let Some(rung) = ladder.rungs.get(level) else { return Ok(None) };
    if call.kind == Barrier {
        let kind = match step {
            Step::Up(_) => Fanin,
            Step::Down(_) => Fanout,
            _ => Barrier,
        };
        return Ok((rung.size() > 1).then_some(Collective::new(kind)));
    }
    let (held, bytes) = (turn.held(level), turn.range(level).len());
    let root = if call.kind.is_rooted() { ladder.toward(call.root, level) } else { None };
    let has_result = root.is_none_or(|root| root == rung.position as Rank);
    Ok(match (step, call.kind, root) {
        _ if bytes == 0 => None,
        // The groups around the root need all of its data anyway, so they get it first.
        (Step::Up(_) | Step::Top, Bcast, _) => {
            root.filter(|_| rung.size() > 1).map(|root| stage::bcast(held, root))
        }
        (Step::Up(0), ..) => turn.shares(0, slice(call.input, turn.range(0)), room).reduce(&call),
        (Step::Up(_), ..) => turn.shares(level, held, room).reduce(&call),
        (Step::Top, kind, _) => Some(Collective {
            bytes,
            root: root.unwrap_or(0),
            input: held,
            output: if has_result { held } else { Side::default() },
            in_place: has_result,
            ..stage::reduction(kind, &call)
        }),
        (Step::Divide, ..) if has_result => local.divide(&call, held.span, ladder.order.len())?,
        (Step::Down(_), Allreduce | Bcast, None) => turn.shares(level, held, room).spread(),
        (Step::Down(_), Reduce, Some(root)) if rung.lanes > 1 || root > 0 => {
            turn.shares(level, held, room).gather(root)
        }
        _ => None,
    })
}
