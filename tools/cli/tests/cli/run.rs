use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use rustix::thread::sched_getaffinity;

use crate::{Outcome, tutti};

fn shell(flags: &str, script: &str) -> Command {
    let mut command = tutti(&format!("run {flags} sh -c"));
    command.arg(script);
    command
}

fn sorted_lines(command: &mut Command) -> Vec<String> {
    let mut lines: Vec<_> = Outcome::of(command).succeeded().stdout.lines().map(String::from).collect();
    lines.sort();
    lines
}

#[test]
fn ranks_get_their_place_and_their_arguments_untouched() {
    let mut command = shell("-n 3", r#"echo "$TUTTI_RANK/$TUTTI_SIZE $0 $1""#);
    let lines = sorted_lines(command.args(["--no-bind", "a  $b"]));
    assert_eq!(lines, ["0/3 --no-bind a  $b", "1/3 --no-bind a  $b", "2/3 --no-bind a  $b"]);
}

#[test]
fn ranks_are_bound_apart_only_when_there_are_enough_cpus() {
    let cpus = sched_getaffinity(None).unwrap().count() as usize;
    let distinct_masks = |flags: String| {
        let mut masks = sorted_lines(&mut shell(&flags, "grep Cpus_allowed_list /proc/self/status"));
        masks.dedup();
        masks.len()
    };
    assert_eq!(distinct_masks(format!("-n {cpus}")), cpus);
    assert_eq!(distinct_masks(format!("-n {cpus} --no-bind")), 1);
    assert_eq!(distinct_masks(format!("-n {}", cpus + 1)), 1);
}

// A `sleep` that survived would keep the output open, and these tests would not end.

#[test]
fn a_failure_ends_the_others_and_gives_its_status() {
    let script = "[ $TUTTI_RANK = 1 ] && exit 7; trap '' TERM; sleep 1000; :";
    let outcome = Outcome::of(&mut shell("-n 3 --grace 0.1", script)).failed_with("rank 1 (pid ");
    assert_eq!(outcome.code, Some(7));
    assert_eq!(Outcome::of(&mut shell("-n 1", "kill -9 $$")).failed_with("SIGKILL").code, Some(137));
}

#[test]
fn the_others_may_finish_within_the_grace_or_with_keep_going() {
    for flags in ["-n 2 --grace 1000", "-n 2 --grace 0 --keep-going"] {
        let outcome = Outcome::of(&mut shell(flags, "[ $TUTTI_RANK = 0 ] && exit 3; sleep 0.3; echo done"));
        assert_eq!((outcome.code, outcome.stdout.as_str()), (Some(3), "done\n"));
    }
}

#[test]
fn no_rank_or_child_of_one_outlives_the_launcher() {
    for (signal, to_group, code) in
        [(Signal::KILL, false, None), (Signal::TERM, false, Some(143)), (Signal::TERM, true, Some(143))]
    {
        let mut command = shell("-n 2 --grace 0.1", "trap '' TERM; sleep 1000 & echo started; wait");
        let mut launcher = command.process_group(0).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(launcher.stdout.take().unwrap());
        assert_eq!(output.by_ref().lines().take(2).count(), 2);
        let send = if to_group { kill_process_group } else { kill_process };
        send(Pid::from_child(&launcher), signal).unwrap();
        assert_eq!(launcher.wait().unwrap().code(), code);
        assert_eq!(output.lines().count(), 0);
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = Outcome::of(&mut tutti("completions bash")).succeeded().stdout
        + "COMP_WORDS=(tutti run --ke) COMP_CWORD=2; _tutti tutti --ke run; echo $COMPREPLY";
    assert_eq!(Outcome::of(Command::new("bash").args(["-c", &script])).succeeded().stdout, "--keep-going\n");
}

#[test]
fn bad_input_is_refused() {
    let missing =
        Outcome::of(&mut tutti("run -n 2 /no/such/program")).failed_with("cannot start /no/such/program");
    assert_eq!(missing.code, Some(127));
    Outcome::of(&mut tutti("run -n 0 true")).failed_with("1..=4096");
    Outcome::of(&mut tutti("run -n 1 --grace soon true")).failed_with("seconds");
}
