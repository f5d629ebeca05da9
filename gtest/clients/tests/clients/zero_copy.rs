//! Scenarios on zero-copy buffers. Ranks are processes here, so each has a heap of its own.

use std::process::Command;

use crate::api::scenario as api;
use crate::support::run;

/// The ranks that have such buffers, as bits: all, and then the even ones.
const CHOICES: [u8; 2] = [0xff, 0x55];

macro_rules! scenarios {
    ($($name:ident of $program:ident on $ranks:expr;)+) => {$(
        #[test]
        fn $name() {
            for (ranks, chosen) in $ranks.into_iter().flat_map(|ranks| CHOICES.map(|chosen| (ranks, chosen))) {
                let mut scenario = $program(stringify!($name), ranks);
                // Buffers that count as too large for the caches are always lent.
                run(scenario.env("ZERO_COPY_RANKS", chosen.to_string()).env("UCC_TL_SHM_STREAM_FROM", "0"));
            }
        }
    )+};
}

fn faults(name: &str, ranks: u32) -> Command {
    crate::faults::scenario(name, ranks, "shm")
}

scenarios! {
    every_collective of api on [2, 5];
    persistent_requests of api on [3];
    no_rank_may_read_the_others of faults on [3];
    a_death_before_a_call_is_named of faults on [4];
    a_death_during_a_call_is_named of faults on [4];
    a_late_peer_writes_nothing of faults on [3];
    leaving_after_a_timeout_times_the_others_out of faults on [3];
    mismatches_show_both_calls of faults on [3];
    peers_read_in_place of faults on [2];
    two_senders_do_not_wait_for_each_other of faults on [2];
    a_late_peer_never_gets_new_data of faults on [2, 3];
}
