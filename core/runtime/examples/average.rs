//! Averages a vector over all ranks, first blocking and then beside other work.
//!
//! `cargo build -p tutti-ccl --example average && cargo run -- run -n 4 target/debug/examples/average`

use tutti::{InPlace, ReduceOp};

fn main() -> tutti::Result<()> {
    let team = tutti::world()?;
    let gradient = vec![team.rank() as f32; 1024];

    let mut mean = vec![0.0; gradient.len()];
    team.allreduce(&gradient, &mut mean, ReduceOp::Avg).run()?;

    // The request owns `gradient` until the collective ends, so nothing can touch it meanwhile.
    let request = team.allreduce(InPlace, gradient, ReduceOp::Max).start()?;
    let norm = mean.iter().map(|x| x * x).sum::<f32>().sqrt();
    let (_, largest) = request.wait()?;

    println!(
        "rank {} of {}: mean {}, norm {norm}, largest {}",
        team.rank(),
        team.size(),
        mean[0],
        largest[0]
    );
    Ok(())
}
