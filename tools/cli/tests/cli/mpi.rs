//! `tutti run --mpi` in an installed tree whose libraries are empty test doubles.
//!
//! The real launchers start ranks on another host, which inherit nothing. `srun` is a test double.

use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

use crate::{Outcome, TUTTI, tutti};

const UNUSED: &str = "no rank on this host reached Tutti";
const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
/// A rank, which prints its host, its arguments and what it was passed.
const RANK: &str = "#!/bin/sh\necho $(uname -n) $@ $LD_PRELOAD $UCC_TLS\n";

struct Tree {
    _directory: TempDir,
    root: PathBuf,
}

impl Tree {
    fn new() -> Self {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let root = directory.path().canonicalize().unwrap();
        ["bin", "lib"].iter().for_each(|name| fs::create_dir(root.join(name)).unwrap());
        fs::hard_link(TUTTI, root.join("bin/tutti")).unwrap();
        symlink("/bin/echo", root.join("bin/srun")).unwrap();
        let front = root.join("lib/libtutti_mpi.so");
        Outcome::of(Command::new("cc").args(["-shared", "-xc", "/dev/null", "-o"]).arg(&front)).succeeded();
        fs::copy(front, root.join("lib/libucc.so.1")).unwrap();
        let tree = Self { _directory: directory, root };
        tree.write_script("rank", RANK);
        tree
    }

    /// Another process writes it, as a file that this one had open could be busy in a forked child.
    fn write_script(&self, name: &str, text: &str) {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"printf %s "$1" >"$0" && chmod +x "$0""#]).arg(self.root.join(name)).arg(text);
        Outcome::of(&mut shell).succeeded();
    }

    fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).env_clear().env("PATH", env!("PATH")).env("HOME", &self.root);
        command.current_dir(&self.root).env("UCC_TLS", "shm");
        command
    }

    fn run(&self, arguments: &[&str]) -> Command {
        let program = self.root.join("bin/tutti");
        self.command(&[&[program.to_str().unwrap(), "run", "--mpi", "--"], arguments].concat())
    }

    /// Starts `launcher` on the first of two hosts.
    fn on_hosts(&self, launcher: &Path, arguments: &str) -> Command {
        let hosts = format!("{REPOSITORY}/tools/netns/hosts");
        let mut command = self.command(&["timeout", "120", &hosts, "--ranks", "4", "--launcher"]);
        command.env("PRTE_MCA_hwloc_default_binding_policy", "none");
        command.args(["bin/tutti", "run", "--mpi", "--"]).arg(launcher).args(arguments.split(' '));
        command
    }

    /// The sorted lines of a command's output, without the directory of the libraries.
    #[track_caller]
    fn lines(&self, command: &mut Command) -> Vec<String> {
        let output = Outcome::of(command).succeeded().stdout;
        let directory = format!("{}/lib/", self.root.display());
        let mut lines: Vec<_> = output.lines().map(|line| line.replace(&directory, "")).collect();
        lines.sort();
        lines
    }
}

/// `launcher` if it exists and hosts can be built. Otherwise the test is to be skipped.
fn usable(launcher: PathBuf) -> Option<PathBuf> {
    let has_hosts = Command::new(format!("{REPOSITORY}/tools/netns/hosts")).arg("true").output();
    let reason = if !launcher.exists() {
        format!("there is no {}", launcher.display())
    } else if !has_hosts.is_ok_and(|output| output.status.success()) {
        "it needs iproute2 and user namespaces".into()
    } else {
        return Some(launcher);
    };
    assert!(env::var("CI").as_deref() != Ok("true"), "CI never skips, but {reason}");
    // Past the capture of the test's output.
    _ = writeln!(io::stderr(), "SKIPPED {}: {reason}", std::thread::current().name().unwrap_or("a test"));
    None
}

/// A file that `make test` has had `tools/mpi-bench/fetch-peer` put in the cache.
fn cached(file: &str) -> Option<PathBuf> {
    let path = |variable| env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user_cache = path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
    let cache = path("TUTTI_CACHE").or_else(|| Some(user_cache?.join("tutti"))).unwrap_or_default();
    usable(Path::new(REPOSITORY).join(cache).join(file))
}

