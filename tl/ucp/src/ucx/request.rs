//! Operations that UCX has yet to finish.

use std::ffi::c_void;
use std::rc::Rc;

use tutti_component::Result;
use tutti_ucx_sys::*;

use super::worker::Core;

/// An operation. UCX may use its memory until `is_done` has returned true or failed.
pub struct Request {
    core: Rc<Core>,
    /// Null if the operation ended at once.
    handle: *mut c_void,
    action: &'static str,
}

/// Naming the memory type keeps UCX from asking a GPU's driver about any pointer.
#[inline]
pub(super) fn on_host(flags: u32) -> ucp_request_param_t {
    ucp_request_param_t {
        op_attr_mask: UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_FLAGS,
        flags,
        memory_type: UCS_MEMORY_TYPE_HOST,
        ..Default::default()
    }
}

impl Request {
    /// `outcome` is what a call on `core` has just returned.
    #[inline]
    pub(super) fn new(core: &Rc<Core>, outcome: ucs_status_ptr_t, action: &'static str) -> Result<Self> {
        if outcome.addr() >= UCS_ERR_LAST as usize {
            core.context.check(outcome.addr() as ucs_status_t, action)?;
        }
        Ok(Self { core: core.clone(), handle: outcome, action })
    }

    #[inline]
    pub fn is_done(&self) -> Result<bool> {
        if self.handle.is_null() {
            return Ok(true);
        }
        // SAFETY: the request is not freed before `drop`.
        match unsafe { (self.core.context.ucp.ucp_request_check_status)(self.handle) } {
            UCS_INPROGRESS => Ok(false),
            status => self.core.context.check(status, self.action).map(|()| true),
        }
    }

    /// Ends a receive that nothing has matched yet. It does nothing to other operations.
    pub fn cancel(&self) {
        if self.is_done() == Ok(false) {
            // SAFETY: the request is live, and is this worker's.
            unsafe { (self.core.context.ucp.ucp_request_cancel)(self.core.worker, self.handle) }
        }
    }
}

impl Drop for Request {
    #[inline]
    fn drop(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: it is freed once. UCX keeps an unfinished one until it ends.
            unsafe { (self.core.context.ucp.ucp_request_free)(self.handle) }
        }
    }
}
