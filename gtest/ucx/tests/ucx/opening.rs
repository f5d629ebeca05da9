//! When UCX is opened, and what that leaves alone.

use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use tutti::raw::{Context, Library, Threading};
use tutti::settings::Config;
use tutti::{Builder, Status};

fn is_loaded() -> bool {
    fs::read_to_string("/proc/self/maps").unwrap().contains("libucp.so")
}

fn own_status(field: &str) -> String {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix(field)).unwrap().trim().into()
}

fn caught_signals() -> u64 {
    // The C library keeps signals from 32 on for its threads.
    u64::from_str_radix(&own_status("SigCgt:"), 16).unwrap() & 0x7fff_ffff
}

fn threads() -> usize {
    own_status("Threads:").parse().unwrap()
}

pub fn the_programs_signal_handlers_stay() {
    let before = caught_signals();
    tutti::threads(2, |team| team.barrier().run()).unwrap();
    assert!(is_loaded());
    assert_eq!(caught_signals(), before);
}

pub fn it_opens_only_where_it_could_be_chosen() {
    let open = |more: &[(&str, &str)]| {
        let variables = [("UCC_TL_TCP_IFACE", "lo")].iter().chain(more);
        let config = Config::from_vars(None, variables.map(|&(name, value)| (name.into(), value.into())));
        let library = Library::new(config.clone(), Threading::MULTIPLE).unwrap();
        // The kernel counts a thread for a while after it has been joined.
        while threads() > 1 {
            thread::sleep(Duration::from_millis(1));
        }
        let context = Context::create(&library, config, None).unwrap();
        let during = threads();
        context.destroy();
        during
    };
    let has_rdma = fs::read_dir("/sys/class/infiniband_verbs").is_ok_and(|entries| entries.count() > 1);
    for unasked in
        [&[][..], &[("UCC_TLS", "all")], &[("UCC_TLS", "^shm")], &[("UCC_TL_UCP_LOG_LEVEL", "warn")]]
    {
        open(unasked);
        assert_eq!(is_loaded(), has_rdma, "{unasked:?}");
    }
    // UCX's own thread shows that it is open.
    let library = ("UCC_TL_UCP_LIBRARY", &*env::var("UCC_TL_UCP_LIBRARY").unwrap());
    assert!(open(&[library]) > open(&[("UCC_TLS", "^ucp")]));
    if library.1 == "libucp.so.0" {
        for (asked, without) in [("ucp,tcp", "tcp"), ("^tcp", "^tcp,ucp")] {
            assert!(open(&[("UCC_TLS", asked)]) > open(&[("UCC_TLS", without)]), "{asked}");
        }
        assert!(open(&[("UCC_TL_UCP_TUNE", "inf")]) > open(&[]));
    }
}

pub fn a_missing_library_is_named() {
    let builder = Builder::new().set("UCC_TL_UCP_LIBRARY", "/no/such/libucp.so").unwrap();
    let error = builder.threads(2, |team| team.barrier().run()).unwrap_err();
    assert_eq!(error.status(), Status::NoResource);
    assert!(error.message().contains("/no/such/libucp.so"), "{error}");
    builder.set("UCC_TLS", "all").unwrap().threads(2, |team| team.barrier().run()).unwrap();
}

pub fn it_keeps_to_the_chosen_devices() {
    if env::var_os("UCC_NET_DEVICES").is_some() {
        return Builder::new().threads(1, |team| team.barrier().run()).map(drop).unwrap();
    }
    for (devices, uses_tcp) in [("lo", true), ("absent0", false)] {
        let again = Command::new(env::current_exe().unwrap())
            .env_remove("UCX_NET_DEVICES")
            .envs([("UCC_NET_DEVICES", devices), ("UCX_TLS", "self,tcp"), ("UCC_TL_UCP_LOG_LEVEL", "info")])
            .output()
            .unwrap();
        let log = String::from_utf8_lossy(&again.stderr);
        let resources = log.lines().find_map(|line| line.split_once("endpoints, with "));
        assert_eq!(resources.map(|(_, list)| list.contains("tcp")), Some(uses_tcp), "{log}");
    }
}

/// UCX may use only its loopback transport, so no rank can reach another.
pub fn it_steps_aside_where_ucx_reaches_no_peer() {
    if env::var("UCX_TLS").as_deref() != Ok("self") {
        let again = Command::new(env::current_exe().unwrap())
            .env("UCX_TLS", "self")
            .env("UCC_TL_UCP_LOG_LEVEL", "info")
            .output()
            .unwrap();
        let log = String::from_utf8_lossy(&again.stderr);
        return assert!(again.status.success() && log.contains("for 3 endpoints"), "{log}");
    }
    let builder = Builder::new().set("UCC_TL_UCP_TUNE", "inf").unwrap();
    let error = builder.threads(3, |team| team.barrier().run()).unwrap_err();
    assert!(error.message().contains("set-up failed") && error.message().contains("tl/ucp"), "{error}");
    builder.set("UCC_TLS", "all").unwrap().threads(3, |team| team.barrier().run()).unwrap();
}