#[test]
fn any_command_gets_the_front_and_keeps_its_status() {
    let tree = Tree::new();
    let mut command = tree.run(&["sh", "-c", "echo $LD_PRELOAD $OMPI_MCA_coll_ucc_enable; exit 5"]);
    let outcome = Outcome::of(command.env("LD_PRELOAD", "libm.so.6"));
    assert_eq!(outcome.stdout, format!("libm.so.6:{}/lib/libtutti_mpi.so\n", tree.root.display()));
    assert_eq!((outcome.code, outcome.stderr.as_str()), (Some(5), ""));
    assert_eq!(
        tree.lines(&mut tree.run(&["echo", "-n2", "a  b", ":", "--export=c"])),
        ["-n2 a  b : --export=c"]
    );
    assert_eq!(tree.lines(&mut tree.run(&["echo", "--export=c"])), ["--export=c"]);
    let mut command = tree.run(&["env", "LD_PRELOAD=libm.so.6", "printenv", "LD_PRELOAD"]);
    assert_eq!(tree.lines(&mut command), ["libm.so.6:libtutti_mpi.so"]);
}

fn check_open_mpi(mpirun: &Path) {
    let tree = Tree::new();
    let job = |arguments: &str| tree.on_hosts(mpirun, &arguments.replace("@", "-H host1:4 -n 1"));
    let plain = "host1 a libtutti_mpi.so shm";
    let own = "host1 b libm.so.6:libtutti_mpi.so tcp";

    let mut mpmd =
        job("@ ./rank a : -x LD_PRELOAD=libm.so.6 -x UCC_TLS=tcp @ ./rank b : @ ./rank c --app app");
    fs::write(
        tree.root.join("app"),
        "# Two programs\n-H host1:4 -n 1 ./rank a\n\n-H host1:4 -x UCC_TLS=tcp \
                                      -x LD_PRELOAD=libm.so.6 -n 1 ./rank b\n",
    )
    .unwrap();
    assert_eq!(tree.lines(&mut mpmd), [plain, own, "host1 c --app app libtutti_mpi.so shm"]);
    assert_eq!(tree.lines(&mut job("--app app")), [plain, own]);
    assert_eq!(
        tree.lines(&mut job("--mca mca_base_env_list LD_PRELOAD=libm.so.6;UCC_TLS=tcp @ ./rank b")),
        [own]
    );

    tree.write_script(
        "mpirun",
        &format!("#!/bin/sh\nexec '{}' -x HOME -H host1 -n 1 \"$1\" a\n", mpirun.display()),
    );
    assert_eq!(tree.lines(&mut tree.on_hosts("./mpirun".as_ref(), "./rank")), [plain]);

    fs::create_dir(tree.root.join(".openmpi")).unwrap();
    fs::write(tree.root.join(".openmpi/mca-params.conf"), "mca_base_env_list = UCC_TLS=tcp\n").unwrap();
    assert_eq!(tree.lines(job("@ ./rank b").env("LD_PRELOAD", "libm.so.6")), [own]);
}

#[test]
fn open_mpi_5_passes_the_variables() {
    let Some(mpirun) = cached("openmpi/bin/mpirun") else { return };
    check_open_mpi(&mpirun);
    let tree = Tree::new();
    let mut mpmd = tree.on_hosts(&mpirun, "-x UCC_TLS=tcp -H host1 -n 1 ./rank a : -H host1 -n 1 ./rank b");
    assert_eq!(tree.lines(&mut mpmd), ["host1 a libtutti_mpi.so tcp", "host1 b libtutti_mpi.so tcp"]);
}

#[test]
fn the_open_mpi_of_debian_passes_the_variables() {
    let Some(mpirun) = usable("/usr/bin/mpirun.openmpi".into()) else { return };
    check_open_mpi(&mpirun);
}

#[test]
fn oshrun_gets_libucc() {
    let Some(oshrun) = cached("openmpi/bin/oshrun") else { return };
    let tree = Tree::new();
    let arguments = "-H host1 -n 1 printenv LD_PRELOAD OMPI_MCA_scoll_ucc_enable OMPI_MCA_scoll_ucc_priority";
    let mut command = tree.on_hosts(&oshrun, arguments);
    assert_eq!(tree.lines(command.env("OMPI_MCA_scoll_ucc_priority", "40")), ["1", "40", "libucc.so.1"]);
}

