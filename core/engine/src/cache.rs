//! How much of a result the processor's caches are worth filling with.

use std::fs;
use std::io::Read;

pub(crate) struct Cache {
    /// The bytes of the last level.
    shared: usize,
    /// Past this many bytes, an output is quicker written round the cache even if it would fit.
    private_limit: usize,
}

impl Cache {
    /// What the kernel says of the first processor, or usual figures where it does not.
    pub fn of_this_machine() -> Self {
        let size = |index| {
            let text =
                fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/size")).ok()?;
            Some(text.trim().strip_suffix('K')?.parse::<usize>().ok()? << 10)
        };
        let mut first_lines = String::new();
        _ = fs::File::open("/proc/cpuinfo").and_then(|file| file.take(64).read_to_string(&mut first_lines));
        // On Intel's servers, which have a large second level, one core gets little more from the
        // last level than from memory, and a streaming store spares it the read of each line.
        let second = size(2).filter(|&bytes| bytes >= 1 << 20 && first_lines.contains("GenuineIntel"));
        Self {
            shared: (0..5).filter_map(size).max().unwrap_or(32 << 20),
            private_limit: second.map_or(usize::MAX, |bytes| bytes * 3 / 2),
        }
    }

    /// Whether it pays to keep the output of a call that this many ranks of the node make.
    #[inline]
    pub fn keeps(&self, input: usize, output: usize, ranks: u32) -> bool {
        output < self.private_limit && (input + output).saturating_mul(ranks as usize) <= self.shared
    }
}
