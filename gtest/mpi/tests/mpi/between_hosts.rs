//! Jobs on two hosts, which are network namespaces.

use crate::hosts::{Host, Kind, run};
use crate::{EAGER, run_served, seed, served};

/// Some calls are left to Open MPI, whose tuned algorithms can hang when ranks differ in their datatypes.
const PLAIN_ALGORITHMS: &str = "OMPI_MCA_coll=basic,inter,libnbc,self";

fn property(ranks_per_host: u32, ranks: u32, variables: &[&str]) -> Option<std::process::Command> {
    let host = Host::find(Kind::OpenMpi)?;
    let mut job = host.job_on_two_hosts(ranks_per_host, ranks)?;
    job.args([EAGER, PLAIN_ALGORITHMS])
        .args(variables)
        .arg(host.compile("property", ""))
        .args([&seed(), "200"]);
    Some(job)
}

#[test]
fn the_mpi_carries_the_stages_between_even_and_uneven_hosts() {
    for (ranks_per_host, ranks) in [(2, 4), (3, 5)] {
        let Some(mut job) = property(ranks_per_host, ranks, &["UCC_COLL_TRACE=info"]) else { return };
        let log = run(&mut job);
        let across: Vec<_> =
            log.lines().filter(|line| line.contains(&format!("on rank 0 of {ranks},"))).collect();
        assert!(served(&log) > 20 && across.iter().all(|line| line.contains("cl/hier")), "{log}");
        for staged in ["allgather", "allreduce", "barrier"] {
            assert!(across.iter().any(|line| line.contains(&format!("init {staged}"))), "{staged}: {log}");
        }
        assert!(log.contains(&format!("left alltoallw on {ranks} ranks to the MPI: between hosts")), "{log}");
    }
}

#[test]
fn tutti_opens_no_network_socket_unless_a_transport_is_named() {
    let Some(host) = Host::find(Kind::OpenMpi) else { return };
    let spy = host.compile("sockets", "");
    for (setting, has_sockets) in [("UCC_TL_TCP_IFACE=eth0", false), ("UCC_TLS=self,shm,tcp", true)] {
        let Some(mut job) = host.job_on_two_hosts(2, 4) else { return };
        let log = run_served(job.arg(setting).arg(&spy));
        assert_eq!(log.matches("no new listener").count(), if has_sockets { 0 } else { 4 }, "{log}");
    }
}

#[test]
fn a_named_transport_serves_everything() {
    property(2, 4, &["UCC_TLS=self,shm,tcp"]).map(|mut job| run_served(&mut job));
}

#[test]
fn one_rank_on_each_host_is_left_to_the_mpi() {
    let Some(mut job) = property(1, 2, &[]) else { return };
    let log = run(&mut job);
    assert!(served(&log) == 0 && log.contains("one rank on each host"), "{log}");
}
