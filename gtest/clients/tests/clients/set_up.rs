//! How a rank's set-up grows with the job, by the counts of the program that benchmarks it.

use std::path::PathBuf;
use std::sync::LazyLock;

use crate::support::{command, compile, repository, run, scratch};

/// Powers of two, so that containers which double are equally full at each.
const RANKS: [u32; 3] = [4, 16, 64];

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let (source, include) = (repository("tools/bench/set_up.c"), repository("core/capi/include"));
    compile("set_up", &[source.to_str().unwrap()], &include, &scratch().join("libucc.so.1"))
});

/// Compares what one more rank costs in a small job and in a large one. A ratio of the totals would
/// hide a quadratic term behind the fixed costs.
fn grow_linearly(transports: &str, figures: &[&str]) {
    let reports = RANKS.map(|ranks| {
        let settings = [("UCC_TLS", transports), ("UCC_CROWDED", "y")];
        run(command(&*PROGRAM).envs(settings).args([&ranks.to_string(), "1"]))
    });
    for figure in figures {
        let [few, more, most] = reports.each_ref().map(|report| {
            let value = report.lines().find_map(|line| line.strip_prefix(figure)?.strip_prefix(' '));
            value.unwrap().parse::<f64>().unwrap()
        });
        let in_small_job = (more - few) / f64::from(RANKS[1] - RANKS[0]);
        let in_large_job = (most - more) / f64::from(RANKS[2] - RANKS[1]);
        let finding = format!("{figure} grows by {in_small_job:.1} a rank, and then by {in_large_job:.1}");
        println!("{finding}");
        assert!(in_small_job > 0.0 && in_large_job < 1.5 * in_small_job, "{finding}");
    }
}

/// Without `tl/shm`, which allocates whenever it retries a peer whose socket is full.
#[test]
fn allocations_grow_no_faster_than_the_ranks() {
    grow_linearly("tcp,self", &["allocations", "allocated", "team_allocated"]);
}

#[test]
fn the_heap_grows_no_faster_than_the_ranks() {
    grow_linearly("shm,self", &["heap"]);
}
