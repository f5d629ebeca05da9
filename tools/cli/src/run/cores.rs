//! Which CPUs each rank is bound to.

use std::{fs, io};

use rustix::thread::{CpuSet, sched_getaffinity};

/// The CPUs of each rank, or nothing if this process may use fewer CPUs than there are ranks.
pub fn share_out(ranks: usize) -> io::Result<Vec<CpuSet>> {
    let allowed = sched_getaffinity(None)?;
    let core_of = |cpu: usize| {
        let siblings =
            fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"));
        (cpu, siblings.unwrap_or_else(|_| cpu.to_string()))
    };
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).map(core_of).collect();
    let as_set = |share: Vec<usize>| {
        let mut set = CpuSet::new();
        share.into_iter().for_each(|cpu| set.set(cpu));
        set
    };
    Ok(shares(&cpus, ranks).into_iter().map(as_set).collect())
}

/// A whole core for each rank, or else a hardware thread, with as few as possible sharing a core.
fn shares(cpus: &[(usize, impl PartialEq)], ranks: usize) -> Vec<Vec<usize>> {
    let mut cores: Vec<(_, Vec<usize>)> = Vec::new();
    for (cpu, core) in cpus {
        match cores.iter_mut().find(|(known, _)| *known == core) {
            Some((_, threads)) => threads.push(*cpu),
            None => cores.push((core, vec![*cpu])),
        }
    }
    if ranks <= cores.len() {
        cores.into_iter().take(ranks).map(|(_, threads)| threads).collect()
    } else if ranks <= cpus.len() {
        let layer = |depth| cores.iter().filter_map(move |(_, threads)| threads.get(depth).copied());
        (0..).flat_map(layer).take(ranks).map(|cpu| vec![cpu]).collect()
    } else {
        Vec::new()
    }
}

#[cfg(test)]
mod tests {
    use super::shares;

    #[test]
    fn ranks_get_cores_then_threads_then_nothing() {
        let cpus = [(0, 'a'), (1, 'a'), (2, 'b'), (3, 'b')];
        assert_eq!(shares(&cpus, 2), [[0, 1], [2, 3]]);
        assert_eq!(shares(&cpus, 3), [[0], [2], [1]]);
        assert!(shares(&cpus, 5).is_empty());
    }
}
