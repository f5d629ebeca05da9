//! The programs that show `cl/hier` at work on several hosts. Each panics on a wrong result.

use std::time::Duration;
use std::{env, fs, process, thread};

use rustix::process::{Signal, getpid, kill_process};
use tutti::{InPlace, ReduceOp, Result, Team};

use crate::ranks::{collectives, peak_kib};

/// The longest frame between the hosts.
const FRAME: usize = 9014;

/// What this host has sent through `eth0`, headers included, once every rank has got here; and the
/// most that TCP may have sent twice, as it does when a busy receiver is slow to acknowledge.
fn bytes_sent(team: &Team) -> Result<[usize; 2]> {
    team.barrier().run()?;
    let table = fs::read_to_string("/proc/self/net/dev").unwrap();
    let (_, counters) = table.split_once("eth0:").unwrap();
    let sent = counters.split_whitespace().nth(8).unwrap().parse().unwrap();
    let table = fs::read_to_string("/proc/self/net/snmp").unwrap();
    let mut rows = table.lines().filter(|row| row.starts_with("Tcp:")).map(str::split_whitespace);
    let mut counters = rows.next().unwrap().zip(rows.next().unwrap());
    let resent: usize = counters.find(|&(name, _)| name == "RetransSegs").unwrap().1.parse().unwrap();
    team.barrier().run().map(|()| [sent, resent * FRAME])
}

/// On two hosts, each must send the other half of a sum, and in an allreduce half of the result too.
pub fn fewest_bytes(team: &Team) -> Result<()> {
    const BYTES: usize = 32 << 20;
    let (mut all, mut own) = (vec![1u32; BYTES / 4], vec![0; BYTES / 4 / team.size()]);
    let start = bytes_sent(team)?;
    team.reduce_scatter(&all, &mut own, ReduceOp::Sum).run()?;
    let middle = bytes_sent(team)?;
    team.allreduce(InPlace, &mut all, ReduceOp::Sum).run()?;
    let end = bytes_sent(team)?;
    assert!(all.iter().chain(&own).all(|&sum| sum as usize == team.size()));
    for (name, before, after, fewest) in
        [("reduce_scatter", start, middle, BYTES / 2), ("allreduce", middle, end, BYTES)]
    {
        let [ratio, resent] = [0, 1].map(|index| (after[index] - before[index]) as f64 / fewest as f64);
        assert!((1.0..1.05 + resent).contains(&ratio), "{name} sent {ratio} times the fewest bytes");
        if team.rank() == 0 {
            eprintln!("figure: {name} sent {ratio:.4} times the fewest bytes");
        }
    }
    Ok(())
}

/// This process's established TCP connections over IPv4, the watch's included.
fn connections() -> usize {
    let targets = fs::read_dir("/proc/self/fd").unwrap().flatten().flat_map(|fd| fs::read_link(fd.path()));
    let targets = Vec::from_iter(targets.map(|target| target.display().to_string()));
    let table = fs::read_to_string("/proc/self/net/tcp").unwrap();
    let rows = table.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    rows.filter(|row| row[3] == "01" && targets.contains(&format!("socket:[{}]", row[9]))).count()
}

fn report(team: &Team, when: &str) -> Result<()> {
    let mut each = vec![0; 2 * team.size()];
    team.allgather(&[connections(), peak_kib()], &mut each).run()?;
    let [connections, kib] = [0, 1].map(|first| each.iter().skip(first).step_by(2).max().unwrap());
    if team.rank() == 0 {
        eprintln!("figure: {when}, a rank has up to {connections} connections and {kib} KiB resident");
    }
    Ok(())
}

/// Reports what a rank holds after calls that go through leaders and over rails, and then after those
/// that run whole.
pub fn footprint(team: &Team) -> Result<()> {
    for count in [1, 2000] {
        let (mut all, mut own) = (vec![1u32; count * team.size()], vec![0; count]);
        team.allreduce(InPlace, &mut all, ReduceOp::Sum).run()?;
        team.reduce_scatter(&all, &mut own, ReduceOp::Sum).run()?;
        team.allgather(&own, &mut all).run()?;
        team.bcast(&mut all, 1).run()?;
        assert!(all.iter().all(|&value| value as usize == team.size().pow(2)));
    }
    report(team, "after staged calls")?;
    [1, 1000].into_iter().try_for_each(|count| collectives(team, count))?;
    report(team, "after every collective")?;
    leave_together(team);
    Ok(())
}

/// A goodbye may be lost when so many ranks leave at once, and a rank that still waits for a slow one
/// then takes them for dead. The hosts share a `/run` of their own.
fn leave_together(team: &Team) {
    fs::create_dir_all(format!("/run/finished/{}", team.rank())).unwrap();
    while fs::read_dir("/run/finished").unwrap().count() < team.size() {
        thread::sleep(Duration::from_millis(50));
    }
}

/// On three hosts of four, a rank is killed in a call of a team that is uneven and dealt round-robin.
pub fn death(world: &Team) -> Result<()> {
    let members = [0, 4, 8, 1, 5, 9, 2, 6, 3, 7];
    if !members.contains(&world.rank()) {
        return Ok(());
    }
    let (team, victim) = (world.subset(&members)?, env::var("VICTIM").unwrap().parse().unwrap());
    collectives(&team, 1000)?;
    let mut pid = [process::id()];
    team.bcast(&mut pid, victim).run()?;
    // A death may fail a call that others have finished, so the victim waits until all have.
    team.fanin(victim).run()?;
    let request = team.allreduce(InPlace, vec![1u32; 4 << 20], ReduceOp::Sum).start()?;
    if team.rank() == victim {
        kill_process(getpid(), Signal::KILL).unwrap();
    }
    let error = request.wait().map(drop).expect_err("the victim's data is missing").to_string();
    // A broken connection names it by its process, if the watch is slow to tell of the death.
    let is_named = error.contains(&format!("rank {victim} (host")) && error.contains("died");
    assert!(is_named || error.contains(&format!("process {} on host", pid[0])), "{error}");
    let survivors = team.shrink()?;
    assert_eq!(survivors.size(), members.len() - 1);
    [1, 10_000].into_iter().try_for_each(|count| collectives(&survivors, count))
}
