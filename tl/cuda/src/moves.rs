//! A collective as copies and reductions between the buffers of all ranks.

use tutti_component::{CollType, Rank, Result, Side, Span, bail};
use tutti_cuda::Job;

use crate::Scheme;

/// One rank's buffers, as the launching GPU sees them.
pub struct Buffers<'a> {
    pub input: Side<'a>,
    pub output: Side<'a>,
    pub in_place: bool,
}

/// The jobs that a rank launches: all of the work for `SingleKernel`, and else one job with its share.
pub fn jobs(
    kind: CollType,
    scheme: Scheme,
    root: Rank,
    rank: Rank,
    all: &[Buffers<'_>],
    empty: &Job,
) -> Result<Vec<Job>> {
    let mut list = List { empty, jobs: vec![empty.clone()] };
    let (size, is_alone) = (all.len() as Rank, scheme == Scheme::SingleKernel);
    let of = |rank: Rank| &all[rank as usize];
    let own_ranks = if is_alone { 0..size } else { rank..rank + 1 };
    // The part of a vector that falls to worker `index` of `workers`.
    let slice = |span: Span, index: Rank, workers: Rank| {
        let width = span.len().div_ceil(workers as usize).next_multiple_of(256);
        let start = (index as usize * width).min(span.len());
        if is_alone { span } else { span.slice(start, width.min(span.len() - start)) }
    };
    let inputs = || all.iter().map(|buffers| buffers.input.span);
    match kind {
        CollType::Allreduce | CollType::Reduce => {
            let wants = |owner: &Rank| kind == CollType::Allreduce || *owner == root;
            // In place, one shot would overwrite an input that the other ranks are still reading.
            if scheme == Scheme::OneShot
                && (kind == CollType::Reduce || all.iter().all(|rank| !rank.in_place))
            {
                list.add(inputs(), own_ranks.filter(wants).map(|owner| of(owner).output.span))?;
            } else {
                let outputs = (0..size).filter(wants).map(|owner| slice(of(owner).output.span, rank, size));
                list.add(inputs().map(|input| slice(input, rank, size)), outputs)?;
            }
        }
        CollType::Bcast if rank == root && !is_alone => {}
        CollType::Bcast if scheme == Scheme::OneShot => {
            list.add([of(root).input.span], [of(rank).output.span])?
        }
        CollType::Bcast => {
            let share = |span| slice(span, rank - Rank::from(rank > root), size - 1);
            list.add([share(of(root).input.span)], all.iter().map(|buffers| share(buffers.output.span)))?;
        }
        CollType::ReduceScatter | CollType::ReduceScatterv => {
            for owner in own_ranks {
                list.add(
                    all.iter().map(|buffers| buffers.input.block(owner, size)),
                    [of(owner).output.span],
                )?;
            }
        }
        CollType::Allgather | CollType::Allgatherv => {
            for owner in own_ranks {
                list.add(
                    [of(owner).input.span],
                    all.iter().map(|buffers| buffers.output.block(owner, size)),
                )?;
            }
        }
        _ => {
            for (to, step) in own_ranks.flat_map(|to| (0..size).map(move |step| (to, step))) {
                let from = (to + step) % size;
                let (sent, wanted) = (of(from).input.block(to, size), of(to).output.block(from, size));
                if sent.len() != wanted.len() {
                    let (sent, wanted) = (sent.len(), wanted.len());
                    bail!(
                        InvalidParam,
                        "mismatched counts: rank {from} sent {sent} bytes where rank {to} expects {wanted}"
                    );
                } else if from == to || !of(from).in_place && !of(to).in_place {
                    list.add([sent], [wanted])?;
                } else if (from < to) == (from + to).is_multiple_of(2) {
                    list.swap(
                        [sent, of(to).input.block(from, size)],
                        [wanted, of(from).output.block(to, size)],
                    )?;
                }
            }
        }
    }
    Ok(list.jobs)
}

struct List<'a> {
    empty: &'a Job,
    jobs: Vec<Job>,
}

impl List<'_> {
    fn add(
        &mut self,
        sources: impl IntoIterator<Item = Span>,
        targets: impl IntoIterator<Item = Span>,
    ) -> Result<()> {
        let sources = Vec::from_iter(sources);
        let targets: Vec<_> = targets.into_iter().filter(|&target| sources != [target]).collect();
        self.push(&sources, &targets, |job| job.push(&sources, &targets))
    }

    fn swap(&mut self, sources: [Span; 2], targets: [Span; 2]) -> Result<()> {
        self.push(&sources, &targets, |job| job.push_swap(sources, targets))
    }

    fn push(&mut self, sources: &[Span], targets: &[Span], push: impl Fn(&mut Job) -> bool) -> Result<()> {
        if let Some(odd) = sources.iter().chain(targets).find(|span| span.len() != sources[0].len()) {
            bail!(
                InvalidParam,
                "mismatched counts: a block has {} bytes on one rank and {} on another",
                sources[0].len(),
                odd.len()
            );
        }
        while !push(self.jobs.last_mut().expect("there is a job")) {
            self.jobs.push(self.empty.clone());
        }
        Ok(())
    }
}
