use std::os::unix::process::CommandExt;

use serde_json::Value;

use crate::{Outcome, tutti};

fn named<'a>(list: &'a Value, key: &str, name: &str) -> Option<&'a Value> {
    list.as_array().unwrap().iter().find(|item| item[key] == name)
}

#[test]
fn components_come_with_their_origin_algorithms_and_settings() {
    let report = Outcome::of(tutti("info --json").env("UCC_TL_SHM_MIN_TEAM_SIZE", "3")).json();
    let shm = named(&report["components"], "name", "tl/shm").unwrap();
    assert!(shm["origin"] == "linked in" && shm["score"].as_u64() > Some(0));
    assert!(named(&shm["algorithms"], "collective", "allreduce").is_some());
    let setting = named(&shm["settings"], "variable", "UCC_TL_SHM_MIN_TEAM_SIZE").unwrap();
    assert_eq!([&setting["value"], &setting["default"]], ["3", "auto"]);
}

#[test]
fn what_is_left_out_or_wrong_is_told_with_its_reason() {
    let variables = [("UCC_TLS", "^shm"), ("UCC_LOG_LEVEL", "\"loud\\")];
    let report = Outcome::of(tutti("info --json").envs(variables)).json();
    assert!(named(&report["components"], "name", "tl/shm").is_none());
    let reason = named(&report["left_out"], "name", "tl/shm").unwrap()["reason"].as_str().unwrap();
    assert!(reason.contains("UCC_TLS"), "{reason}");
    let problem = report["problems"][0].as_str().unwrap();
    assert!(problem.contains("UCC_LOG_LEVEL"), "{problem}");
    let text = Outcome::of(tutti("info").envs(variables)).succeeded().stdout;
    assert!(text.contains(reason) && text.contains(problem));
}

#[test]
fn a_file_that_is_no_plugin_is_left_out() {
    let directory = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("no-plugins");
    std::fs::create_dir_all(&directory).unwrap();
    let file = directory.canonicalize().unwrap().join("libtutti_tl_text.so");
    std::fs::write(&file, "plain text").unwrap();
    let report = Outcome::of(tutti("info --json").env("UCC_PLUGIN_PATH", directory)).json();
    assert!(named(&report["left_out"], "name", file.to_str().unwrap()).unwrap()["reason"].is_string());
}

#[test]
fn it_answers_to_the_name_ucc_info() {
    let ucc_info = |flags| Outcome::of(tutti(flags).arg0("/usr/bin/ucc_info"));
    let text = |flags| ucc_info(flags).succeeded().stdout;
    assert!(text("-v").starts_with("# UCC version=1.8.0 "));
    assert!(text("-b").lines().all(|line| line.starts_with("#define ")));
    assert!(text("-c").contains("\nUCC_TLS=all\n"));
    assert!(text("-c").len() < text("-ca").len() && text("-ca").len() < text("-caf").len());
    assert!(text("-s").starts_with("Default CLs scores: basic="));
    assert!(text("-A").contains("tl/shm algorithms:\n  Allgather\n"));
    ucc_info("").failed_with("Usage");
}
