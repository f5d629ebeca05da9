//! `tutti run --mpi`: starts Open MPI's launcher with Tutti in the place of UCC.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, kill_process};
use tutti::launch::WITNESS_VARIABLE;

use super::os::{Event, Signals};
use super::{cannot_start, exit_code};
use crate::complain;

/// Open MPI leaves UCC off, and ranks it below its own collectives. The user's variables outrank these.
const PARAMETERS: [(&str, &str); 4] = [
    ("OMPI_MCA_coll_ucc_enable", "1"),
    ("OMPI_MCA_coll_ucc_priority", "100"),
    ("OMPI_MCA_scoll_ucc_enable", "1"),
    ("OMPI_MCA_scoll_ucc_priority", "100"),
];

/// Open MPI's launchers, which take a variable to other hosts only if `-x` names it.
const LAUNCHERS: [&str; 4] = ["mpirun", "mpiexec", "oshrun", "shmemrun"];

pub fn main(launch: &[OsString], library: Option<&Path>) -> Result<ExitCode> {
    let mut preload = env::var_os("LD_PRELOAD").unwrap_or_default();
    preload.push(if preload.is_empty() { "" } else { ":" });
    preload.push(find_library(library)?);
    let name = format!("tutti-witness-{:016x}", fastrand::u64(..));
    let witness = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
    witness.set_nonblocking(true)?;

    let mut command = Command::new(&launch[0]);
    if Path::new(&launch[0]).file_stem().and_then(OsStr::to_str).is_some_and(|stem| LAUNCHERS.contains(&stem))
    {
        command.args(["-x", "LD_PRELOAD"]);
    }
    command.args(&launch[1..]).env("LD_PRELOAD", preload).env(WITNESS_VARIABLE, name);
    command.envs(PARAMETERS.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
    let code = see_through(&mut command)?;
    // The ranks of a job that failed may not have lived to report.
    if code == 0 && witness.recv(&mut []).is_err() {
        complain(format_args!(
            "no rank on this host ran a collective on Tutti. Open MPI must have been built with UCC, as \
             `ompi_info | grep 'coll: ucc'` shows, and `--mca coll_ucc_verbose 3` lists the calls that it keeps"
        ));
    }
    Ok(code.into())
}

fn find_library(given: Option<&Path>) -> Result<PathBuf> {
    let library = match given {
        Some(path) => path.canonicalize().with_context(|| format!("cannot find {}", path.display()))?,
        None => {
            let program = env::current_exe()?;
            let path = program.parent().unwrap_or(&program).with_file_name("lib").join("libucc.so.1");
            ensure!(
                path.exists(),
                "there is no {}. `cargo install` builds only this command: use the `tutti` of `make install` \
                 or of the tarball, or name Tutti's library with --libucc",
                path.display()
            );
            path
        }
    };
    ensure!(library.is_file(), "{} is not a file", library.display());
    ensure!(
        !library.to_string_lossy().contains([' ', ':']),
        "LD_PRELOAD cannot hold a path with a space or a colon, so move {}",
        library.display()
    );
    Ok(library)
}

/// Runs the launcher, passes signals on to it, and gives its exit code.
fn see_through(command: &mut Command) -> io::Result<u8> {
    let signals = Signals::intercept()?;
    signals.prepare(command, None);
    let mut launcher = match command.spawn() {
        Ok(launcher) => launcher,
        Err(cause) => return Ok(cannot_start(command.get_program(), &cause)),
    };
    loop {
        if let Some(status) = launcher.try_wait()? {
            return Ok(exit_code(status));
        }
        if let Event::Stop { signal, from_terminal: false } = signals.next(None) {
            kill_process(Pid::from_child(&launcher), signal)?;
        }
    }
}
