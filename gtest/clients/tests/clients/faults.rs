//! Ranks that die, stall or disagree, and surroundings that are hostile. The programs are in `c/faults/`.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, thread};

use crate::support::{command, compile, outcome, repository, run, scratch, skip, ucx};

const OWN: &[&str] = &["shm", "tcp"];
const NETWORKS: &[&str] = &["tcp", "ucp"];
const TCP: &[&str] = &["tcp"];
const ALL: &[&str] = &["shm", "tcp", "ucp"];

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let files = "harness.c model.c describe.c faults/trial.c faults/deaths.c faults/waits.c faults/mismatches.c \
                 faults/surroundings.c faults/strangers.c faults/chaos.c faults/soak.c faults/setup.c \
                 faults/leaving.c faults/reproducible.c faults/zero_copy.c faults/load.c memory.c";
    let files: Vec<_> = files.split(' ').collect();
    compile("faults", &files, &repository("core/capi/include"), &scratch().join("libucc.so.1"))
});

/// Makes `command`, which ends with the program, run a scenario on one transport.
fn playing(mut command: Command, name: &str, ranks: u32, transport: &str) -> Command {
    command
        .args([name, &ranks.to_string()])
        .env("UCC_CROWDED", "y")
        .env("UCC_TLS", format!("self,{transport}"));
    if transport == "ucp" {
        command.envs(ucx().map(|library| ("UCC_TL_UCP_LIBRARY", library)));
    }
    command
}

pub fn scenario(name: &str, ranks: u32, transport: &str) -> Command {
    playing(command(&*PROGRAM), name, ranks, transport)
}

/// A scenario with a `/dev/shm` of this size to itself, in which it must leave nothing.
fn confined(name: &str, ranks: u32, transport: &str, size: &str) -> Command {
    confined_with(false, name, ranks, transport, size)
}

