//! Alltoall. Every byte for another node has to cross, so all that can be saved is messages, and the
//! network's cost for blocks that stay in the node.

use tutti_component::CollType::*;
use tutti_component::{Collective, Extent, Pipeline, Rank, Result, Side, Span, TeamId};

use crate::chunks::{self, Chunks};
use crate::ladder::Ladder;
use crate::local::Local;
use crate::stage::{Outline, Step, Turn, slice};

/// The usual chunk on rails. Each needs twice as much scratch.
const CHUNK: usize = 2 << 20;

/// Blocks for the node and for other nodes, side by side.
pub fn split(team: TeamId, ladder: &Ladder) -> Outline {
    let mut outline = Outline::new(Chunks::ONE);
    outline.together([(Step::Whole, team), (Step::Down(0), ladder.rungs[0].team)]);
    outline
}

/// Each block goes first to the rank of this node that is on its receiver's rail. Nodes must be equal.
pub fn on_rails(call: &Collective<'_>, ladder: &Ladder, pipeline: Pipeline) -> Outline {
    let mut outline = Outline::new(Chunks::new(pipeline, call.bytes, CHUNK));
    outline.then(ladder, [Step::Pack, Step::Up(0), Step::Transpose, Step::Top, Step::Unpack]);
    let ranks = ladder.order.len();
    outline.scratch = 2 * ranks * chunks::part(0..call.bytes / ranks, outline.chunks.count, 0, 1).len();
    outline
}

pub fn stage<'r>(
    turn: Turn<'_>,
    step: Step,
    local: &mut Local,
    room: &'r mut Vec<Extent>,
) -> Result<Option<Collective<'r>>> {
    let (call, Ladder { order, rungs, .. }) = (turn.call, turn.ladder);
    let (ranks, neighbours) = (order.len(), &rungs[0].members);
    match step {
        Step::Whole => {
            let is_remote = |rank: &Rank| neighbours.binary_search(rank).is_err();
            let chosen = (0..ranks as Rank).map(|rank| Some(rank).filter(is_remote));
            return Ok(Some(with_blocks(&call, ranks, chosen, room)));
        }
        Step::Down(_) => {
            return Ok(Some(with_blocks(&call, ranks, neighbours.iter().copied().map(Some), room)));
        }
        _ => {}
    }

    let (block, nodes) = (call.bytes / ranks, ranks / neighbours.len());
    let piece = turn.piece(block);
    let bytes = ranks * piece.len();
    let (input, output) = (slice(turn.scratch, 0..bytes), slice(turn.scratch, bytes..2 * bytes));
    let packed = |side: Side<'_>, place: usize| side.span.slice(place * piece.len(), piece.len());
    let users = |side: Side<'_>, place: usize| -> Span {
        side.span.slice(order[place] as usize * block + piece.start, piece.len())
    };
    // The order is by lane and then node. A rail's alltoall needs it by node and then lane.
    let by_node = (0..nodes).flat_map(|node| (node..ranks).step_by(nodes)).enumerate();
    match step {
        _ if bytes == 0 => Ok(None),
        Step::Pack => {
            local.copy(&call, (0..ranks).map(|place| (packed(input, place), users(call.input, place))))
        }
        Step::Transpose => {
            local.copy(&call, by_node.map(|(to, from)| (packed(input, to), packed(output, from))))
        }
        Step::Unpack => {
            local.copy(&call, by_node.map(|(from, to)| (users(call.output, to), packed(output, from))))
        }
        _ => Ok(Some(Collective { bytes, input, output, ..Collective::new(Alltoall) })),
    }
}

/// An alltoallv of the call's blocks for the chosen ranks, with an empty one for each `None`.
fn with_blocks<'r>(
    call: &Collective<'_>,
    ranks: usize,
    chosen: impl Iterator<Item = Option<Rank>> + Clone,
    room: &'r mut Vec<Extent>,
) -> Collective<'r> {
    let len = call.bytes / ranks;
    for side in [call.input, call.output] {
        let even = |rank: Rank| Extent { offset: rank as usize * len, len };
        let block = |rank: Rank| side.extents.get(rank as usize).copied().unwrap_or(even(rank));
        room.extend(chosen.clone().map(|rank| rank.map(block).unwrap_or_default()));
    }
    let (sent, received) = room.split_at(room.len() / 2);
    Collective {
        input: Side { span: call.input.span, memory: call.input.memory, extents: sent },
        output: Side { span: call.output.span, memory: call.output.memory, extents: received },
        in_place: call.in_place,
        ..Collective::new(Alltoallv)
    }
}
