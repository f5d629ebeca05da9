//! The nodes and domains that the ranks of a CL's jobs pretend to be on.

use std::collections::BTreeSet;

use tutti_component::CollType::{self, Alltoall, Alltoallv, Reduce};

use crate::subject::Setup;

/// The node and domain of each rank. Any job of three or more has two ranks on one node, and one on another.
const PLACES: [(u8, u8); RANKS] =
    [(0, 0), (1, 0), (0, 0), (1, 0), (0, 1), (1, 1), (0, 1), (1, 1), (0, 0), (2, 0), (2, 0), (2, 0)];
pub const RANKS: usize = 12;

/// Teams of a job of all those ranks. No two have the same size.
pub const TEAMS: [&[usize]; 6] = [
    // Two nodes of two domains of two ranks, in order.
    &[0, 2, 4, 6, 1, 3, 5, 7],
    // Three nodes of two, dealt round-robin.
    &[0, 1, 9, 2, 3, 10],
    // Nodes of five, four and three, with uneven domains, dealt round-robin.
    &[0, 1, 9, 4, 3, 10, 2, 5, 11, 6, 7, 8],
    // A node of one rank.
    &[4, 9, 0, 2],
    // One node of two domains.
    &[8, 4, 0, 6, 2],
    &[1, 3, 11],
];

/// The variables that put a rank in its place.
pub fn variables(rank: usize) -> [(String, String); 2] {
    let (node, domain) = PLACES[rank];
    [("UCC_NODE_NAME".into(), node.to_string()), ("UCC_DOMAIN_NAME".into(), domain.to_string())]
}

/// Checks the trace of a call on a team of `size` in a job of `job_size`: the CL under test must run
/// what it offers wherever the team has levels, and by the algorithm that is forced.
pub fn check_runner(setup: &Setup, job_size: usize, size: usize, kind: CollType, line: &str) {
    let members = match TEAMS.iter().find(|team| job_size == RANKS && team.len() == size) {
        Some(team) => team.to_vec(),
        None if size == job_size => (0..size).collect(),
        None => return,
    };
    let domains = BTreeSet::from_iter(members.iter().map(|&rank| PLACES[rank]));
    let nodes = BTreeSet::from_iter(domains.iter().map(|(node, _)| node)).len();
    let forced = setup.forced.iter().find(|info| info.collective == kind);
    let is_due = match nodes {
        1 => {
            let groups_domains = setup.variables.contains_key("UCC_CL_HIER_DOMAINS_FROM");
            groups_domains && forced.is_some() && domains.len() > 1 && !matches!(kind, Alltoall | Alltoallv)
        }
        _ if matches!(kind, Alltoall | Alltoallv) || kind == Reduce && size <= 8 => {
            nodes < size && forced.is_some()
        }
        _ => nodes < size && setup.manifest.algorithms.iter().any(|info| info.collective == kind),
    };
    let is_due = is_due && !(kind.reduces() && setup.variables.contains_key("UCC_REPRODUCIBLE"));
    // These need equal groups whose size is a power of two.
    let is_due = is_due
        && (size == 8 || !["avg of float16", "avg of bfloat16"].iter().any(|call| line.contains(call)));
    let runner = format!("cl/{} @{}", setup.manifest.name, forced.map_or("", |info| info.name));
    assert!(!is_due || line.contains(&runner), "{runner} did not run: {line}");
}
