//! Tuner files under `tutti tune`, `tutti explain` and real jobs. No test here depends on which rival wins.

use std::fs;
use std::process::Stdio;

use tempfile::TempDir;

use crate::{Outcome, tutti};

/// A directory that holds `rows.csv`.
fn directory(rows: &str) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("rows.csv"), rows).unwrap();
    directory
}

fn run_in(directory: &TempDir, arguments: &str) -> Outcome {
    Outcome::of(tutti(arguments).current_dir(directory).env("UCC_TLS", "shm"))
}

#[test]
fn explain_cites_the_row_that_a_job_runs() {
    let directory =
        directory("# ours\nreducescatter,0,4095,ring,ll,1,1,4\nreducescatter,0,1M,pat,ll128,64,-1,-1\nx\n");
    for (bytes, line, algorithm) in [(2048, 2, "ring"), (4096, 3, "pat"), (1 << 20, 3, "pat")] {
        let run = |arguments: String| {
            let variables = [("NCCL_TUNER_CONFIG_FILE", "rows.csv"), ("UCC_COLL_TRACE", "diag")];
            Outcome::of(tutti(&arguments).current_dir(&directory).envs(variables)).succeeded()
        };
        let text = run(format!("explain reduce_scatter --ranks 4 --bytes {bytes}")).stdout;
        let winner =
            text.lines().find(|line| line.starts_with(&format!("TL: tl/shm @{algorithm} "))).expect(&text);
        assert!(winner.contains(&format!("(rows.csv:{line}: reducescatter,0,")), "{text}");

        let log =
            run(format!("perf reduce_scatter --ranks 4 --no-bind -b {bytes} -e {bytes} -n 1 -w 0")).stderr;
        let traced = log.lines().find(|line| line.contains(" init reduce_scatter ")).expect(&log);
        assert!(traced.ends_with(&format!("tl/shm @{algorithm}")), "{traced}");
        assert_eq!(log.matches("rows.csv:4: it has 1 field(s)").count(), 1, "{log}");
    }
}

