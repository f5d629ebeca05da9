//! Who takes part in a measurement, and whether their buffers fit.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};
use tutti::Team;

const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Member {
    host: [u8; 64],
    pub pid: u64,
    needed_bytes: u64,
    available_bytes: u64,
}

impl Member {
    pub fn host(&self) -> String {
        String::from_utf8_lossy(&self.host).trim_end_matches('\0').replace(char::is_control, "?")
    }
}

/// Every rank, in order. It is the same on all of them.
pub struct Census(pub Vec<Member>);

impl Census {
    pub fn take(team: &Team, needed_bytes: usize) -> Result<Self> {
        let mut own = Member {
            host: [0; 64],
            pid: std::process::id().into(),
            needed_bytes: needed_bytes as u64,
            available_bytes: available_bytes(),
        };
        own.host
            .iter_mut()
            .zip(rustix::system::uname().nodename().to_bytes())
            .for_each(|(to, from)| *to = *from);
        let mut members = vec![Member::zeroed(); team.size()];
        team.allgather(bytemuck::bytes_of(&own), bytemuck::cast_slice_mut::<_, u8>(&mut members)).run()?;
        Ok(Self(members))
    }

    pub fn check_memory(&self) -> Result<()> {
        let mut members = self.0.clone();
        members.sort_by_key(|member| member.host);
        for neighbours in members.chunk_by(|one, other| one.host == other.host) {
            let needed: u64 = neighbours.iter().map(|member| member.needed_bytes.div_ceil(MIB)).sum();
            let available = neighbours.iter().map(|member| member.available_bytes / MIB).min().unwrap_or(0);
            ensure!(
                needed <= available,
                "the buffers of {} rank(s) on {} take {needed} MiB, but {available} MiB are available; lower -e",
                neighbours.len(),
                neighbours[0].host()
            );
        }
        Ok(())
    }
}

/// The least of the host's available memory and the limits of this process's cgroups.
fn available_bytes() -> u64 {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let meminfo = read("/proc/meminfo".as_ref());
    let kibibytes = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.strip_suffix("kB"));
    let mut limits: Vec<u64> =
        Vec::from_iter(kibibytes.and_then(|text| Some(text.trim().parse::<u64>().ok()? << 10)));
    for line in read("/proc/self/cgroup".as_ref()).lines() {
        let (mount, file, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => ("/sys/fs/cgroup", "memory.max", path),
            [_, "memory", path] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", path),
            _ => continue,
        };
        let limit = |group: &Path| read(&Path::new(mount).join(group).join(file)).trim().parse::<u64>().ok();
        limits.extend(Path::new(path.trim_start_matches('/')).ancestors().filter_map(limit));
    }
    limits.into_iter().min().unwrap_or(u64::MAX)
}
