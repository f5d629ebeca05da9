//! `tutti_mem_alloc` and `tutti_mem_free`.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;

use parking_lot::Mutex;
use tutti::ZeroCopy;
use tutti_component::error;

use crate::abi::ucc_status_t;
use crate::boundary::{Out, enter, not_null, required};

/// What the client has yet to free, by address.
static BUFFERS: Mutex<BTreeMap<usize, ZeroCopy<u8>>> = Mutex::new(BTreeMap::new());

#[unsafe(no_mangle)]
extern "C" fn tutti_mem_alloc(pointer: Out<*mut c_void>, size: usize) -> ucc_status_t {
    enter("tutti_mem_alloc", || {
        let pointer = required(pointer, "ptr")?.write(ptr::null_mut());
        let mut buffer = ZeroCopy::<u8>::zeroed(size)?;
        *pointer = buffer.as_mut_ptr().cast();
        BUFFERS.lock().insert(pointer.addr(), buffer);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tutti_mem_free(pointer: *mut c_void) -> ucc_status_t {
    enter("tutti_mem_free", || {
        not_null(pointer, "ptr")?;
        let buffer = BUFFERS.lock().remove(&pointer.addr());
        buffer.map(drop).ok_or_else(|| {
            error!(InvalidParam, "{pointer:p} did not come from tutti_mem_alloc, or is already freed")
        })
    })
}
