//! The MPIs that the front is tested under: finding each, building against it, and launching.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Debian's MPICH 4.
    SystemMpich,
    /// Debian's Open MPI 4.1.
    SystemOpenMpi,
    OpenMpi,
    Mpich,
    /// MPICH under the standard ABI.
    MpichAbi,
    IntelMpi,
}

pub struct Host {
    pub kind: Kind,
    prefix: PathBuf,
}

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// The front, which cargo builds beside this test.
pub fn front() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libtutti_mpi.so")
}

pub fn scratch(name: &str) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mpi");
    fs::create_dir_all(&directory).unwrap();
    directory.join(name)
}

/// Says why the calling test is skipped, past the capture of its output. In CI it fails instead.
pub fn skip<T>(reason: &str) -> Option<T> {
    assert!(env::var("CI").as_deref() != Ok("true"), "CI never skips, but {reason}");
    _ = writeln!(io::stderr(), "SKIPPED {}: {reason}", std::thread::current().name().unwrap_or("a test"));
    None
}

/// Where `tools/mpi-bench/fetch-peer` has put `name`.
pub fn fetched(name: &str) -> Option<PathBuf> {
    let path = |variable| env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user_cache = path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
    let cache = path("TUTTI_CACHE").or_else(|| Some(user_cache?.join("tutti")));
    let prefix = cache
        .map(|cache| repository("").join(cache).join(name))
        .filter(|prefix| prefix.join(".fetched").exists());
    prefix.or_else(|| skip(&format!("{name} is missing; `make test` fetches it if it can")))
}

/// Runs a command, and gives its output if it succeeds and also if it fails.
pub fn outcome(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() { Ok(text) } else { Err(format!("{text}\n{}", output.status)) }
}

pub fn run(command: &mut Command) -> String {
    outcome(command).unwrap_or_else(|text| panic!("{command:?}\n{text}"))
}

/// Builds a file once in each run of the tests.
pub fn build(name: &str, compiler: &str, source: &Path, flags: &[String]) -> PathBuf {
    static BUILT: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut built = BUILT.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    if !built.contains(name) {
        run(Command::new(compiler)
            .current_dir(scratch(""))
            .arg("-o")
            .arg(scratch(name))
            .arg(source)
            .args(flags));
        built.insert(name.into());
    }
    scratch(name)
}

pub fn source(file: &str) -> PathBuf {
    repository("gtest/mpi/programs").join(file)
}

pub fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

/// A command that sees none of the user's settings, nor cargo's library path.
pub fn command(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    for (name, _) in env::vars_os() {
        if ["UCC_", "UCX_", "_MCA_", "I_MPI_", "MPIR_CVAR_"]
            .iter()
            .any(|part| name.to_string_lossy().contains(part))
        {
            command.env_remove(name);
        }
    }
    command.env_remove("LD_LIBRARY_PATH");
    command
}

impl Host {
    /// Without it the test is to be skipped.
    pub fn find(kind: Kind) -> Option<Self> {
        let system = |package: &str, wrapper: &str| {
            let is_installed = Path::new("/usr/bin").join(wrapper).exists();
            is_installed
                .then(|| "/usr".into())
                .or_else(|| skip(&format!("Debian's {package} are not installed")))
        };
        let prefix = match kind {
            Kind::SystemMpich => system("mpich and libmpich-dev", "mpicc.mpich"),
            Kind::SystemOpenMpi => system("openmpi-bin and libopenmpi-dev", "mpicc.openmpi"),
            Kind::OpenMpi => fetched("openmpi"),
            Kind::Mpich | Kind::MpichAbi => fetched("mpich"),
            Kind::IntelMpi => fetched("intelmpi"),
        }?;
        Some(Self { kind, prefix })
    }

    pub fn is_open_mpi(&self) -> bool {
        matches!(self.kind, Kind::SystemOpenMpi | Kind::OpenMpi)
    }

    /// Whether it has a progress hook, so that the front serves its non-blocking calls.
    pub fn has_hook(&self) -> bool {
        self.is_open_mpi() || self.kind == Kind::Mpich
    }

    pub fn library(&self) -> PathBuf {
        match self.kind {
            Kind::SystemOpenMpi => "libmpi.so.40".into(),
            _ => self.prefix.join("lib/libmpi.so"),
        }
    }

    /// Debian's MPIs have working wrappers. The others' would call compilers that are not installed.
    fn build(
        &self,
        name: &str,
        [wrapper, compiler]: [&str; 2],
        file: &str,
        flags: &str,
        libraries: &str,
    ) -> PathBuf {
        let (name, mut flags) = (format!("{name}-{:?}", self.kind), words(flags));
        let prefix = self.prefix.display();
        let compiler = match self.kind {
            Kind::SystemMpich => format!("{wrapper}.mpich"),
            Kind::SystemOpenMpi => format!("{wrapper}.openmpi"),
            _ => {
                flags.extend(
                    ["include/mpi/gfortran/11.1.0", "include"]
                        .map(|directory| format!("-I{prefix}/{directory}")),
                );
                flags.extend([format!("-L{prefix}/lib"), format!("-Wl,-rpath,{prefix}/lib")]);
                flags.extend(words(libraries));
                compiler.into()
            }
        };
        build(&name, &compiler, &source(file), &flags)
    }

