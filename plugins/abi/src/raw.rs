//! Arrays, text and numbered constants as C passes them.

use std::borrow::Cow;
use std::ffi::{CStr, CString};
use std::slice;

use tutti_component::{Error, Result, error};

use crate::table::Text;

/// # Safety
/// Unless `start` is NULL or `count` is 0, that many items stay readable for `'a`.
#[inline]
pub unsafe fn array<'a, T>(start: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    } else if start.is_null() || !start.is_aligned() || count > isize::MAX as usize / size_of::<T>() {
        return Err(bad_array(start.addr(), count));
    }
    // SAFETY: by the checks above and the caller's promise.
    Ok(unsafe { slice::from_raw_parts(start, count) })
}

/// NULL reads as no text.
///
/// # Safety
/// `text` is NULL or a C string that lasts for `'a`.
pub unsafe fn text<'a>(text: Text) -> Cow<'a, str> {
    // SAFETY: by the caller's promise.
    if text.is_null() { "".into() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy() }
}

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{fffd}")).unwrap_or_default()
}

/// A copy that lasts for ever.
pub fn leak(text: &str) -> Text {
    c_string(text).into_raw()
}

/// The variant with this number. One that is unknown here may be a later release's.
#[inline]
pub fn variant<T>(what: &str, number: u32, from_repr: impl FnOnce(u8) -> Option<T>) -> Result<T> {
    u8::try_from(number).ok().and_then(from_repr).ok_or_else(move || unknown(what, number))
}

// Formatted in place, a message would keep its arguments on the stack of every call.
#[cold]
#[inline(never)]
pub fn unknown(what: &str, number: u32) -> Error {
    error!(NotSupported, "{number} is no {what}")
}

#[cold]
#[inline(never)]
fn bad_array(start: usize, count: usize) -> Error {
    error!(InvalidParam, "an array of {count} items is at {start:#x}")
}
