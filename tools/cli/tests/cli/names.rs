//! The command under the names of other benchmarks.

use std::os::unix::process::CommandExt;

use crate::{Outcome, tutti};

fn under(name: &str, arguments: &str) -> Outcome {
    Outcome::of(tutti(arguments).arg0(format!("/somewhere/{name}")).env("CUDA_VISIBLE_DEVICES", ""))
}

/// The cells of each result of `ucc_perftest`.
fn results(arguments: &str) -> Vec<Vec<String>> {
    let text =
        under("ucc_perftest", &format!("--ranks 3 --no-bind -n 3 -w 1 {arguments}")).succeeded().stdout;
    assert!(
        text.starts_with("Collective:  ") && text.lines().last().unwrap().starts_with("Total time: "),
        "{text}"
    );
    let rows =
        text.lines().skip_while(|line| !line.contains("avg  ")).skip(1).filter(|line| line.starts_with(' '));
    rows.map(|line| line.split_whitespace().map(String::from).collect()).collect()
}

#[test]
fn it_answers_to_each_name_of_nccl_tests_that_is_installed() {
    let names =
        include_str!("../../../../Makefile").lines().find_map(|line| line.strip_prefix("NCCL_TESTS = "));
    let names: Vec<_> = names.unwrap().split(' ').map(|name| format!("{name}_perf")).collect();
    assert_eq!(names.len(), 11);
    for name in names {
        let outcome = under(&name, "-b 1K -e 2K -f 2 -g 2 -n 1").succeeded();
        assert!(outcome.stdout.contains("on host memory, because not every rank has a GPU\n"));
        assert!(outcome.stdout.ends_with(&format!("# Collective test concluded: {name}\n")));
        assert_eq!(
            outcome.rows().iter().map(|row| [row[0], row[8]]).collect::<Vec<_>>(),
            [["1024", "0"], ["2048", "0"]]
        );
    }
}

#[test]
fn the_ranks_that_it_starts_keep_its_name() {
    assert_eq!(under("all_reduce_perf", "-b 8 -e 8").succeeded().listed("Pid").len(), 1);
    assert_eq!(under("all_reduce_perf", "-b 8 -e 8 --ranks 2 --no-bind").succeeded().listed("Pid").len(), 2);
    under("all_reduce_perf", "--memory-type cuda").failed_with("has no driver or no GPU");
}

#[test]
fn ucc_perftest_counts_the_elements_of_the_source() {
    let sizes = |arguments| results(arguments).iter().map(|row| row[..2].join(" ")).collect::<Vec<_>>();
    assert_eq!(sizes(""), ["128 512"]);
    assert_eq!(sizes("-c alltoall -b 1 -e 5 -d int16 -i -p"), ["3 6", "6 12", "12 24"]);
    assert_eq!(sizes("-c gatherv --gen exp:min=1K@max=2K -r 1 -S 1"), ["1024 4096", "2048 8192"]);
    assert_eq!(sizes("-c reduce_scatterv -b 2 -e 2 -d float64_complex -o avg"), ["6 96"]);
    assert_eq!(sizes("-c barrier -b 1 -e 1K"), ["N/A N/A"]);
}

#[test]
fn ucc_perftest_gives_the_bandwidth_of_each_time() {
    let row: Vec<f64> = results("-b 256K -e 256K -F")[0].iter().map(|cell| cell.parse().unwrap()).collect();
    assert!(row.len() == 8 && row[3] <= row[2] && row[2] <= row[4], "{row:?}");
    assert!(
        (2..5).all(|time| (row[time + 3] - row[1] * 4.0 / 3.0 / row[time] / 1e3).abs() < 0.02),
        "{row:?}"
    );
    assert_eq!(results("-c scatterv -F")[0][5..], ["N/A"; 3]);
}

#[test]
fn ucc_perftest_refuses_what_cannot_apply() {
    for (arguments, message) in [
        ("-c memcpy", "private executor"),
        ("-T", "-T cannot apply"),
        ("-M local", "-M cannot apply"),
        ("-c bcast -p -S 1", "-S cannot apply"),
        ("--gen file:name=x", "only exp:"),
        ("-b 256", "is above the last"),
        ("-m cuda-mng", "cuda_managed memory needs a GPU"),
        ("-e 1024T", "MiB are available"),
    ] {
        assert_eq!(under("ucc_perftest", arguments).failed_with(message).stdout, "");
    }
}
