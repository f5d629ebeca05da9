//! Peers that stall, leave or die while UCX is moving data.

use std::path::Path;
use std::process::{self, Command};
use std::sync::Barrier;
use std::time::Duration;
use std::{env, fs, io, thread};

use tutti::{Builder, InPlace, ReduceOp, Team};

/// More than a socket, a shared-memory queue or a window holds.
const LONG: usize = 3 << 20;
const POISON: u32 = u32::MAX;
const SEAT: &str = "TUTTI_TEST_SEAT";

fn block(rank: usize, len: usize) -> Vec<u32> {
    (0..len as u32).map(|index| index * 4 + rank as u32).collect()
}

fn gathered(ranks: usize, len: usize) -> Vec<u32> {
    (0..ranks).flat_map(|rank| block(rank, len)).collect()
}

/// Rank 1 stalls at various depths into two calls. Rank 0 gives up one, and reuses its memory.
pub fn a_failed_call_gets_its_memory_back() {
    let (turn, len) = (Barrier::new(2), LONG / 2);
    let expected = gathered(2, len);
    let test = |world: Team| {
        for polls in [0, 1, 2, 3, 5, 8] {
            let (doomed, spared) = (world.subset(&[0, 1])?, world.subset(&[0, 1])?);
            world.barrier().run()?;
            let start = |team: &Team| team.allgather(block(world.rank(), len), vec![0; 2 * len]).start();
            let (mut doomed, mut spared) = (start(&doomed)?, start(&spared)?);
            // In lockstep, so that each depth is reached on a loaded machine too.
            for rank in [0, 1].repeat(polls) {
                if rank == world.rank() {
                    _ = (doomed.test()?, spared.test()?);
                }
                turn.wait();
            }
            if world.rank() == 0 {
                let (mut input, mut output) = doomed.cancel();
                input.fill(POISON);
                output.fill(POISON);
                turn.wait();
                assert!(spared.wait()?.1 == expected, "another call was harmed after {polls} polls");
                world.barrier().run()?;
                assert!(output.iter().all(|&word| word == POISON), "it was written after {polls} polls");
            } else {
                turn.wait();
                assert!(spared.wait()?.1 == expected, "another call was harmed after {polls} polls");
                world.barrier().run()?;
                let is_complete = doomed.test() == Ok(true);
                let (_, output) = doomed.cancel();
                assert!(!output.contains(&POISON), "it was read after {polls} polls");
                assert!(!is_complete || output == expected);
            }
        }
        world.barrier().run()
    };
    tutti::threads(2, test).unwrap();
}

/// Runs the calling test again in `size` processes, and gives each of those its team.
fn processes(size: usize) -> Option<Team> {
    let Ok(seat) = env::var(SEAT) else {
        let directory = tempfile::tempdir().unwrap();
        let spawn = |rank| {
            let seat = format!("{rank}:{}", directory.path().display());
            Command::new(env::current_exe().unwrap()).env(SEAT, seat).spawn().unwrap()
        };
        let statuses: Vec<_> =
            Vec::from_iter((0..size).map(spawn)).iter_mut().map(|c| c.wait().unwrap()).collect();
        assert!(statuses.iter().all(|status| status.success()), "{statuses:?}");
        return None;
    };
    let (rank, directory) = seat.split_once(':').unwrap();
    let (rank, mut round) = (rank.parse().unwrap(), 0);
    let allgather = |ours: &[u8]| -> io::Result<Vec<u8>> {
        round += 1;
        let file = |rank: usize| Path::new(directory).join(format!("{round}.{rank}"));
        fs::write(file(rank), ours)?;
        let is_whole = |rank| fs::metadata(file(rank)).is_ok_and(|file| file.len() == ours.len() as u64);
        while !(0..size).all(is_whole) {
            thread::sleep(Duration::from_millis(1));
        }
        Ok((0..size).map(|rank| fs::read(file(rank))).collect::<io::Result<Vec<_>>>()?.concat())
    };
    Some(Builder::new().join(rank, size, allgather).unwrap())
}

/// Each rank in turn sends its first and last message, and exits without destroying anything.
pub fn a_rank_may_exit_as_its_call_ends() {
    let lens = [1, 5000, LONG];
    let Some(world) = processes(1 + lens.len()) else { return };
    for (sender, len) in (1..).zip(lens).filter(|&(sender, _)| [0, sender].contains(&world.rank())) {
        let team = world.subset(&[sender, 0]).unwrap();
        let mut data = if world.rank() == 0 { vec![0; len] } else { block(sender, len) };
        team.bcast(&mut data, 0).timeout(Duration::from_secs(60)).run().unwrap();
        if world.rank() == sender {
            process::exit(0);
        }
        assert!(data == block(sender, len));
    }
}

/// Rank 2 vanishes in the middle of a call. The others give it up, go on together, and close without it.
pub fn survivors_go_on() {
    let Some(world) = processes(3) else { return };
    // Every pair connects first: UCX's TCP transport may not outlive a peer that dies during that.
    world.alltoall(&block(0, 3 << 14), &mut vec![0; 3 << 14]).run().unwrap();
    world.barrier().run().unwrap();
    let mut request = world.allgather(block(world.rank(), LONG), vec![0; 3 * LONG]).start().unwrap();
    if world.rank() == 2 {
        (0..3).for_each(|_| _ = request.test());
        process::exit(0);
    }
    assert!(request.wait().is_err());
    let survivors = world.subset(&[0, 1]).unwrap();
    let mut sum = vec![1u32; LONG];
    survivors.allreduce(InPlace, &mut sum, ReduceOp::Sum).timeout(Duration::from_secs(60)).run().unwrap();
    assert!(sum.iter().all(|&word| word == 2));
}
