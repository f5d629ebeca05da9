//! Reduce-scatter and allgather, which mirror each other. A chunk is one piece of every block.
//!
//! A rail carries the blocks of the ranks that it serves, and those lie apart in the user's buffer.
//! Long ones cross the lowest rung where they lie, a *row* of one for each lane at a time. Short or
//! very many ones are first packed in the ladder's order, and cross it in one call.

use std::ops::Range;

use tutti_component::CollType::*;
use tutti_component::{Collective, Extent, Pipeline, Rank, Result, Side, Span, TeamShape};

use crate::chunks::{self, Chunks};
use crate::ladder::{Ladder, Rung};
use crate::local::Local;
use crate::stage::{Outline, Shares, Step, Turn, divides_last, extent, slice};

/// With the other stages, this many fit a graph.
const MOST_ROWS: usize = 60;
/// From this length on, a block costs more to copy than to send by itself.
const ROW_FROM: usize = 512;
/// The most scratch that one chunk usually takes.
const MOST_SCRATCH: usize = 4 << 20;

pub fn outline(call: &Collective<'_>, shape: &TeamShape, ladder: &Ladder, pipeline: Pipeline) -> Outline {
    let (ranks, lowest) = (shape.size as usize, &ladder.rungs[0]);
    let bytes = if call.kind == ReduceScatter { call.bytes * ranks } else { call.bytes };
    let has_rows = lowest.lanes > 1 && ladder.longest_lane <= MOST_ROWS && bytes >= ranks * ROW_FROM;
    let most = (MOST_SCRATCH * if has_rows { lowest.lanes } else { 1 }).max(ranks * ROW_FROM);
    let usual = chunks::usual(bytes, ladder.rails, shape.nodes as usize).min(most);
    let mut outline = Outline::new(Chunks::new(pipeline, bytes, usual));

    let rows = (0..ladder.longest_lane).filter(|_| has_rows).map(|row| (Step::Row(row), lowest.team));
    let levels = usize::from(has_rows)..ladder.top();
    if call.kind.reduces() {
        outline.then(ladder, (!has_rows).then_some(Step::Pack));
        outline.together(rows);
        outline.then(ladder, levels.map(Step::Up).chain([Step::Top]));
        outline.then(ladder, divides_last(call).then_some(Step::Divide));
        outline.then(ladder, [Step::Crew]);
    } else {
        outline.then(ladder, [Step::Crew, Step::Top].into_iter().chain(levels.rev().map(Step::Down)));
        outline.together(rows);
        outline.then(ladder, (!has_rows).then_some(Step::Unpack));
    }

    let (all, chunks) = (all_blocks(call), outline.chunks.count);
    let longest_piece = |len| chunks::part(0..len, chunks, 0, call.datatype.size()).len();
    let kept = &ladder.order[kept(ladder, has_rows)];
    outline.scratch = match all.extents {
        [] => kept.len() * longest_piece(bytes / ranks),
        extents => kept.iter().map(|&rank| longest_piece(extents[rank as usize].len)).sum(),
    };
    outline
}

fn all_blocks<'a>(call: &Collective<'a>) -> Side<'a> {
    if call.kind.reduces() { call.input } else { call.output }
}

/// The blocks that scratch has room for, as places in the ladder's order.
fn kept(ladder: &Ladder, has_rows: bool) -> Range<usize> {
    let lowest = &ladder.rungs[0];
    if has_rows { lowest.blocks_of(lowest.position) } else { lowest.blocks() }
}

/// One chunk's pieces, in the user's buffer and packed in the ladder's order.
struct Pieces<'a> {
    turn: &'a Turn<'a>,
    all: Side<'a>,
    /// The length of every block, unless they have extents.
    block: usize,
    /// This chunk's part of such a block.
    piece: Range<usize>,
    /// If they have extents, where each piece starts when packed, and where the last one ends.
    offsets: Vec<usize>,
    /// The place that `packed` starts with.
    first: usize,
    packed: Side<'static>,
}

impl<'a> Pieces<'a> {
    fn new(turn: &'a Turn<'a>, has_rows: bool) -> Self {
        let (all, order) = (all_blocks(&turn.call), &turn.ladder.order);
        let block = all.span.len() / order.len();
        let mut offsets = Vec::new();
        if !all.extents.is_empty() {
            offsets.resize(order.len() + 1, 0);
            for (place, &rank) in order.iter().enumerate() {
                offsets[place + 1] = offsets[place] + turn.piece(all.extents[rank as usize].len).len();
            }
        }
        let first = kept(turn.ladder, has_rows).start;
        Self { turn, all, block, piece: turn.piece(block), offsets, first, packed: turn.scratch }
    }

    /// Where the piece of `rank` lies in the user's buffer.
    fn of(&self, rank: Rank) -> Range<usize> {
        let (start, piece) = match self.all.extents.get(rank as usize) {
            Some(block) => (block.offset, self.turn.piece(block.len)),
            None => (rank as usize * self.block, self.piece.clone()),
        };
        start + piece.start..start + piece.end
    }

