//! Opens a plugin's file.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{self, Path};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use tutti_component::{Component, Error, Kind, Result, Status, bail, error};

use crate::{host, import, raw, table};

/// The component that the name of a file promises: `tl` and `shm` for `libtutti_tl_shm.so`.
pub fn named_by(file: &Path) -> Option<(Kind, &str)> {
    let stem = file.file_name()?.to_str()?.strip_prefix("libtutti_")?.strip_suffix(".so")?;
    let (kind, name) = stem.split_once('_').filter(|_| !stem.contains(char::is_uppercase))?;
    Some((kind.parse().ok()?, name))
}

/// Loads the component in `file` for the life of the process. This runs the file's code, which is
/// trusted as much as the program's own.
pub fn load(file: &Path) -> Result<Component> {
    let Some((kind, name)) = named_by(file) else {
        bail!(InvalidParam, "a plugin is called libtutti_<cl|tl|mc|ec>_<name>.so, in lower case");
    };
    let failed = |cause: std::io::Error| Error::new(Status::Failed, cause);
    // The system would look for a bare name in directories of its own.
    let file = path::absolute(file).map_err(failed)?;
    if !is_whole(&file).map_err(failed)? {
        bail!(InvalidParam, "it is not a whole shared object");
    }
    // A thread's destructors may outlive any moment at which the code could be unloaded.
    // SAFETY: the file is trusted.
    let library = unsafe { Library::open(Some(&file), RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE) }
        .map_err(|cause| {
            error!(Failed, "{}", cause.to_string().replace(&format!("{}: ", file.display()), ""))
        })?;
    // SAFETY: the header gives this symbol this type.
    let entry = *unsafe { library.get::<table::EntryFn>(b"tutti_plugin") }
        .map_err(|_| error!(NotFound, "it is no plugin, since it does not export `tutti_plugin`"))?;
    let wanted = format!("{kind}/{name}");
    // SAFETY: the arguments are as the header says.
    let table = unsafe { entry(&host::OWN, raw::c_string(&wanted).as_ptr()) };
    if table.is_null() {
        return Err(host::failure(Status::Failed as i32));
    }
    // SAFETY: the file is trusted.
    let component = unsafe { import::component(table) }?;
    let found = format!("{}/{}", component.kind(), component.manifest().name);
    if found != wanted {
        bail!(InvalidParam, "its name promises {wanted}, but it holds {found}");
    }
    Ok(component)
}

/// `dlopen` waits for ever on a pipe, and dies of SIGBUS on a file that was cut short.
fn is_whole(path: &Path) -> std::io::Result<bool> {
    let (metadata, mut header) = (fs::metadata(path)?, [0; 64]);
    if !metadata.is_file() || metadata.len() < header.len() as u64 {
        return Ok(false);
    }
    File::open(path)?.read_exact_at(&mut header, 0)?;
    // The section table comes last, and a 64-bit ELF header has its offset here.
    let sections = u64::from_ne_bytes(std::array::from_fn(|index| header[40 + index]));
    Ok(!header.starts_with(b"\x7fELF\x02") || sections < metadata.len())
}
