use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::results::{assert_keys, assert_titled, in_directory, read_json};
use crate::{Outcome, TUTTI, tutti};

/// Holds what host 1 sends to host 3 to 4 Mbit/s.
const THROTTLE: &str = "[ $1 = 1 ] || exit 0
    tc qdisc add dev eth0 root handle 1: htb
    tc class add dev eth0 parent 1: classid 1:1 htb rate 4mbit quantum 60000
    tc filter add dev eth0 parent 1: protocol ip u32 match ip dst 10.77.0.4 flowid 1:1";

/// Runs a program on namespace hosts, unless this system cannot build any.
fn on_hosts(directory: &Path, arguments: &[&str]) -> Option<Outcome> {
    let hosts = |arguments: &[&str]| {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../netns/hosts"));
        Outcome::of(command.args(arguments).current_dir(directory).env_clear().env("PATH", env!("PATH")))
    };
    let probe = hosts(&["--hosts", "1", "--rate", "1gbit", "true"]);
    if probe.code != Some(0) && std::env::var("CI").as_deref() != Ok("true") {
        eprintln!("skipped, as this system builds no namespace hosts: {}", probe.stderr);
        return None;
    }
    Some(hosts(arguments).succeeded())
}

/// The cells of the matrix with this title, without the numbers of the ranks.
fn matrix<'a>(outcome: &'a Outcome, title: &str) -> Vec<Vec<&'a str>> {
    let lines = outcome.stdout.lines().skip_while(|line| !line.starts_with(title)).skip(2);
    lines.take_while(|line| !line.is_empty()).map(|line| line.split_whitespace().skip(1).collect()).collect()
}

fn links(report: &Value) -> impl Iterator<Item = &Value> {
    report["links"].as_array().unwrap().iter()
}

#[test]
fn the_matrices_and_the_files_agree() {
    let directory = tempfile::tempdir().unwrap();
    let command = "p2p --ranks 3 --no-bind -b 100001 -n 1 -J a.json -J a.csv --plot a.png";
    let outcome = in_directory(directory.path(), command);
    assert_eq!(
        matrix(&outcome, "Transport"),
        [["-", "shm", "shm"], ["shm", "-", "shm"], ["shm", "shm", "-"]]
    );
    let report = read_json(directory.path().join("a.json"));
    assert_keys(&report, "tutti_version start_time args settings memory_type ranks");
    assert_keys(&report["config"], "ngpus bytes iters slow_factor");
    assert_eq!(
        json!([report["format"], report["version"], links(&report).count()]),
        json!(["tutti-p2p", 1, 6])
    );
    for link in links(&report) {
        assert_eq!(json!([link["transport"], link["same_node"], link["nwrong"]]), json!(["tl/shm", true, 0]));
        let [from, to] = ["from", "to"].map(|key| link[key].as_u64().unwrap() as usize);
        for (title, key) in [("One-way", "one_way_bw"), ("Two-way", "two_way_bw"), ("Latency", "latency_us")]
        {
            let shown: f64 = matrix(&outcome, title)[from][to].trim_end_matches('*').parse().unwrap();
            assert!((shown - link[key].as_f64().unwrap()).abs() < 0.006, "{shown} for {link}");
        }
    }
    let csv = fs::read_to_string(directory.path().join("a.csv")).unwrap();
    let start = "version,memory_type,bytes,from,to,from_host,to_host,transport,same_node,one_way_bw,two_way_bw,\
                 latency_us,nwrong,slow_one_way,slow_two_way,slow_latency\n1,host,100001,0,1,";
    assert!(csv.starts_with(start) && csv.lines().count() == 7, "{csv}");
    assert_titled(directory.path().join("a.png"));
}

#[test]
fn it_finds_the_throttled_link_among_four_hosts() {
    let directory = tempfile::tempdir().unwrap();
    let arguments =
        ["--hosts", "4", "--prepare", THROTTLE, TUTTI, "p2p", "-b", "256K", "-n", "2", "-J", "a.json"];
    let Some(outcome) = on_hosts(directory.path(), &arguments) else { return };
    // It is a thousand times slower than the rest. Load may make some of those look slow too, but never so slow.
    let report = read_json(directory.path().join("a.json"));
    let rate = |link: &&Value| link["one_way_bw"].as_f64().unwrap();
    let slowest = links(&report).min_by(|one, other| rate(one).total_cmp(&rate(other))).unwrap();
    assert_eq!(
        json!([slowest["from"], slowest["to"], slowest["slow"][0]["measure"]]),
        json!([1, 3, "one_way_bw"])
    );
    assert!(matrix(&outcome, "One-way")[1][3].ends_with('*'), "{}", outcome.stdout);
    assert!(outcome.stdout.contains("  1 (host1) -> 3 (host3): one-way bandwidth"), "{}", outcome.stdout);
}

#[test]
fn each_pair_has_its_own_transport_and_host_names_stay_text() {
    let directory = tempfile::tempdir().unwrap();
    let script = r#"printf '=1,"<b>\033' >/proc/sys/kernel/hostname; exec "$0" p2p -g 2 -b 1K -n 1 -J a.json -J a.csv"#;
    let Some(outcome) = on_hosts(directory.path(), &["sh", "-c", script, TUTTI]) else { return };
    assert_eq!(matrix(&outcome, "Transport")[2], ["tcp", "tcp", "-", "shm"]);
    assert_eq!(read_json(directory.path().join("a.json"))["ranks"][3]["hostname"], "=1,\"<b>?");
    let csv = fs::read_to_string(directory.path().join("a.csv")).unwrap();
    assert!(csv.contains(r#","'=1,""<b>?",tl/tcp,0,"#), "{csv}");
}

#[test]
fn what_cannot_run_is_refused_before_any_output() {
    for (arguments, message) in [
        ("--ranks 1", "from 2 to 256 ranks"),
        ("--ranks 257", "from 2 to 256 ranks"),
        ("-b 0", "above 0"),
        ("-b 1024T", "MiB are available"),
        ("--slow-factor 1", "above 1"),
        ("--memory-type rocm", "has no driver or no GPU"),
        ("--plot map.pdf", "must end in .svg or .png"),
    ] {
        assert_eq!(
            Outcome::of(&mut tutti(&format!("p2p --no-bind {arguments}"))).failed_with(message).stdout,
            ""
        );
    }
}