#[test]
fn ranks_whose_files_differ_fail_at_set_up() {
    let start = |(rank, directory): (usize, &TempDir)| {
        let mut command = tutti("perf allreduce -b 8 -e 8 -n 1");
        command.envs([("RANK", &*rank.to_string()), ("WORLD_SIZE", "2"), ("LOCAL_WORLD_SIZE", "2")]);
        command.envs([("MASTER_ADDR", "localhost"), ("MASTER_PORT", "1"), ("UCC_TUNER_FILE", "rows.csv")]);
        command.env("TORCHELASTIC_RUN_ID", format!("tuner{}", std::process::id())).current_dir(directory);
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let directories =
        ["ring", "tree"].map(|name| directory(&format!("allreduce,0,-1,{name},simple,-1,-1,-1")));
    for rank in directories.iter().enumerate().map(start).collect::<Vec<_>>() {
        Outcome::from(rank.wait_with_output().unwrap()).failed_with("the tuner file (UCC_TUNER_FILE or");
    }
}

#[test]
fn check_reports_each_kind_of_mistake() {
    let rows = "\
        allreduce,0,1K,ring,ll,-1,-1,-1
        allreduce,1025,4K,ring,ll,-1,2,-1
        allreduce,512,2K,ring,ll,4,2,16
        allreduce,0,512,tree,ll,4,2,16
        allreduce,8K,16K,nvls,ll,-1,2,-1
        allreduce,1M,2M,ring,simple,-1,8,4
        allreduce,1M,2M,rnig,simple,-1,-1,-1
        allreduce,1M,2X,ring,simple,-1,-1,-1
        broadcast,0,-1,tl/tcp,simple,-1,-1,-1
        broadcast,0,-1,ring,simple,-1,-1,-1
        reduce,0,-1,ring,simple,-1,-1,-1,4
        reduce,0,-1,tree,simple,-1,-1,-1,-1,1
        barrier,8,-1,star,simple,-1,-1,-1";
    let tuttis = "in Tutti numPipeOps is always 1 and regBuff 0";
    let expected = format!(
        "\
rows.csv:3: error: shadowed by lines 1, 2
rows.csv:4: warning: shadowed by line 1, unless NCCL lacks what is asked there
rows.csv:5: warning: NCCL can never apply it: it runs nvls only with simple
rows.csv:5: warning: gap: no row has allreduce of 4097 to 8191 bytes with nNodes 2
rows.csv:6: error: impossible: 4 rank(s) cannot be on 8 nodes
rows.csv:7: error: unknown allreduce algorithm `rnig` (did you mean `ring`?)
rows.csv:8: error: malformed: max_bytes `2x` is not a size such as 512, 64K or 2G
rows.csv:9: warning: NCCL can never apply it: it has no algorithm tl/tcp
rows.csv:11: warning: only NCCL can apply it: {tuttis}
rows.csv:12: error: NCCL can never apply it: it has no tree for reduce; nor can Tutti: {tuttis}
rows.csv:13: error: impossible: the size of barrier counts as 0
rows.csv: 12 row(s) with digest "
    );
    let outcome = run_in(&directory(rows), "tune check rows.csv");
    assert!(outcome.stdout.starts_with(&expected), "{}", outcome.stdout);
    assert!(outcome.stdout.ends_with(", 6 error(s), 5 warning(s)\n") && outcome.code == Some(1));

    let clean = directory("allreduce,0,1K,tree,ll,-1,-1,-1\nallreduce,1025,-1,ring,simple,-1,-1,-1");
    assert!(run_in(&clean, "tune check rows.csv").succeeded().stdout.ends_with("0 error(s), 0 warning(s)\n"));
    run_in(&clean, "tune check absent.csv").failed_with("absent.csv: No such file");
}

#[test]
fn tune_writes_a_file_that_passes_the_check() {
    let directory = directory("old");
    let arguments =
        "tune gather,fanin --ranks 3 --no-bind -b 12K -e 12K -o rows.csv --force --budget 600 --rewrite";
    let outcome = run_in(&directory, arguments).succeeded();
    let rows = outcome.rows();
    assert_eq!(
        rows.iter().map(|row| [row[0], row[1]]).collect::<Vec<_>>(),
        [["gather", "12288"], ["fanin", "0"]]
    );
    let text = fs::read_to_string(directory.path().join("rows.csv")).unwrap();
    let written: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
    assert_eq!(written.len(), rows.iter().filter(|row| row.last() == Some(&"yes")).count(), "{text}");
    assert!(
        text.starts_with("# Measured by tutti tune") && written.iter().all(|row| row.contains(",1,3,-1,-1"))
    );
    run_in(&directory, "tune check rows.csv").succeeded();
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
}

#[test]
fn a_spent_budget_is_reported_and_gives_no_rows() {
    let directory = directory("");
    let outcome = run_in(&directory, "tune -e 1K --no-bind --budget 0.000000001").succeeded();
    assert!(outcome.stdout.contains("The budget ended after 0 of 48 points"), "{}", outcome.stdout);
    assert!(
        fs::read_to_string(directory.path().join("tuner.csv"))
            .unwrap()
            .lines()
            .all(|line| line.starts_with('#'))
    );
}

#[test]
fn tune_refuses_before_it_measures() {
    let directory = directory("mine");
    for (arguments, message) in [
        ("tune -o rows.csv", "rows.csv exists; pass --force"),
        ("tune -o . --force", "is not a regular file"),
        ("tune -o absent/rows.csv", "cannot write absent/rows.csv"),
        ("tune alltoallv", "alltoallv cannot be tuned by size"),
        ("tune -b 2M -e 1M", "is above -e"),
        ("tune alltoall --ranks 4 -e 8", "raise -e"),
        ("tune -e 1000T", "are available"),
        ("tune --ranks 1", "one rank has nothing to choose"),
        ("tune --budget 0", "it takes seconds"),
    ] {
        assert_eq!(run_in(&directory, arguments).failed_with(message).stdout, "");
    }
    let launched = format!("run -n 2 --no-bind {} tune -o rows.csv", crate::TUTTI);
    assert_eq!(run_in(&directory, &launched).failed_with("rows.csv exists").stdout, "");
    assert_eq!(fs::read_to_string(directory.path().join("rows.csv")).unwrap(), "mine");
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
}
