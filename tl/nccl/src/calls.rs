//! A collective as calls of NCCL.

use std::hash::BuildHasher;
use std::mem::discriminant;

use rustc_hash::FxBuildHasher;
use tutti_component::CollType::*;
use tutti_component::{Collective, Rank, ReduceOp, Result, Scalar, Span, bail};

use crate::nccl::{Arithmetic, Operation};

fn arithmetic(call: &Collective<'_>) -> Option<Arithmetic> {
    let op = [ReduceOp::Sum, ReduceOp::Prod, ReduceOp::Max, ReduceOp::Min, ReduceOp::Avg]
        .iter()
        .position(|&op| op == call.op)?;
    let is_sum = matches!(call.op, ReduceOp::Sum | ReduceOp::Avg);
    let scalar = match call.datatype.scalar()? {
        Scalar::Float32Complex if is_sum => Scalar::Float32,
        Scalar::Float64Complex if is_sum => Scalar::Float64,
        scalar => scalar,
    };
    let in_nccls_order = {
        use Scalar::*;
        [Int8, Uint8, Int32, Uint32, Int64, Uint64, Float16, Float32, Float64, Bfloat16]
    };
    let datatype = in_nccls_order.iter().position(|&known| known == scalar)?;
    Some(Arithmetic { datatype: datatype as i32, op: op as i32, size: scalar.size() })
}

pub fn operations(call: &Collective<'_>, rank: Rank, size: Rank) -> Result<Vec<Operation>> {
    let (input, output, root) = (call.input.span, call.output.span, call.root);
    if call.kind.reduces() {
        let Some(how) = arithmetic(call) else {
            bail!(NotSupported, "NCCL has no {} of {}", call.op, call.datatype)
        };
        if [input, output].iter().any(|span| !span.is_empty() && !span.address().is_multiple_of(how.size)) {
            bail!(NotSupported, "NCCL needs elements to be aligned");
        }
        return Ok(match call.kind {
            Allreduce => vec![Operation::AllReduce { input, output, how }],
            Reduce => vec![Operation::Reduce { input, output, how, root }],
            ReduceScatter => vec![Operation::ReduceScatter { input, output, how }],
            _ => (0..size)
                .map(|root| {
                    (root, call.input.block(root, size), if root == rank { output } else { Span::EMPTY })
                })
                .filter(|(_, input, _)| !input.is_empty())
                .map(|(root, input, output)| Operation::Reduce { input, output, how, root })
                .collect(),
        });
    }
    // What this rank sends to a peer, and what it receives from it.
    let exchange = |peer: Rank| match call.kind {
        Allgatherv => (input, call.output.block(peer, size)),
        Gather | Gatherv if rank == root => {
            (if peer == root { input } else { Span::EMPTY }, call.output.block(peer, size))
        }
        Scatter | Scatterv if rank == root => {
            (call.input.block(peer, size), if peer == root { output } else { Span::EMPTY })
        }
        Gather | Gatherv | Scatter | Scatterv if peer != root => (Span::EMPTY, Span::EMPTY),
        Gather | Gatherv | Scatter | Scatterv => (input, output),
        _ => (call.input.block(peer, size), call.output.block(peer, size)),
    };
    match call.kind {
        Bcast => return Ok(vec![Operation::Broadcast { buffer: output, root }]),
        Allgather => return Ok(vec![Operation::AllGather { input, output }]),
        Alltoall | Alltoallv if call.in_place && !input.is_empty() => {
            bail!(NotSupported, "NCCL has no {} in place", call.kind)
        }
        _ => {}
    }
    let mut operations = Vec::new();
    for (peer, (sent, wanted)) in (0..size).map(|peer| (peer, exchange(peer))) {
        if peer != rank || sent != wanted {
            operations.extend((!sent.is_empty()).then_some(Operation::Send { block: sent, to: peer }));
            operations
                .extend((!wanted.is_empty()).then_some(Operation::Receive { block: wanted, from: peer }));
        }
    }
    Ok(operations)
}

/// What NCCL's choice of algorithm and peers goes by. A call of a new shape may have to connect first.
pub fn shape(operations: &[Operation]) -> u64 {
    let describe = |operation: &Operation| {
        let (span, peer, how) = match *operation {
            Operation::AllReduce { input, how, .. } | Operation::ReduceScatter { input, how, .. } => {
                (input, 0, Some(how))
            }
            Operation::Reduce { input, how, root, .. } => (input, root, Some(how)),
            Operation::AllGather { input, .. } => (input, 0, None),
            Operation::Broadcast { buffer, root } => (buffer, root, None),
            Operation::Send { block, to: peer } | Operation::Receive { block, from: peer } => {
                (block, peer, None)
            }
        };
        FxBuildHasher.hash_one((
            discriminant(operation),
            span.len().leading_zeros(),
            peer,
            how.map(|how| (how.datatype, how.op)),
        ))
    };
    operations.iter().map(describe).fold(0, u64::wrapping_add)
}

/// What this rank sends less what it receives, as digests. Over a team whose counts agree, these sum to 0.
pub fn balance(operations: &[Operation], rank: Rank) -> u64 {
    let digest = |from: Rank, to: Rank, block: Span| {
        let scramble = |bits: u64, word: u64| {
            let bits = (bits ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            bits ^ bits >> 29
        };
        [from.into(), to.into(), block.len() as u64, 0].into_iter().fold(1, scramble)
    };
    let amount = |operation: &Operation| match *operation {
        Operation::Send { block, to } => digest(rank, to, block),
        Operation::Receive { block, from } => digest(from, rank, block).wrapping_neg(),
        _ => 0,
    };
    operations.iter().map(amount).fold(0, u64::wrapping_add)
}
