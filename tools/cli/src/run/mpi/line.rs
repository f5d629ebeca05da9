//! Splits a launcher's command line into its programs, and each program's options from its command.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use super::launcher::Launcher;

// Options that take no value. Any other takes the next word, unless that is an option. Where a list lacks
// one, the program's name passes for its value, and the options end at the program's first plain argument.
const OPEN_MPI_SWITCHES: &str = "allow-run-as-root bind-to-core bind-to-socket bycore bynode byslot continuous \
    debug-daemons display-allocation display-map enable-recovery fwd-environment leave-session-attached \
    merge-stderr-to-stdout nolocal nooversubscribe noprefix oversubscribe pernode preload-binary q quiet \
    report-bindings s tag-output timestamp-output use-hwthread-cpus v verbose xml";
const HYDRA_SWITCHES: &str = "check_mpi disable-auto-cleanup disable-hostname-propagation disable-x enable-x \
    envall envnone genvall genvnone l ordered-output prepend-rank print-all-exitcodes print-rank-map rr v verbose";
const SRUN_SWITCHES: &str = "E H K O Q X contiguous exact exclusive k kill-on-bad-exit l label multi-prog \
    no-kill overcommit overlap oversubscribe preserve-env pty quiet s spread-job u unbuffered v verbose";
/// Options that take a name and a value.
const MCA_OPTIONS: [&str; 8] = ["mca", "gmca", "omca", "gomca", "pmixmca", "gpmixmca", "prtemca", "gprtemca"];

/// One of a launcher's options, with its values.
#[derive(Clone)]
pub struct Flag {
    pub word: String,
    pub values: Vec<String>,
}

impl Flag {
    pub fn new(word: &str, value: &str) -> Self {
        Self { word: word.into(), values: vec![value.into()] }
    }

    /// Launchers take most options with one dash or two.
    pub fn name(&self) -> &str {
        self.word.trim_start_matches('-')
    }

    /// The value that this option gives to Open MPI's `parameter`.
    pub fn mca_value(&mut self, parameter: &str) -> Option<&mut String> {
        let is_mca = MCA_OPTIONS.contains(&self.name());
        match &mut self.values[..] {
            [name, value] if is_mca && name == parameter => Some(value),
            _ => None,
        }
    }
}

/// One part of an MPMD line.
pub struct Program {
    pub flags: Vec<Flag>,
    pub command: Vec<OsString>,
}

/// The words of a line in a file. Quotes stay, and hold a word together, so joining loses nothing.
pub fn split(line: &[u8]) -> Vec<OsString> {
    let mut is_quoted = false;
    let words = line.split(|&byte| {
        is_quoted ^= byte == b'"';
        !is_quoted && byte.is_ascii_whitespace()
    });
    words.filter(|word| !word.is_empty()).map(|word| OsStr::from_bytes(word).into()).collect()
}

pub fn parse(launcher: &Launcher, words: &[OsString]) -> Vec<Program> {
    words.split(|word| word == ":").map(|words| parse_program(launcher, words)).collect()
}

pub fn join(programs: &[Program]) -> Vec<OsString> {
    let words_of = |program: &Program| -> Vec<OsString> {
        let options = program.flags.iter().flat_map(|flag| [&flag.word].into_iter().chain(&flag.values));
        options.map(OsString::from).chain(program.command.iter().cloned()).collect()
    };
    programs.iter().map(words_of).collect::<Vec<_>>().join(&OsString::from(":"))
}

fn parse_program(launcher: &Launcher, words: &[OsString]) -> Program {
    let mut text = words.iter().map_while(|word| word.to_str()).peekable();
    let mut flags = Vec::new();
    let mut used = 0;
    while let Some(word) = text.next_if(|word| word.starts_with('-') && *word != "--") {
        let mut flag = Flag { word: word.into(), values: Vec::new() };
        for _ in 0..most_values(launcher, &flag, text.peek().copied()) {
            flag.values.extend(text.next_if(|word| !word.starts_with('-')).map(String::from));
        }
        used += 1 + flag.values.len();
        flags.push(match word.split_once('=') {
            Some((word @ ("--export" | "--app" | "--x"), value)) if *launcher != Launcher::Unknown => {
                Flag::new(word, value)
            }
            _ => flag,
        });
    }
    Program { flags, command: words[used..].to_vec() }
}

fn most_values(launcher: &Launcher, flag: &Flag, next: Option<&str>) -> usize {
    let name = flag.name();
    let switches = match launcher {
        Launcher::OpenMpi { .. } if MCA_OPTIONS.contains(&name) => return 2,
        Launcher::OpenMpi { .. } => OPEN_MPI_SWITCHES,
        Launcher::Hydra if matches!(name, "env" | "genv") && !next.unwrap_or("").contains('=') => return 2,
        Launcher::Hydra => HYDRA_SWITCHES,
        // A short option with its value attached, as in `-n2`.
        Launcher::Srun if !flag.word.starts_with("--") && name.len() > 1 => return 0,
        Launcher::Srun => SRUN_SWITCHES,
        Launcher::Unknown => "",
    };
    usize::from(!name.contains('=') && !switches.split(' ').any(|switch| switch == name))
}
