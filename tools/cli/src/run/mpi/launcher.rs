//! Tells MPI launchers apart without running them.

use std::path::{Path, PathBuf};
use std::{env, fs};

use memchr::memmem;

#[derive(Debug, PartialEq)]
pub enum Launcher {
    /// Open MPI's `mpirun`, installed under `prefix`. From version 5 it is PRRTE.
    OpenMpi {
        prefix: PathBuf,
        is_prrte: bool,
    },
    /// The `mpiexec` of MPICH, Intel MPI and their relatives.
    Hydra,
    Srun,
    /// Any other command, which may start one of the above.
    Unknown,
}

const OPENSHMEM_NAMES: [&str; 2] = ["oshrun", "shmemrun"];
const MPI_NAMES: [&str; 4] = ["mpirun", "mpiexec", "orterun", "prterun"];

impl Launcher {
    /// Both families, and sites' wrapper scripts, use the same names, so the file's contents decide.
    pub fn identify(program: &Path) -> Self {
        if has_name(program, &["srun"]) {
            return Self::Srun;
        }
        if !has_name(program, &MPI_NAMES) && !is_openshmem(program) {
            return Self::Unknown;
        }
        let Some(path) = locate(program) else { return Self::Unknown };
        let contents = fs::read(&path).unwrap_or_default();
        let has = |text: &str| memmem::find(&contents, text.as_bytes()).is_some();
        let prefix = path.ancestors().nth(2).unwrap_or(&path).to_owned();
        if !contents.starts_with(b"\x7fELF") {
            // Intel's `mpirun` is a script that hands its arguments to Hydra.
            if has("I_MPI_MPIRUN=") { Self::Hydra } else { Self::Unknown }
        } else if has("HYDRA_") {
            Self::Hydra
        } else if has("prterun") {
            Self::OpenMpi { prefix, is_prrte: true }
        } else if has("libopen-rte") || has("orterun") {
            Self::OpenMpi { prefix, is_prrte: false }
        } else {
            Self::Unknown
        }
    }
}

pub fn is_openshmem(program: &Path) -> bool {
    has_name(program, &OPENSHMEM_NAMES)
}

/// Distributions add suffixes, as in `mpirun.openmpi` and `mpiexec-3.2`.
fn has_name(program: &Path, names: &[&str]) -> bool {
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    name.split(['.', '-']).next().is_some_and(|stem| names.contains(&stem))
}

/// The file that running `program` would execute, with links resolved.
fn locate(program: &Path) -> Option<PathBuf> {
    if program.components().count() > 1 {
        return program.canonicalize().ok();
    }
    let search_path = env::var_os("PATH")?;
    let mut candidates = env::split_paths(&search_path).map(|directory| directory.join(program));
    let is_executable = |path: &PathBuf| rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
    candidates.find(|path| path.is_file() && is_executable(path))?.canonicalize().ok()
}