    /// Where the pieces at these places lie when all are packed.
    fn range(&self, places: Range<usize>) -> Range<usize> {
        let offset = |place: usize| self.offsets.get(place).copied().unwrap_or(place * self.piece.len());
        offset(places.start)..offset(places.end)
    }

    fn packed(&self, places: Range<usize>) -> Side<'static> {
        let (range, start) = (self.range(places), self.range(self.first..self.first).start);
        if range.is_empty() {
            Side::default()
        } else {
            slice(self.packed, range.start - start..range.end - start)
        }
    }

    /// The user's own memory, if the pieces lie packed in it already.
    fn as_they_lie(&self) -> Option<Side<'static>> {
        let ladder = self.turn.ladder;
        if self.offsets.is_empty() {
            return (ladder.is_in_order && self.turn.chunks == 1)
                .then(|| slice(self.all, 0..self.all.span.len()));
        }
        let mut pieces = ladder.order.iter().map(|&rank| self.of(rank)).filter(|piece| !piece.is_empty());
        let first = pieces.next()?;
        let end = pieces.try_fold(first.end, |end, piece| (piece.start == end).then_some(piece.end))?;
        Some(slice(self.all, first.start..end))
    }

    /// Each piece in the user's buffer, and packed.
    fn pairs(&self) -> impl Iterator<Item = (Span, Span)> {
        let pair = |(place, &rank)| (slice(self.all, self.of(rank)).span, self.packed(place..place + 1).span);
        self.turn.ladder.order.iter().enumerate().map(pair)
    }

    fn shares<'r>(
        &self,
        rung: &Rung,
        all: Side<'_>,
        own: Side<'static>,
        room: &'r mut Vec<Extent>,
    ) -> Shares<'r> {
        let start = self.range(rung.blocks()).start;
        room.extend((0..rung.size()).map(|member| extent(self.range(rung.blocks_of(member)), start)));
        Shares::packed(rung, all, room, own)
    }

    fn row<'r>(&self, row: usize, room: &'r mut Vec<Extent>) -> Shares<'r> {
        let Ladder { rungs, order, .. } = self.turn.ladder;
        let place = |member| rungs[0].blocks_of(member).nth(row);
        let piece = |member| place(member).map_or(0..0, |place| self.of(order[place]));
        room.extend((0..rungs[0].size()).map(|member| extent(piece(member), 0)));
        let own = place(rungs[0].position).map(|place| self.packed(place..place + 1));
        Shares::scattered(&rungs[0], self.all, room, own.unwrap_or_default())
    }
}

pub fn stage<'r>(
    turn: Turn<'_>,
    step: Step,
    has_rows: bool,
    local: &mut Local,
    room: &'r mut Vec<Extent>,
) -> Result<Option<Collective<'r>>> {
    let (call, ladder, crew) = (turn.call, turn.ladder, &turn.ladder.crew);
    let level = if let Step::Up(level) | Step::Down(level) = step { level } else { ladder.top() };
    let rung = ladder.rungs.get(level);
    if rung.is_none() && matches!(step, Step::Up(_) | Step::Top | Step::Down(_) | Step::Divide) {
        return Ok(None);
    }
    let (mut pieces, reduces) = (Pieces::new(&turn, has_rows), call.kind.reduces());
    let as_they_lie = if has_rows { None } else { pieces.as_they_lie() };
    // An output can stand in for scratch, but an input is only read.
    pieces.packed = as_they_lie.filter(|_| !reduces).unwrap_or(pieces.packed);
    let own_block = if reduces { call.output } else { call.input };
    let own_piece = slice(own_block, turn.piece(own_block.span.len()));
    // A rank that serves only itself has no use for the crew's stage.
    let carried = || if crew.size() == 1 { own_piece } else { pieces.packed(crew.blocks()) };

    let shares = match (step, rung) {
        (Step::Pack | Step::Unpack, _) if as_they_lie.is_some() => return Ok(None),
        (Step::Pack, _) => return local.copy(&call, pieces.pairs().map(|(user, packed)| (packed, user))),
        (Step::Unpack, _) => return local.copy(&call, pieces.pairs()),
        (Step::Divide, _) => return local.divide(&call, carried().span, ladder.order.len()),
        (Step::Crew, _) if crew.size() > 1 => {
            let all = if crew.position == 0 { carried() } else { Side::default() };
            let shares = pieces.shares(crew, all, own_piece, room);
            return Ok(if reduces { shares.scatter() } else { shares.gather(0) });
        }
        (Step::Row(row), _) => pieces.row(row, room),
        (Step::Top, Some(rail)) => pieces.shares(rail, pieces.packed(rail.blocks()), carried(), room),
        (Step::Up(_) | Step::Down(_), Some(rung)) => {
            let all = as_they_lie.filter(|_| level == 0).unwrap_or_else(|| pieces.packed(rung.blocks()));
            pieces.shares(rung, all, pieces.packed(rung.blocks_of(rung.position)), room)
        }
        _ => return Ok(None),
    };
    Ok(if reduces { shares.reduce(&call) } else { shares.spread() })
}
