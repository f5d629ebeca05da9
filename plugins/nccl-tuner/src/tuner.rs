//! The rows of one communicator.

use std::env;
use std::ffi::{CString, c_int};
use std::path::PathBuf;

use tutti_tuner::{Algorithm, COLLECTIVES, Filter, NCCL_VARIABLE, Protocol, Row, Skipped, TunerFile};

use crate::log::Log;

/// What NCCL asks about.
pub struct Call {
    /// An index into [`COLLECTIVES`], or a collective that has no rows.
    pub collective: c_int,
    pub bytes: usize,
    pub pipe_ops: c_int,
    pub is_registered: bool,
}

/// A row that NCCL may be able to apply.
pub struct Choice {
    pub algorithm: Algorithm,
    pub row: Row,
    citation: CString,
}

pub struct Tuner {
    team: Filter,
    choices: Vec<Choice>,
    log: Log,
}

impl Tuner {
    /// Without a file that it can read, it leaves every choice to NCCL.
    pub fn new(ranks: usize, nodes: usize, log: Log) -> Self {
        let mut tuner =
            Self { team: Filter::lone_call(nodes as u32, ranks as u32), choices: Vec::new(), log };
        let named = env::var_os("UCC_TUNER_FILE").or_else(|| env::var_os(NCCL_VARIABLE));
        let Some(path) = named.filter(|path| !path.is_empty()).map(PathBuf::from) else {
            log.info(&format!("neither UCC_TUNER_FILE nor {NCCL_VARIABLE} names a file"));
            return tuner;
        };
        match TunerFile::read(&path) {
            Ok(file) => tuner.adopt(file, &path.to_string_lossy()),
            Err(why) => log.warn(&format!("cannot use the tuner file {}: {why}", path.display())),
        }
        tuner
    }

    fn adopt(&mut self, file: TunerFile, name: &str) {
        Skipped::warnings(&file.skipped, name).iter().for_each(|warning| self.log.warn(warning));
        let (rows, digest) = (file.rows.len(), file.digest());
        for row in file.rows {
            let on_team = Filter { pipe_ops: None, registered: None, ..row.filter };
            if let (Ok(algorithm), true) = (row.for_nccl(), on_team.covers(&self.team)) {
                let citation = CString::new(format!("{name}:{}: {row}", row.line)).unwrap_or_default();
                self.choices.push(Choice { algorithm, row, citation });
            }
        }
        let usable = self.choices.len();
        self.log
            .info(&format!("{name} has {rows} row(s) with digest {digest:016x}; {usable} can apply here"));
    }

    /// The first row that matches the call and whose pair NCCL has for it.
    pub fn choose(&self, call: &Call, is_available: impl Fn(Algorithm, Protocol) -> bool) -> Option<&Choice> {
        let (collective, _) = *COLLECTIVES.get(usize::try_from(call.collective).ok()?)?;
        let facts = Filter {
            pipe_ops: Some(call.pipe_ops as u32),
            registered: Some(call.is_registered),
            ..self.team
        };
        let choice = self.choices.iter().find(|Choice { algorithm, row, .. }| {
            row.collective == collective
                && row.bytes.contains(&(call.bytes as u64))
                && row.filter.covers(&facts)
                && is_available(*algorithm, row.protocol)
        })?;
        self.log.choice(call.bytes, &choice.citation);
        Some(choice)
    }
}
