//! Text that people write. Settings and `ucc.conf` follow the same rules as tuner files.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// The most bytes in a file. The largest of UCC and of RCCL have 7 KiB.
const LARGEST: u64 = 1 << 20;

/// The text of a small file, in UTF-8 or, with a byte-order mark, UTF-16.
pub fn read(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(LARGEST + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > LARGEST {
        return Err(io::Error::other(format!("it is larger than {} MiB", LARGEST >> 20)));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// Each line with its number, however lines end.
pub fn numbered_lines(text: &str) -> impl Iterator<Item = (u32, &str)> {
    (1..).zip(text.split("\r\n").flat_map(|part| part.split(['\n', '\r'])))
}

/// The user's text, made fit for one line of a message and cut to `longest` characters.
pub fn excerpt(text: &str, longest: usize) -> String {
    let shown = text.chars().take(longest).map(|c| if c.is_control() { '\u{fffd}' } else { c });
    shown.chain(text.chars().nth(longest).map(|_| '…')).collect()
}

/// The bytes in a unit of size, which is given in lower case and may be empty.
pub fn unit_bytes(unit: &str) -> Option<u64> {
    match unit {
        "" | "b" => Some(1),
        "k" | "kb" | "kib" => Some(1 << 10),
        "m" | "mb" | "mib" => Some(1 << 20),
        "g" | "gb" | "gib" => Some(1 << 30),
        "t" | "tb" | "tib" => Some(1 << 40),
        _ => None,
    }
}