/// The same, perhaps with a network to itself.
fn confined_with(has_network: bool, name: &str, ranks: u32, transport: &str, size: &str) -> Command {
    let script = r#"mount -t tmpfs -o "size=$0" none /dev/shm && "$@" &&
                    ! { ls -A /dev/shm; tail -n +2 /proc/sysvipc/shm; } | grep ."#;
    let mut unshare = command("unshare");
    unshare.args(["--map-root-user", "--mount", "--ipc"]);
    if has_network {
        unshare.args(["--net", "sh", "-c", r#"ip link set lo up && exec "$@""#, "-"]);
    }
    unshare.args(["sh", "-c", script, size]).arg(&*PROGRAM);
    playing(unshare, name, ranks, transport)
}

/// Whether `probe` succeeds. If not, the test is to be skipped.
fn system_can(what: &str, probe: &mut Command) -> bool {
    let works = probe.output().is_ok_and(|output| output.status.success());
    if !works {
        skip(&format!("this system cannot {what}"));
    }
    works
}

/// Containers often have `unshare` but forbid its use.
fn can_confine() -> bool {
    let mount = ["--map-root-user", "--mount", "--ipc", "mount", "-t", "tmpfs", "none", "/dev/shm"];
    system_can("mount a /dev/shm in a user namespace", command("unshare").args(mount))
}

/// Runs a scenario on `count` hosts with `each` ranks.
fn on_hosts(name: &str, count: u32, each: u32) -> Option<String> {
    let board = tempfile::NamedTempFile::new_in(scratch()).unwrap();
    let mut hosts = command(repository("tools/netns/hosts"));
    hosts.env_remove("UCC_TL_TCP_IFACE").args(["--hosts", &count.to_string()]);
    hosts.args(["--ranks", &each.to_string()]).arg(&*PROGRAM);
    let transports = if each > 1 { "shm,tcp" } else { "tcp" };
    let mut probe = command(repository("tools/netns/hosts"));
    system_can("build namespace hosts, which takes iproute2 and user namespaces", probe.arg("true"))
        .then(|| run(playing(hosts, name, count * each, transports).arg(board.path())))
}

/// These tests mostly wait, so all transports run at once.
fn on_each(transports: &[&str], test: impl Fn(&str) + Sync) {
    let mut transports = transports.to_vec();
    if transports.contains(&"ucp") && ucx().is_none() {
        skip(
            "tl/ucp is left out, as UCX is missing; `make test` fetches it if micromamba or conda is on the PATH",
        );
        transports.retain(|&transport| transport != "ucp");
    }
    thread::scope(|scope| transports.iter().for_each(|transport| _ = scope.spawn(|| test(transport))));
}

macro_rules! scenarios {
    ($($name:ident on $ranks:literal over $transports:ident;)+) => {$(
        #[test]
        fn $name() {
            on_each($transports, |tl| print!("{}", run(&mut scenario(stringify!($name), $ranks, tl))));
        }
    )+};
}

scenarios! {
    // deaths.c
    a_death_before_a_call_is_named on 4 over ALL;
    a_death_during_a_call_is_named on 4 over ALL;
    a_forked_child_hides_no_death on 3 over OWN;
    ranks_that_finish_and_go_fail_nobody on 5 over ALL;
    the_last_of_its_neighbours_to_go_is_heard on 8 over OWN;
    leaving_early_is_named on 2 over OWN;
    exit_handlers_may_make_calls on 2 over OWN;
    a_shrink_outlives_another_death on 5 over ALL;
    // leaving.c
    a_lone_rank_that_finished_may_vanish on 4 over NETWORKS;
    a_lone_rank_that_did_not_finish_is_named on 4 over NETWORKS;
    a_call_that_its_leavers_have_forgotten_succeeds on 4 over ALL;
    a_root_may_leave_40000_rounds_ahead on 2 over TCP;
    closed_standard_streams_stay_out_of_use on 3 over OWN;
    // waits.c
    stopped_and_slow_ranks_are_waited_for on 3 over ALL;
    a_late_peer_writes_nothing on 3 over ALL;
    leaving_after_a_timeout_times_the_others_out on 3 over ALL;
    // mismatches.c
    mismatches_show_both_calls on 3 over ALL;
    a_sender_that_finished_learns_of_a_mismatch on 2 over ALL;
    // surroundings.c
    one_rank_may_not_read_the_others on 3 over OWN;
    no_rank_may_read_the_others on 3 over OWN;
    forks_and_signals_disturb_nothing on 3 over OWN;
    too_few_descriptors_fail_all_ranks_alike on 3 over OWN;
    too_little_memory_fails_all_ranks_alike on 3 over OWN;
    a_child_cleans_up_whatever_its_parent_was_doing on 2 over ALL;
    // load.c
    progress_does_not_poll_every_request on 2 over ALL;
    many_requests_end_in_any_order on 3 over ALL;
    many_requests_time_out on 2 over ALL;
    // UCX reports no error if it has no memory for a wire-up message.
    no_memory_for_early_messages_is_an_error on 2 over OWN;
    // reproducible.c
    reproducible_sums_have_the_same_bits on 5 over ALL;
    floating_point_modes_change_no_bits on 3 over OWN;
    // strangers.c
    strangers_disturb_nothing on 3 over OWN;
}

#[test]
fn a_stall_is_reported_once() {
    on_each(OWN, |transport| {
        let log = run(&mut scenario("a_stall", 5, transport));
        assert_eq!(log.matches("stall: barrier").count(), 1, "{log}");
        for part in
            ["never entered it: rank 1", "is alive; its last call was allreduce", "in it: ranks 0, 2, 4"]
        {
            assert!(log.contains(part), "{log}");
        }
        assert!(
            log.lines().any(|line| line.contains("rank 3 (") && line.contains("does not answer")),
            "{log}"
        );
    });
}

#[test]
fn threads_count_as_users_of_cores() {
    if thread::available_parallelism().unwrap().get() < 2 {
        return skip("two ranks need a core each");
    }
    run(&mut scenario("threads_count_as_users_of_cores", 2, "shm"));
}

#[test]
fn a_small_dev_shm_is_enough() {
    if can_confine() {
        on_each(OWN, |transport| _ = run(&mut confined("every_size", 3, transport, "64k")));
    }
}

#[test]
fn a_death_during_set_up_hangs_nobody_and_leaves_nothing() {
    if can_confine() {
        for ranks in [2, 3] {
            on_each(OWN, |transport| _ = run(&mut confined("a_death_during_set_up", ranks, transport, "1g")));
        }
    }
}

#[test]
fn reproducible_sums_have_the_same_bits_across_hosts() {
    on_hosts("reproducible_sums_have_the_same_bits", 2, 2);
}

#[test]
fn another_user_is_turned_away() {
    if run(Command::new("id").arg("-u")).trim() != "0" {
        return skip("only root can become another user");
    }
    run(&mut scenario("another_user_is_turned_away", 2, "shm"));
}

#[test]
fn a_lost_host_is_named() {
    print!("{}", on_hosts("a_lost_host_is_named", 3, 1).unwrap_or_default());
}

#[test]
fn a_death_on_another_host_is_named() {
    print!("{}", on_hosts("a_death_on_another_host_is_named", 3, 1).unwrap_or_default());
}

#[test]
fn a_root_may_take_its_network_with_it() {
    on_hosts("a_root_may_take_its_network_with_it", 2, 1);
}

#[test]
fn an_outage_during_a_call_is_sat_out() {
    if let Some(log) = on_hosts("an_outage_during_a_call_is_sat_out", 3, 1) {
        assert!(
            log.contains("stall: allreduce") && log.contains("on a host that cannot be reached"),
            "{log}"
        );
    }
}

#[test]
fn strangers_from_the_network_disturb_nothing() {
    on_hosts("strangers_disturb_nothing", 2, 1);
}

#[test]
fn only_mpi_aborts() {
    // A test double, which has the name of an MPI library and calls `ucc_init`.
    let libmpi = scratch().join("libmpi.so.0");
    let (source, include) =
        (repository("gtest/clients/c/faults/libmpi_double.c"), repository("core/capi/include"));
    run(Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&libmpi, &source]).arg("-I").arg(include));
    let libmpi = libmpi.to_str().unwrap();
    for (variables, aborts) in [
        (&[("PREFIX", "OMPI")][..], true),
        (&[("PREFIX", "OSHMEM")], true),
        (&[("CALLER", libmpi)], true),
        (&[("UCC_ON_ERROR", "abort")], true),
        (&[("PREFIX", "OMPI"), ("UCC_ON_ERROR", "return")], false),
        (&[("LD_PRELOAD", libmpi), ("OMPI_COMM_WORLD_SIZE", "2"), ("PMI_RANK", "0")], false),
    ] {
        let mut client = scenario("a_refusal_and_then_a_failure", 2, "shm");
        let ending =
            outcome(client.env_remove("PREFIX").env_remove("CALLER").envs(variables.iter().copied()));
        let (Ok(log) | Err(log)) = &ending;
        assert!(log.contains("the refusal returned") && log.contains("rank 1 ("), "{variables:?}: {log}");
        assert_eq!(
            (ending.is_err(), log.contains("rank 0: Aborted")),
            (aborts, aborts),
            "{variables:?}: {log}"
        );
    }
}