    /// Builds a C file of `programs`.
    pub fn compile(&self, stem: &str, extra: &str) -> PathBuf {
        let flags =
            format!("-std=gnu11 -O1 -Wall -Wextra -Werror -Wno-stringop-overflow -pthread -ldl {extra}");
        let library = if self.kind == Kind::MpichAbi { "-DMPI_ABI -lmpi_abi" } else { "-lmpi" };
        self.build(stem, ["mpicc", "cc"], &format!("{stem}.c"), &flags, library)
    }

    /// The bindings that gfortran 12 can use. Modules are tied to their compiler: those of conda-forge's MPICH
    /// need gfortran 15, and Intel's `mpi_f08` needs Intel's.
    pub fn fortran_bindings(&self) -> &'static [&'static str] {
        match self.kind {
            Kind::Mpich => &["MPIF"],
            Kind::IntelMpi => &["MPIF", "MODULE"],
            _ => &["MPIF", "MODULE", "F08"],
        }
    }

    /// Builds `bindings.F90` for one binding, unless the test is to be skipped.
    pub fn compile_fortran(&self, binding: &str) -> Option<PathBuf> {
        if Command::new("gfortran").arg("--version").output().is_err() {
            return skip("gfortran is not installed");
        }
        let libraries = if self.is_open_mpi() {
            "-lmpi_usempif08 -lmpi_usempi_ignore_tkr -lmpi_mpifh -lmpi"
        } else {
            "-lmpifort -lmpi"
        };
        let flags = format!("-D{binding} -w -fallow-argument-mismatch");
        Some(self.build(
            &format!("bindings-{binding}"),
            ["mpif90", "gfortran"],
            "bindings.F90",
            &flags,
            libraries,
        ))
    }

    /// The launcher, which keeps to shared memory and loopback. Its ranks share the cores.
    fn launcher(&self, ranks: u32) -> Vec<String> {
        let (file, flags) = match self.kind {
            Kind::SystemOpenMpi | Kind::OpenMpi => (
                if self.kind == Kind::OpenMpi {
                    self.prefix.join("bin/mpirun")
                } else {
                    "/usr/bin/mpirun.openmpi".into()
                },
                "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl ^openib,ofi,uct,smcuda \
                 --mca osc ^ucx --mca mpi_yield_when_idle 1",
            ),
            Kind::Mpich | Kind::MpichAbi => (self.prefix.join("bin/mpiexec"), "-iface lo"),
            Kind::SystemMpich => ("/usr/bin/mpiexec.mpich".into(), "-iface lo"),
            Kind::IntelMpi => (self.prefix.join("bin/mpiexec"), "-host localhost"),
        };
        [file.display().to_string()].into_iter().chain(words(&format!("{flags} -n {ranks}"))).collect()
    }

    /// What every rank preloads.
    fn preload(&self, libraries: &[PathBuf]) -> String {
        let is_mpich = matches!(self.kind, Kind::SystemMpich | Kind::Mpich | Kind::MpichAbi);
        let shim = is_mpich.then(|| {
            build("yield.so", "cc", &repository("tools/mpi-bench/yield.c"), &words("-shared -fPIC -O2 -ldl"))
        });
        let paths: Vec<_> = libraries.iter().chain(&shim).map(|path| path.display().to_string()).collect();
        format!("LD_PRELOAD={}", paths.join(":"))
    }

    /// A job on this machine. What follows are variables for its ranks, and then the program.
    pub fn job(&self, ranks: u32, preload: &[PathBuf]) -> Command {
        let mut job = command("timeout");
        job.arg("200").args(self.launcher(ranks)).args(["env", &self.preload(preload), "UCC_CONFIG_FILE="]);
        let path = format!("{}/bin:{}", self.prefix.display(), env::var("PATH").unwrap_or_default());
        job.env("PATH", path).env("I_MPI_ROOT", &self.prefix).envs([
            ("OMPI_MCA_btl_tcp_if_include", "lo"),
            ("OMPI_MCA_oob_tcp_if_include", "lo"),
            ("UCX_TLS", "self,sm"),
            ("I_MPI_FABRICS", "shm"),
            ("I_MPI_HYDRA_IFACE", "lo"),
            ("I_MPI_PIN", "0"),
            ("I_MPI_THREAD_YIELD", "2"),
            ("I_MPI_SPIN_COUNT", "1"),
        ]);
        job
    }

    /// An Open MPI job on two hosts made of network namespaces, unless the test is to be skipped.
    pub fn job_on_two_hosts(&self, ranks_per_host: u32, ranks: u32) -> Option<Command> {
        let hosts = repository("tools/netns/hosts");
        if let Err(text) = outcome(command(&hosts).arg("true")) {
            return skip(&format!("network namespaces cannot be made: {text}"));
        }
        let mut job = command("timeout");
        job.arg("200")
            .arg(hosts)
            .args(["--launcher", "--ranks", &ranks_per_host.to_string()])
            .args(self.launcher(ranks));
        job.args(["env", &self.preload(&[front()]), "UCC_CONFIG_FILE="]);
        Some(job)
    }
}
