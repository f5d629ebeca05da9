//! A directory of plugins, and jobs that run with it.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fs, thread};

use tempfile::TempDir;
use tutti_plugin_tests::{built, link};

pub const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
pub const RANKS: usize = 3;

pub type Variables<'a> = &'a [(&'a str, &'a str)];

/// Makes each rank of an allreduce ask the MC for memory.
pub const NEEDS_SCRATCH: Variables =
    &[("UCC_TL_SHM_TUNE", "allreduce:@gathered"), ("UCC_TL_SHM_KN_RADIX", "2")];

/// Compiles a C file of the checkout into a shared object.
pub fn compile(source: &str, include: &Path, object: &Path) {
    let flags = ["-O1", "-Wall", "-Werror", "-shared", "-fPIC", "-I"];
    let mut compiler = Command::new("cc");
    compiler.args(flags).arg(include).arg(Path::new(ROOT).join(source)).arg("-o").arg(object);
    assert!(compiler.status().unwrap().success(), "{source} does not compile");
}

fn compiled(source: &str) -> PathBuf {
    let name = Path::new(source).with_extension("so");
    let object = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name.file_name().unwrap());
    compile(source, &Path::new(ROOT).join("plugins/abi/include"), &object);
    object
}

/// The shared object that holds a component.
pub fn object_of(component: &str) -> PathBuf {
    static DGRAM: LazyLock<PathBuf> = LazyLock::new(|| compiled("plugins/example/c/dgram.c"));
    static DOUBLES: LazyLock<PathBuf> = LazyLock::new(|| compiled("gtest/plugins/c/doubles.c"));
    match &component[3..] {
        "dgram" => DGRAM.clone(),
        "double" => DOUBLES.clone(),
        "example" => built("tutti_tl_example"),
        "panicky" | "twostage" => built("doubles"),
        _ => built("bundle"),
    }
}

pub struct Site(TempDir);

impl Site {
    pub fn with(components: &[&str]) -> Self {
        let site = Self(TempDir::new().unwrap());
        components.iter().for_each(|component| _ = link(&object_of(component), site.0.path(), component));
        site
    }

    pub fn path(&self) -> String {
        fs::canonicalize(&self.0).unwrap().to_str().unwrap().into()
    }

    pub fn file(&self, component: &str) -> String {
        format!("{}/libtutti_{}.so", self.path(), component.replace('/', "_"))
    }

    /// Runs a job with this directory on the plugin path.
    pub fn run(&self, variables: Variables<'_>) -> Job {
        Job::run(RANKS, |_, rank| {
            _ = rank.env("UCC_PLUGIN_PATH", self.path()).envs(variables.iter().copied())
        })
    }

    /// The same on one rank, whose requests time out after `milliseconds`.
    pub fn run_alone(&self, milliseconds: u32, variables: Variables<'_>) -> Job {
        let program = Path::new(env!("CARGO_BIN_EXE_plugin-job"));
        Job::run_program(program, 1, milliseconds, |_, rank| {
            rank.env("UCC_PLUGIN_PATH", self.path()).envs(variables.iter().copied());
        })
    }
}

/// A job that has ended.
pub struct Job {
    /// Each rank's exit code, or `None` for a signal.
    pub codes: Vec<Option<i32>>,
    pub stdout: String,
    pub log: String,
}

impl Job {
    pub fn run(size: usize, prepare: impl Fn(usize, &mut Command)) -> Self {
        Self::run_program(Path::new(env!("CARGO_BIN_EXE_plugin-job")), size, 60_000, prepare)
    }

    pub fn run_program(
        program: &Path,
        size: usize,
        milliseconds: u32,
        prepare: impl Fn(usize, &mut Command),
    ) -> Self {
        static JOBS: AtomicU32 = AtomicU32::new(0);
        let name = format!("plugins-{}-{}", std::process::id(), JOBS.fetch_add(1, Ordering::Relaxed));
        let start = |rank: usize| {
            let mut command = Command::new(program);
            command.arg(milliseconds.to_string()).env_clear().stdout(Stdio::piped()).stderr(Stdio::piped());
            command.envs([
                ("TUTTI_JOB", &name),
                ("TUTTI_RANK", &rank.to_string()),
                ("TUTTI_SIZE", &size.to_string()),
            ]);
            command.envs([("UCC_COLL_TRACE", "diag"), ("UCC_CROWDED", "y"), ("UCC_TL_TCP_IFACE", "lo")]);
            prepare(rank, &mut command);
            let child = command.spawn().unwrap();
            thread::spawn(|| child.wait_with_output().unwrap())
        };
        let mut job = Self { codes: Vec::new(), stdout: String::new(), log: String::new() };
        for rank in Vec::from_iter((0..size).map(start)) {
            let output = rank.join().unwrap();
            job.codes.push(output.status.code());
            job.stdout += &String::from_utf8_lossy(&output.stdout);
            job.log += &String::from_utf8_lossy(&output.stderr);
        }
        job
    }

    #[track_caller]
    pub fn check(&self, holds: bool, what: &str) -> &Self {
        assert!(holds, "expected {what}\ncodes: {:?}\n{}\n{}", self.codes, self.stdout, self.log);
        self
    }

    #[track_caller]
    pub fn succeeded(&self) -> &Self {
        self.check(self.codes.iter().all(|&code| code == Some(0)), "success")
    }

    /// Every rank got an error, and none crashed.
    #[track_caller]
    pub fn failed_with(&self, status: &str, cause: &str) -> &Self {
        let is_it = |line: &str| line.starts_with(status) && line.contains(cause);
        self.check(self.codes.iter().all(|&code| code == Some(1)), "an error on every rank")
            .check(self.stdout.lines().any(is_it), &format!("{status} with {cause:?}"))
    }

    #[track_caller]
    pub fn printed(&self, text: &str) -> &Self {
        self.check(self.stdout.contains(text), text)
    }

    #[track_caller]
    pub fn logged(&self, text: &str) -> &Self {
        self.check(self.log.contains(text), text)
    }

    /// Every allreduce of this size went to these components.
    #[track_caller]
    pub fn ran(&self, bytes: usize, components: &str) -> &Self {
        let call = format!("init allreduce of {bytes} bytes");
        let lines = Vec::from_iter(self.log.lines().filter(|line| line.contains(&call)));
        self.check(!lines.is_empty() && lines.iter().all(|line| line.contains(components)), components)
    }

    /// The log, less the trace of collectives.
    pub fn complaints(&self) -> Vec<&str> {
        self.log.lines().filter(|line| !line.contains("coll_trace")).collect()
    }

    #[track_caller]
    pub fn was_quiet(&self) -> &Self {
        self.check(self.complaints().is_empty(), "no complaint")
    }

    #[track_caller]
    pub fn warned_once(&self, text: &str) -> &Self {
        let is_it = matches!(self.complaints()[..], [line] if line.contains("WARN") && line.contains(text));
        self.check(is_it, &format!("one line, with {text:?}"))
    }
}
