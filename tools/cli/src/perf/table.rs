//! nccl-tests' table, in which every line but a result starts with `#`.

use std::io::{self, Write};

use super::census::Census;
use super::{Flags, Row, layout};

const WIDTHS: [usize; 13] = [12, 12, 8, 6, 6, 7, 6, 6, 6, 7, 6, 6, 6];

pub struct Table<'a> {
    out: &'a mut dyn Write,
    bus_factor: f64,
    bus_bandwidths: Vec<f64>,
    wrong: u64,
}

impl<'a> Table<'a> {
    pub fn begin(out: &'a mut dyn Write, flags: &Flags, Census(members): &Census) -> io::Result<Self> {
        let Flags { collective, minbytes, maxbytes, iters, warmup_iters, check, .. } = flags;
        let step = match flags.stepfactor {
            0 | 1 => format!("{}(bytes)", flags.stepbytes),
            factor => format!("{factor}(factor)"),
        };
        writeln!(out, "# tutti {} {collective} on host memory", env!("CARGO_PKG_VERSION"))?;
        write!(out, "# nRanks {} minBytes {minbytes} maxBytes {maxbytes} step: {step}", members.len())?;
        writeln!(out, " warmup iters: {warmup_iters} iters: {iters} validation: {check}\n#")?;
        for (rank, member) in members.iter().enumerate() {
            writeln!(out, "#  Rank {rank:2} Pid {:7} on {}", member.pid, member.host())?;
        }
        writeln!(out, "#\n#{:53}{:^31}  {:>20}", "", "out-of-place", "in-place")?;
        let (names, units) = (["time", "algbw", "busbw", "#wrong"], ["(us)", "(GB/s)", "(GB/s)", ""]);
        for cells in [
            [&["size", "count", "type", "redop", "root"][..], &names, &names],
            [&["(B)", "(elements)", "", "", ""][..], &units, &units],
        ] {
            writeln!(out, "#{}", aligned(&cells.concat())[1..].trim_end())?;
        }
        let bus_factor = layout::bus_factor(*collective, members.len());
        Ok(Self { out, bus_factor, bus_bandwidths: Vec::new(), wrong: 0 })
    }

    pub fn add(&mut self, Row { case, bytes, trials }: &Row) -> io::Result<()> {
        let mut cells = vec![
            bytes.to_string(),
            case.count.to_string(),
            if case.kind.is_signal() { "none" } else { case.number.name }.into(),
            case.op.map_or("none".into(), |op| op.to_string()),
            case.root.map_or("-1".into(), |root| root.to_string()),
        ];
        for trial in trials {
            let bandwidth = if *bytes == 0 { 0.0 } else { *bytes as f64 / trial.seconds / 1e9 };
            let bus_bandwidth = bandwidth * self.bus_factor;
            cells.extend([fitted(trial.seconds * 1e6, 7), fitted(bandwidth, 6), fitted(bus_bandwidth, 6)]);
            cells.push(trial.wrong.map_or("N/A".into(), |wrong| wrong.to_string()));
            self.bus_bandwidths.push(bus_bandwidth);
            self.wrong += trial.wrong.unwrap_or(0);
        }
        writeln!(self.out, "{}", aligned(&cells))
    }

    /// Prints the footer, and gives the number of wrong elements.
    pub fn end(self) -> io::Result<u64> {
        let verdict = if self.wrong == 0 { "OK" } else { "FAILED" };
        let mean = self.bus_bandwidths.iter().sum::<f64>() / self.bus_bandwidths.len() as f64;
        writeln!(self.out, "# Out of bounds values : {} {verdict}", self.wrong)?;
        writeln!(self.out, "# Avg bus bandwidth    : {mean:.5}\n#")?;
        Ok(self.wrong)
    }
}

fn aligned(cells: &[impl AsRef<str>]) -> String {
    let padded = cells.iter().zip(WIDTHS).map(|(cell, width)| format!("{:>width$}", cell.as_ref()));
    padded.collect::<Vec<_>>().join("  ")
}

/// With as many of two decimals as fit in `width`, or else an exponent.
fn fitted(value: f64, width: usize) -> String {
    let mut spellings = (0..=2).rev().map(|decimals| format!("{value:.decimals$}"));
    spellings.find(|text| text.len() <= width).unwrap_or_else(|| format!("{value:.2e}"))
}
