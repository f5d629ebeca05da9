//! Checks and times one case.

use std::time::Instant;

use anyhow::{Context, Result};
use tutti::{InPlace, ReduceOp, Team};
use tutti_component::CollType;

use super::layout::{self, Block, Layout};
use super::number::Runs;
use super::pattern::Pattern;
use super::{Case, Flags, Row, Trial};

const PAGE: usize = 4096;

/// Memory that starts on a page, as a user's large buffers do.
struct Buffer(Vec<u8>);

impl Buffer {
    fn new(len: usize) -> Result<Self> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len + PAGE).with_context(|| format!("cannot allocate {len} bytes"))?;
        bytes.resize(len + PAGE, 0);
        Ok(Self(bytes))
    }

    fn first(&mut self, len: usize) -> &mut [u8] {
        let start = self.0.as_ptr().addr().wrapping_neg() % PAGE;
        &mut self.0[start..][..len]
    }
}

/// One rank's means of measuring.
pub struct Bench<'a> {
    team: &'a Team,
    flags: &'a Flags,
    input: Buffer,
    output: Buffer,
    /// Counts the fills, each of which shifts the pattern so that data left by another is wrong.
    fills: usize,
}

impl<'a> Bench<'a> {
    /// The bytes of input and of output that this rank needs for `cases`.
    pub fn room(team: &Team, cases: &[Case]) -> [usize; 2] {
        cases.iter().fold([0; 2], |[input, output], case| {
            let (layout, block) = (Layout::new(case, team.rank(), team.size()), block_bytes(case));
            [input.max(layout.input.len() * block), output.max(layout.blocks_in_place() * block)]
        })
    }

    pub fn new(team: &'a Team, flags: &'a Flags, [input, output]: [usize; 2]) -> Result<Self> {
        Ok(Self { team, flags, input: Buffer::new(input)?, output: Buffer::new(output)?, fills: 0 })
    }

    pub fn measure(&mut self, case: Case) -> Result<Row> {
        let pattern = Pattern::new(case.number, case.op, self.team.size());
        // A broadcast has one buffer, so both of its trials are in place.
        let trials =
            [self.trial(&case, &pattern, case.kind == CollType::Bcast)?, self.trial(&case, &pattern, true)?];
        Ok(Row { case, bytes: block_bytes(&case) * layout::blocks(case.kind, self.team.size()), trials })
    }

    fn trial(&mut self, case: &Case, pattern: &Pattern, in_place: bool) -> Result<Trial> {
        let (team, flags, block) = (self.team, self.flags, block_bytes(case));
        let layout = Layout::new(case, team.rank(), team.size());
        let counts = vec![case.count; team.size()];
        let input = self.input.first(layout.input.len() * block);
        let output =
            self.output.first(block * if in_place { layout.blocks_in_place() } else { layout.output.len() });
        let (input_at, output_at) = if in_place { (layout.input_at, layout.output_at) } else { (0, 0) };
        let run = |input: &[u8], output: &mut [u8], times| {
            (case.number.run)(
                &Runs { team, case, counts: &counts, times },
                (!in_place).then_some(input),
                output,
            )
        };

        let mut wrong = [0];
        for round in 0..flags.check.max(1) {
            self.fills += 1;
            let places = |blocks: &[Block], at: usize| -> Vec<_> {
                let place = |(position, &Block { source, index }): (usize, &Block)| {
                    (position * block..(position + 1) * block, source, index * case.count + self.fills)
                };
                (at..).zip(blocks).map(place).collect()
            };
            let (inputs, outputs) = (places(&layout.input, input_at), places(&layout.output, output_at));
            for (range, source, first) in outputs.iter().cloned() {
                pattern.spoil(&mut output[range], source, first);
            }
            for (range, source, first) in inputs {
                pattern.fill(if in_place { &mut output[range] } else { &mut input[range] }, source, first);
            }
            if round < flags.check {
                run(input, output, 1)?;
                for (range, source, first) in outputs {
                    wrong[0] += pattern.count_wrong(&output[range], source, first);
                }
            }
        }

        run(input, output, flags.warmup_iters)?;
        team.barrier().run()?;
        let began = Instant::now();
        run(input, output, flags.iters)?;
        let mut seconds = [began.elapsed().as_secs_f64() / f64::from(flags.iters)];
        team.allreduce(InPlace, &mut seconds, ReduceOp::Avg).run()?;

        // Gathered and added here, so that a broken reduction cannot hide its own errors.
        let mut wrong_by_rank = vec![0; team.size()];
        team.allgather(wrong, &mut wrong_by_rank).run()?;
        let is_checked = flags.check > 0 && !case.kind.is_signal();
        Ok(Trial {
            seconds: seconds[0],
            wrong: is_checked.then(|| wrong_by_rank.iter().sum::<u64>().max(wrong[0])),
        })
    }
}

fn block_bytes(case: &Case) -> usize {
    case.count * case.number.scalar.size()
}
