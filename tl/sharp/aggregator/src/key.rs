//! The file with the key that aggregators and their clients share.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use tutti_component::{Result, bail, error};
use tutti_net::Key;

const SHORTEST: usize = 16;
const LONGEST: usize = 4096;

/// Reads a key file. White space around the key and a byte-order mark do not count.
pub fn read_key(path: &Path) -> Result<Key> {
    let (mut bytes, name) = (Vec::new(), path.display());
    File::open(path)
        .and_then(|file| file.take(LONGEST as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| error!(InvalidParam, "cannot read the key file {name}: {cause}"))?;
    let secret = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
    if secret.len() < SHORTEST || bytes.len() > LONGEST {
        bail!(InvalidParam, "the key file {name} must hold from {SHORTEST} to {LONGEST} bytes");
    }
    Ok(Key::derive(secret))
}
