//! Keeps the compiled kernels on disk, since compiling them takes seconds.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::path::PathBuf;
use std::{env, fs, io, process};

use tutti_component::Result;

use crate::compile::{OPTIONS, SOURCE, compile};

/// Gives `load` the image, from the user's cache if an earlier run has loaded it too.
pub(crate) fn compile_once(
    architecture: u32,
    driver_version: i32,
    mut load: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let home = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let Some(directory) =
        home.or_else(|| Some(env::home_dir()?.join(".cache"))).map(|cache| cache.join("tutti"))
    else {
        return load(&compile(architecture)?);
    };
    let path = directory
        .join(format!("sm_{architecture}-{:016x}.kernels", digest((SOURCE, OPTIONS, driver_version))));
    // The driver trusts an image blindly, so each ends in a checksum.
    let stored = fs::read(&path).unwrap_or_default();
    if let Some((image, _)) =
        stored.split_last_chunk().filter(|(image, sum)| digest(image).to_le_bytes() == **sum)
    {
        return load(image);
    }
    let image = compile(architecture)?;
    load(&image)?;
    let store = || -> io::Result<()> {
        let draft = path.with_extension(format!("{}.{:?}", process::id(), std::thread::current().id()));
        fs::create_dir_all(&directory)?;
        fs::write(&draft, [&image[..], &digest(&image[..]).to_le_bytes()].concat())?;
        fs::rename(draft, &path)
    };
    store().unwrap_or_else(|error| tracing::info!("cannot keep the kernels in {}: {error}", path.display()));
    Ok(())
}

fn digest(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
