//! Opening the library, and a UCP context in it.

use std::ffi::CStr;
use std::{mem, ptr, slice};

use tutti_component::{Error, Result, bail, error};
use tutti_ucx_sys::*;

/// The signals that UCX takes over as it loads, unless it is told to take others.
const SIGNALS: [i32; 5] = [libc::SIGILL, libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGHUP];
/// Whoever sets one of these wants UCX's handlers.
const SIGNAL_SETTINGS: [&str; 3] = ["UCX_HANDLE_ERRORS", "UCX_ERROR_SIGNALS", "UCX_DEBUG_SIGNO"];

pub struct Context {
    pub(super) ucp: Ucp,
    pub(super) handle: ucp_context_h,
    pub version: String,
}

impl Context {
    /// `NotSupported` means that `library` is missing or too old. The environment outranks `defaults`.
    pub fn open(library: &str, defaults: &[(&CStr, &CStr)], endpoints: usize) -> Result<Self> {
        // SAFETY: the name is UCX's own, or the user's for it.
        let ucp = keeping_signal_handlers(|| unsafe { Ucp::open(library.as_ref()) })
            .map_err(|cause| error!(NotSupported, "cannot open UCX: {cause}"))?;
        let (mut major, mut minor, mut release) = (0, 0, 0);
        // SAFETY: it only writes the three numbers.
        unsafe { (ucp.ucp_get_version)(&mut major, &mut minor, &mut release) };
        let (version, oldest) = (format!("{major}.{minor}.{release}"), OLDEST_VERSION);
        if (major, minor) < oldest {
            bail!(NotSupported, "{library} is UCX {version}, older than {}.{}", oldest.0, oldest.1);
        }
        let params = ucp_params_t {
            field_mask: UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS,
            features: UCP_FEATURE_AM | UCP_FEATURE_TAG,
            estimated_num_eps: endpoints,
            ..Default::default()
        };
        let (mut config, mut handle) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: `config` is used only once it has been read, and the context does not keep it.
        let status = unsafe {
            let mut status = (ucp.ucp_config_read)(ptr::null(), ptr::null(), &mut config);
            if status == UCS_OK {
                let is_ours =
                    |name: &CStr| std::env::var_os(format!("UCX_{}", name.to_string_lossy())).is_none();
                for (name, value) in defaults.iter().filter(|(name, _)| is_ours(name)) {
                    (ucp.ucp_config_modify)(config, name.as_ptr(), value.as_ptr());
                }
                status = (ucp.ucp_init_version)(oldest.0, oldest.1, &params, config, &mut handle);
                (ucp.ucp_config_release)(config);
            }
            status
        };
        match status {
            UCS_OK => Ok(Self { ucp, handle, version }),
            status => Err(failure(&ucp, status, "start")),
        }
    }

    /// UCX's own account of the context, which is the only place where it lists its transports.
    pub fn description(&self) -> Result<String> {
        let (mut text, mut len) = (ptr::null_mut(), 0);
        // SAFETY: once the stream is closed, `text` is ours and holds `len` bytes.
        unsafe {
            let stream = libc::open_memstream(&raw mut text, &raw mut len);
            if stream.is_null() {
                bail!(NoMemory, "cannot list UCX's transports");
            }
            (self.ucp.ucp_context_print_info)(self.handle, stream);
            libc::fclose(stream);
            let description = String::from_utf8_lossy(slice::from_raw_parts(text.cast(), len)).into_owned();
            libc::free(text.cast());
            Ok(description)
        }
    }

    #[inline]
    pub(super) fn check(&self, status: ucs_status_t, action: &str) -> Result<()> {
        if status == UCS_OK { Ok(()) } else { Err(failure(&self.ucp, status, action)) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: a worker owns its context, so none is left.
        unsafe { (self.ucp.ucp_cleanup)(self.handle) }
    }
}

#[cold]
fn failure(ucp: &Ucp, status: ucs_status_t, action: &str) -> Error {
    // SAFETY: UCX has a static string for every value.
    let cause = unsafe { CStr::from_ptr((ucp.ucs_status_string)(status)) };
    error!(Failed, "UCX cannot {action}: {}", cause.to_string_lossy())
}

/// A program that never asked for UCX keeps its crash handlers, and still ends on a hang-up.
fn keeping_signal_handlers<T>(load: impl FnOnce() -> T) -> T {
    // Otherwise a second thread could take UCX's handlers for the program's.
    static LOADING: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = LOADING.lock();
    let before = SIGNALS.map(|signal| {
        // SAFETY: zeroes are a valid action, and the call only fills it in.
        unsafe {
            let mut action = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            (signal, action)
        }
    });
    let loaded = load();
    if SIGNAL_SETTINGS.iter().all(|name| std::env::var_os(name).is_none()) {
        for (signal, action) in before {
            // SAFETY: the program had this very action a moment ago.
            unsafe { libc::sigaction(signal, &action, ptr::null_mut()) };
        }
    }
    loaded
}