#[test]
fn hydra_passes_the_variables() {
    let Some(mpiexec) = cached("mpich/bin/mpiexec") else { return };
    let tree = Tree::new();
    let job = |arguments: &str| tree.on_hosts(&mpiexec, &format!("-hosts host1 {arguments}"));
    let plain = "host1 a libtutti_mpi.so shm";
    let own = "host1 b libm.so.6:libtutti_mpi.so shm";
    assert_eq!(tree.lines(&mut job("-n 1 ./rank a : -env LD_PRELOAD libm.so.6 -n 1 ./rank b")), [plain, own]);
    assert_eq!(tree.lines(&mut job("-genvnone -genv LD_PRELOAD=libm.so.6 -n 1 ./rank b")), [own]);
    assert_eq!(tree.lines(&mut job("-n 1 -envnone ./rank a : -envlist HOME -n 1 ./rank a")), [plain, plain]);
    assert_eq!(tree.lines(job("-n 1 ./rank a").env("HYDRA_ENV", "none")), [plain]);
    fs::write(tree.root.join("app"), "-envnone -n 1 ./rank a\n-env LD_PRELOAD libm.so.6 -n 1 ./rank b\n")
        .unwrap();
    assert_eq!(tree.lines(&mut job("-configfile app")), [plain, own]);
}

#[test]
fn the_export_list_of_srun_is_extended() {
    let tree = Tree::new();
    let line = |arguments: &str| {
        tree.lines(tree.run(&["bin/srun"]).args(arguments.split(' '))).concat().replace("TUTTI_WITNESS", "W")
    };
    assert_eq!(line("-N2 -l app --export=a"), "-N2 -l app --export=a");
    assert_eq!(line("-p test --export=NONE app"), "-p test --export LD_PRELOAD,W,UCC_TLS app");
    assert_eq!(
        line("--export A,LD_PRELOAD=libm.so.6 app : --export=ALL app"),
        "--export A,LD_PRELOAD=libm.so.6:libtutti_mpi.so,W,UCC_TLS app : --export ALL app"
    );
    let mut in_batch = tree.run(&["printenv", "SLURM_EXPORT_ENV"]);
    assert_eq!(tree.lines(in_batch.env("SLURM_EXPORT_ENV", "NONE")), ["LD_PRELOAD,TUTTI_WITNESS,UCC_TLS"]);
}

#[test]
fn it_says_when_no_rank_reached_tutti() {
    let tree = Tree::new();
    let stderr =
        |arguments: &[&str]| Outcome::of(tree.run(arguments).env_remove("UCC_TLS")).succeeded().stderr;
    assert!(stderr(&["true"]).contains(UNUSED));
    assert!(!stderr(&[TUTTI, "perf", "barrier", "--ranks", "2", "--no-bind", "-n", "1"]).contains(UNUSED));
}

#[test]
fn libucc_names_the_tree() {
    let tree = Tree::new();
    let mut command = tutti("run --mpi --libucc");
    command.arg(tree.root.join("lib/libucc.so.1")).args(["printenv", "LD_PRELOAD"]);
    assert_eq!(tree.lines(&mut command), ["libtutti_mpi.so"]);
    fs::remove_file(tree.root.join("lib/libtutti_mpi.so")).unwrap();
    Outcome::of(&mut command).failed_with("no libtutti_mpi.so beside");
}

#[test]
fn a_library_that_cannot_be_preloaded_is_refused() {
    let tree = Tree::new();
    let spaced = tree.root.join("my lib");
    fs::rename(tree.root.join("lib"), &spaced).unwrap();
    Outcome::of(&mut tree.run(&["true"])).failed_with("--libucc");
    Outcome::of(tutti("run --mpi --libucc").arg(spaced.join("libucc.so.1")).arg("true"))
        .failed_with("a space or a colon");
    Outcome::of(&mut tutti("run --mpi --libucc /no/such/file true")).failed_with("cannot find /no/such/file");
    Outcome::of(&mut tutti("run --mpi -n 2 true")).failed_with("cannot be used with");
    Outcome::of(&mut tutti("run true")).failed_with("--ranks");
}
