use std::fs;

use serde_json::Value;

use crate::{Outcome, tutti};

#[test]
fn sim_prices_each_algorithm_and_says_that_it_is_simulated() {
    let directory = tempfile::tempdir().unwrap();
    let line = "sim reduce_scatter --nodes 2 --ppn 4 -b 1M -e 32M -f 32 --network tcp --link 2 \
                --algorithms default,ring,knomial -J out.json -J out.csv --plot out.svg";
    let outcome = Outcome::of(tutti(line).current_dir(&directory)).succeeded();
    assert!(outcome.stdout.starts_with("# Simulated, not measured"), "{}", outcome.stdout);
    let large = Vec::from_iter(outcome.rows().into_iter().filter(|row| row[1] == "33554432"));
    let leaving = Vec::from_iter(large.iter().map(|row| (row[0], row[4].parse::<usize>().unwrap() >> 20)));
    assert_eq!(leaving, [("default", 16), ("ring", 28), ("knomial", 64)]);
    assert_eq!(large[0][5], "hier/split_rail");
    // 16 MiB take 67 ms at 2 Gbit/s.
    assert!((67_000.0..75_000.0).contains(&large[0][2].parse::<f64>().unwrap()), "{}", outcome.stdout);

    let read = |name| fs::read_to_string(directory.path().join(name)).unwrap();
    let json: Value = serde_json::from_str(&read("out.json")).unwrap();
    assert_eq!((&json["simulated"], &json["results"][3]["rounds"]), (&true.into(), &7.into()));
    assert_eq!(read("out.csv").lines().count(), 7);
    assert!(read("out.svg").contains("Simulated") && read("out.svg").contains("knomial"));
}

#[test]
fn sim_refuses_what_it_cannot_price() {
    for (flags, message) in [
        ("--nodes 100000 --ppn 100000", "1 to 4096 ranks"),
        ("--algorithms rign", "no algorithm \"rign\" here, only default, hier/rab"),
        ("-b 1M -e 1K", "above the last"),
        ("-e 1T", "the largest size is 16G"),
        ("--link 0", "from 0.001"),
        ("--latency nan", "from 0.001"),
    ] {
        Outcome::of(&mut tutti(&format!("sim allreduce {flags}"))).failed_with(message);
    }
}
