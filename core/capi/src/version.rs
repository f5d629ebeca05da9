//! Versions, and the names of statuses.

use std::cell::RefCell;
use std::ffi::{c_char, c_uint};
use std::io::Write;

use crate::abi::*;
use crate::boundary::Out;

#[unsafe(no_mangle)]
extern "C" fn ucc_get_version(major: Out<c_uint>, minor: Out<c_uint>, release: Out<c_uint>) {
    for (out, number) in [(major, UCC_API_MAJOR), (minor, UCC_API_MINOR), (release, 0)] {
        if let Some(out) = out {
            out.write(number);
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucc_get_version_string() -> *const c_char {
    c"1.8.0".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn tutti_get_version_string() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn ucc_status_string(status: ucc_status_t) -> *const c_char {
    thread_local!(static UNKNOWN: RefCell<[u8; 32]> = const { RefCell::new([0; 32]) });
    let text = match status {
        UCC_OK => c"Success",
        UCC_INPROGRESS => c"In progress",
        UCC_OPERATION_INITIALIZED => c"Initialized but not posted",
        UCC_ERR_NOT_SUPPORTED => c"Not supported",
        UCC_ERR_NOT_IMPLEMENTED => c"Not implemented",
        UCC_ERR_INVALID_PARAM => c"Invalid parameter",
        UCC_ERR_NO_MEMORY => c"Out of memory",
        UCC_ERR_NO_RESOURCE => c"Resource unavailable",
        UCC_ERR_NO_MESSAGE => c"Failed; the log has the cause",
        UCC_ERR_NOT_FOUND => c"Not found",
        UCC_ERR_TIMED_OUT => c"Timed out",
        UCC_ERR_IO_ERROR => c"Input or output error",
        _ => {
            return UNKNOWN.with_borrow_mut(|text| {
                _ = write!(&mut text[..], "Unknown status {status}\0");
                text.as_ptr().cast()
            });
        }
    };
    text.as_ptr()
}
