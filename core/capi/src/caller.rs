//! Tells whether the client is an MPI library.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ptr;

/// How the files of MPI libraries begin.
const NAMES: [&[u8]; 3] = [b"libmpi.", b"libmpi_", b"libmpich"];

/// Whether a function of an MPI library is among the callers. One that is merely loaded does not count.
pub fn is_inside_mpi() -> bool {
    let mut frames = [ptr::null_mut(); 32];
    // SAFETY: it writes at most as many entries as it is told that there are.
    let depth = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as _) };
    frames.into_iter().take(depth as usize).any(belongs_to_mpi)
}

fn belongs_to_mpi(code: *mut c_void) -> bool {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: zeros are a valid `Dl_info`, and a file stays loaded while its code is on this stack.
    let path = unsafe {
        libc::dladdr(code, info.as_mut_ptr());
        let path = info.assume_init().dli_fname;
        if path.is_null() { c"" } else { CStr::from_ptr(path) }
    };
    let file = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    NAMES.iter().any(|name| file.starts_with(name))
}
