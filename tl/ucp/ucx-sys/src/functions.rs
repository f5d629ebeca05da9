//! The functions, found in a library that is named at run time.

use std::ffi::{OsStr, c_char, c_uint, c_void};

use libc::FILE;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::types::*;

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        /// The functions of one `libucp`.
        pub struct Ucp { $(pub $name: unsafe extern "C" fn($($type),*) $(-> $result)?),* }

        /// Each function's name, with the types of its arguments and of its result.
        pub const FUNCTIONS: &[(&str, &[&str], &str)] =
            &[$((stringify!($name), &[$(stringify!($type)),*], concat!($(stringify!($result))?))),*];

        impl Ucp {
            /// Opens a library for good, since UCX leaves threads and memory hooks behind.
            ///
            /// # Safety
            /// `path` must lead to UCX's `libucp`, or to nothing.
            pub unsafe fn open(path: &OsStr) -> Result<Self, libloading::Error> {
                // SAFETY: UCX's initialisers are sound, and its functions have these types.
                unsafe {
                    let library = Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE)?;
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?),* })
                }
            }
        }
    };
}

functions! {
    fn ucp_get_version(major: *mut c_uint, minor: *mut c_uint, release: *mut c_uint);
    fn ucs_status_string(status: ucs_status_t) -> *const c_char;
    fn ucp_config_read(prefix: *const c_char, file: *const c_char, config: *mut *mut ucp_config_t) -> ucs_status_t;
    fn ucp_config_modify(config: *mut ucp_config_t, name: *const c_char, value: *const c_char) -> ucs_status_t;
    fn ucp_config_release(config: *mut ucp_config_t);
    fn ucp_init_version(major: c_uint, minor: c_uint, params: *const ucp_params_t, config: *const ucp_config_t, context: *mut ucp_context_h) -> ucs_status_t;
    fn ucp_context_print_info(context: ucp_context_h, stream: *mut FILE);
    fn ucp_cleanup(context: ucp_context_h);
    fn ucp_dt_create_generic(ops: *const ucp_generic_dt_ops_t, context: *mut c_void, datatype: *mut ucp_datatype_t) -> ucs_status_t;
    fn ucp_dt_destroy(datatype: ucp_datatype_t);
    fn ucp_worker_create(context: ucp_context_h, params: *const ucp_worker_params_t, worker: *mut ucp_worker_h) -> ucs_status_t;
    fn ucp_worker_set_am_recv_handler(worker: ucp_worker_h, param: *const ucp_am_handler_param_t) -> ucs_status_t;
    fn ucp_worker_get_address(worker: ucp_worker_h, address: *mut *mut ucp_address_t, length: *mut usize) -> ucs_status_t;
    fn ucp_worker_release_address(worker: ucp_worker_h, address: *mut ucp_address_t);
    fn ucp_worker_progress(worker: ucp_worker_h) -> c_uint;
    fn ucp_worker_flush_nbx(worker: ucp_worker_h, param: *const ucp_request_param_t) -> ucs_status_ptr_t;
    fn ucp_worker_destroy(worker: ucp_worker_h);
    fn ucp_ep_create(worker: ucp_worker_h, params: *const ucp_ep_params_t, ep: *mut ucp_ep_h) -> ucs_status_t;
    fn ucp_ep_flush_nbx(ep: ucp_ep_h, param: *const ucp_request_param_t) -> ucs_status_ptr_t;
    fn ucp_ep_close_nbx(ep: ucp_ep_h, param: *const ucp_request_param_t) -> ucs_status_ptr_t;
    fn ucp_am_send_nbx(ep: ucp_ep_h, id: c_uint, header: *const c_void, header_length: usize, buffer: *const c_void, count: usize, param: *const ucp_request_param_t) -> ucs_status_ptr_t;
    fn ucp_am_data_release(worker: ucp_worker_h, data: *mut c_void);
    fn ucp_tag_send_nbx(ep: ucp_ep_h, buffer: *const c_void, count: usize, tag: ucp_tag_t, param: *const ucp_request_param_t) -> ucs_status_ptr_t;
    fn ucp_tag_recv_nbx(worker: ucp_worker_h, buffer: *mut c_void, count: usize, tag: ucp_tag_t, mask: ucp_tag_t, param: *const ucp_request_param_t) -> ucs_status_ptr_t;
    fn ucp_request_check_status(request: *mut c_void) -> ucs_status_t;
    fn ucp_request_cancel(worker: ucp_worker_h, request: *mut c_void);
    fn ucp_request_free(request: *mut c_void);
}