fn number(variable: &str, default: u32) -> u32 {
    env::var(variable).map_or(default, |text| text.parse().expect(variable))
}

#[test]
fn chaos() {
    let probe = ["--map-root-user", "--net", "sh", "-c", "ip link set lo up && ss -HKt"];
    if !can_confine() || !system_can("use ip and ss in a network namespace", command("unshare").args(probe)) {
        return;
    }
    let first = number("TUTTI_CHAOS_SEED", 0);
    let seeds = first..first + number("TUTTI_CHAOS_RUNS", 24);
    // UCX does not always outlive a kill at a random moment (see docs/failures.md), so it gets none.
    let transport_of = |seed: u32| {
        let choices = match seed / 3 % 4 {
            0 | 3 => ["shm", "tcp", "tcp"],
            _ => ["shm", "tcp", "ucp"],
        };
        choices[seed as usize % 3]
    };
    on_each(ALL, |transport| {
        let mut slowest = (0.0, 0);
        for seed in seeds.clone().filter(|&seed| transport_of(seed) == transport) {
            let mut isolated = confined_with(true, "chaos", 3 + seed / 5 % 4, transport, "1g");
            let log = run(isolated.env("SEED", seed.to_string()));
            for delay in log.lines().filter_map(|line| line.strip_prefix("detected after ")) {
                let delay = (delay.parse().unwrap(), seed);
                slowest = if delay > slowest { delay } else { slowest };
            }
        }
        if slowest.0 > 0.0 {
            println!(
                "{transport}: the slowest survivor knew of a death after {} s (seed {})",
                slowest.0, slowest.1
            );
        }
    });
}

#[test]
fn soak() {
    let seconds = number("TUTTI_SOAK_SECONDS", 3).to_string();
    on_each(OWN, |tl| print!("{tl}: {}", run(scenario("soak", 3, tl).env("SECONDS_TO_SOAK", &seconds))));
}
