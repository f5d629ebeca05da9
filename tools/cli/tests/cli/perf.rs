use strum::VariantArray;
use tutti_component::CollType;

use crate::{Outcome, tutti};

fn perf(arguments: &str) -> Outcome {
    Outcome::of(&mut tutti(&format!("perf {arguments} --no-bind")))
}

#[test]
fn the_table_is_that_of_nccl_tests() {
    let outcome = perf("all_reduce --ranks 4 -b 8 -e 1M -f 32 -n 2").succeeded();
    let rows = outcome.rows();
    assert_eq!(rows.iter().map(|row| row[0]).collect::<Vec<_>>(), ["8", "256", "8192", "262144"]);
    assert_eq!(rows[3][1..5], ["65536", "float", "sum", "-1"]);
    let mut bus_total = 0.0;
    for row in &rows {
        assert_eq!(row.len(), 13);
        for group in row[5..].chunks(4) {
            let [bytes, time, algorithm, bus] =
                [row[0], group[0], group[1], group[2]].map(|x| x.parse::<f64>().unwrap());
            assert!(
                (algorithm - bytes / time / 1e3).abs() < 0.02 && (bus - 1.5 * algorithm).abs() < 0.02,
                "{row:?}"
            );
            assert_eq!(group[3], "0");
            bus_total += bus;
        }
    }
    assert!(outcome.stdout.contains("\n# Out of bounds values : 0 OK\n"));
    let mean =
        outcome.stdout.lines().find_map(|line| line.strip_prefix("# Avg bus bandwidth    : ")).unwrap();
    assert!((mean.parse::<f64>().unwrap() - bus_total / 8.0).abs() < 0.01);
}

#[test]
fn every_collective_is_right_on_every_root() {
    for kind in CollType::VARIANTS {
        for ranks in [1, 3] {
            let outcome =
                perf(&format!("{kind} --ranks {ranks} -b 100 -e 100K -f 1000 -r -1 -n 1 -w 0")).succeeded();
            let (rows, sizes) = (outcome.rows(), if kind.is_signal() { 1 } else { 2 });
            assert_eq!(rows.len(), sizes * if kind.is_rooted() { ranks } else { 1 }, "{kind}");
            let due = if kind.is_signal() { "N/A" } else { "0" };
            assert!(rows.iter().all(|row| row[8] == due && row[12] == due), "{}", outcome.stdout);
        }
    }
}

#[test]
fn every_type_and_operation_is_right() {
    for ranks in [1, 3] {
        let outcome =
            perf(&format!("allreduce --ranks {ranks} -b 5K -e 5K -d all -o all -n 1 -w 0")).succeeded();
        assert_eq!(outcome.rows().len(), 10 * 11 + 4 * 5);
    }
}

#[test]
fn blocks_are_rounded_as_in_nccl_tests_and_unchecked_runs_say_so() {
    let outcome = perf("allgather --ranks 3 -b 8 -e 200 -i 96 -c 0 -d double").succeeded();
    let cells: Vec<_> = outcome.rows().iter().map(|row| [row[0], row[1], row[3], row[8]]).collect();
    assert_eq!(cells, [["0", "0", "none", "N/A"], ["96", "4", "none", "N/A"], ["192", "8", "none", "N/A"]]);
}

#[test]
fn what_cannot_run_is_refused_once_before_any_output() {
    for (arguments, message) in [
        ("allreduce --ranks 3 -b 8 -e 1024T -f 2", "MiB are available"),
        ("allreduce -b 2M -e 1M", "-b 2097152 is above -e 1048576"),
        ("allreduce -b 1 -e 2 -i 0", "rows"),
        ("allreduce -o band", "band is not defined on float"),
        ("bcast --ranks 2 -r 2", "root 2 is outside"),
        ("allreduce -d f8e4m3", "the types are"),
        ("allreduce -b 8Q", "a size is"),
        ("sendrecv", "the collectives are"),
    ] {
        let outcome = perf(arguments).failed_with(message);
        assert_eq!((outcome.stdout.as_str(), outcome.stderr.matches(message).count()), ("", 1));
    }
}
