//! The shared object itself, and what it does where there is no MPI that it knows.

use std::process::Command;

use crate::hosts::{build, command, front, run, source, words};

#[test]
fn it_exports_only_mpi_names_in_pairs_and_imports_none() {
    let symbols = run(Command::new("nm").arg("-D").arg(front()));
    let names =
        |kind: &str| Vec::from_iter(symbols.lines().filter_map(|line| Some(line.split_once(kind)?.1)));
    let exported = names(" T ");
    for name in &exported {
        let twin = name.strip_prefix('P').map_or(format!("P{name}"), String::from);
        assert!(name.contains("MPI_") && exported.contains(&&*twin), "{name}");
    }
    // mpi4py takes this one as proof that an MPI is loaded.
    assert!(exported.contains(&"MPI_Allreduce_c") && !exported.contains(&"MPI_Get_version"));
    assert_eq!(names(" U ").iter().find(|name| name.contains("MPI")), None);
}

#[test]
fn a_program_without_mpi_is_unaffected() {
    assert_eq!(run(command("echo").arg("hello").env("LD_PRELOAD", front())), "hello\n");
}

#[test]
fn an_unknown_mpi_gets_every_call_and_that_is_said_once() {
    for (name, flag) in [("unknown", "-DPROFILING"), ("serial", "")] {
        let double = source("unknown_mpi.c");
        let library =
            build(&format!("lib{name}.so"), "cc", &double, &words(&format!("-shared -fPIC {flag}")));
        let program = build(name, "cc", &double, &["-DPROGRAM".into(), library.display().to_string()]);
        let log = run(command(program).env("LD_PRELOAD", front()));
        assert!(log.contains("got 216") && log.matches("tutti: every call is left to").count() == 1, "{log}");
    }
}
