//! NCCL's log.

use std::ffi::{CStr, CString, c_char, c_int, c_ulong};

const WARN: c_int = 2;
const INFO: c_int = 3;
const TUNING: c_ulong = 0x40;
const SOURCE: &CStr = c"tutti";

type Printf = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

/// The `ncclDebugLogger_t` that NCCL passes, which is the only way to get one.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Log(Option<Printf>);

impl Log {
    pub fn warn(self, text: &str) {
        self.line(WARN, text);
    }

    pub fn info(self, text: &str) {
        self.line(INFO, text);
    }

    fn line(self, level: c_int, text: &str) {
        if let (Some(print), Ok(text)) = (self.0, CString::new(text)) {
            // SAFETY: the format takes one string.
            unsafe { print(level, TUNING, SOURCE.as_ptr(), 0, c"TUNER/tutti: %s".as_ptr(), text.as_ptr()) }
        }
    }

    /// NCCL does the formatting, and so none is done while its log is off.
    pub fn choice(self, bytes: usize, citation: &CStr) {
        if let Some(print) = self.0 {
            let format = c"TUNER/tutti: %zu bytes go by %s";
            // SAFETY: the format takes a size and a string.
            unsafe { print(INFO, TUNING, SOURCE.as_ptr(), 0, format.as_ptr(), bytes, citation.as_ptr()) }
        }
    }
}
