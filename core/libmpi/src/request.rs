//! Generalized requests, and the MPI's progress engine: driving it, and being driven by it.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::{Abi, Code, Mpi, OwnedComm};

static SIGNAL: [u8; 1] = [0];

/// `MPIX_STREAM_NULL` of MPICH.
const DEFAULT_STREAM: usize = 0x3c00_0000;

/// The right to complete a generalized request.
pub struct Completer {
    mpi: &'static Mpi,
    handle: usize,
    code: Arc<AtomicI32>,
}

unsafe extern "C" fn query(code: *const AtomicI32, status: *mut c_int) -> c_int {
    // SAFETY: the request holds a reference to its code, and the MPI passes a status of its own.
    unsafe {
        let code = (*code).load(Acquire);
        if let Some(mpi) = Mpi::get() {
            status.add(mpi.constants.status_error).write(code);
        }
        code
    }
}

unsafe extern "C" fn free(code: *const AtomicI32) -> c_int {
    // SAFETY: the request was given this reference, and is freed once.
    drop(unsafe { Arc::from_raw(code) });
    0
}

extern "C" fn cancel(_: usize, _: c_int) -> c_int {
    0
}

impl Completer {
    /// Starts a generalized request, and stores its handle at `request`.
    ///
    /// # Safety
    /// `request` is the address of an `MPI_Request`.
    pub unsafe fn start(mpi: &'static Mpi, request: usize) -> Result<Self, Code> {
        let code = Arc::new(AtomicI32::new(0));
        let state = Arc::into_raw(code.clone());
        // SAFETY: the callbacks have the types that MPI prescribes, and the call fills in `request`.
        unsafe {
            call!(
                mpi.functions.Grequest_start,
                query as *const (),
                free as *const (),
                cancel as *const (),
                state,
                request
            )?;
            Ok(Self { mpi, handle: mpi.handle_at(request, 0), code })
        }
    }

    /// Ends the request with an error code, or with 0.
    pub fn complete(self, code: c_int) {
        self.code.store(code, Release);
        // SAFETY: a generalized request stays valid until this call.
        _ = unsafe { call!(self.mpi.functions.Grequest_complete, self.handle) };
    }
}

/// Drives the MPI's progress, by testing a request that stays incomplete until this is dropped.
/// That needs no communicator, so it also works under Sessions.
pub struct Progress {
    completer: Option<Completer>,
    request: usize,
}

impl Progress {
    /// Starts the request.
    pub fn start(mpi: &'static Mpi) -> Result<Self, Code> {
        let mut request = 0usize;
        // SAFETY: a word has room for a handle.
        let completer = Some(unsafe { Completer::start(mpi, &raw mut request as usize)? });
        Ok(Self { completer, request })
    }

    /// Gives the MPI one turn.
    pub fn poll(&mut self) {
        if let Some(completer) = &self.completer {
            _ = completer.mpi.test(&mut self.request);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(completer) = self.completer.take() {
            let mpi = completer.mpi;
            completer.complete(0);
            // SAFETY: the request is complete, so this only frees it.
            _ = unsafe { call!(mpi.functions.Wait, &raw mut self.request, mpi.constants.status_ignore) };
        }
    }
}

/// How an MPI lets a library advance during any of its calls. The standard has no way.
#[derive(Clone, Copy)]
pub enum ProgressHook {
    /// Open MPI calls the function until it is finalized. The function returns how much it moved.
    Permanent,
    /// MPICH, from 4.3, calls the function until that returns 1.
    UntilDone,
}

impl Mpi {
    pub(crate) fn test(&self, request: &mut usize) -> Result<bool, Code> {
        let mut is_complete: c_int = 0;
        // SAFETY: callers in this crate pass a live or null request.
        unsafe {
            call!(self.functions.Test, &raw mut *request, &raw mut is_complete, self.constants.status_ignore)?
        };
        Ok(is_complete != 0)
    }

    /// Its kind of progress hook, if it has one.
    pub fn progress_hook(&self) -> Option<ProgressHook> {
        match self.abi {
            Abi::OpenMpi => self.functions.progress_register.map(|_| ProgressHook::Permanent),
            Abi::Mpich => self.functions.Async_start.map(|_| ProgressHook::UntilDone),
            Abi::Standard => None,
        }
    }

    /// Has the MPI call `poll` as its [`ProgressHook`] says.
    pub fn add_progress_hook(&self, poll: extern "C" fn() -> c_int) -> Result<(), Code> {
        // SAFETY: both take a function that returns an `int`. MPICH's has a parameter, which may be ignored.
        unsafe {
            match (self.abi, self.functions.progress_register, self.functions.Async_start) {
                (Abi::OpenMpi, Some(register), _) => call!(register, poll as *const ()),
                (Abi::Mpich, _, Some(start)) => call!(start, poll as *const (), 0, DEFAULT_STREAM),
                _ => Err(Code(self.constants.err_other)),
            }
        }
    }
}

/// Messages from a process to itself, which complete a persistent request.
impl Mpi {
    /// Stores at `request` a persistent receive of empty messages with `tag`, and gives its handle.
    ///
    /// # Safety
    /// `request` is the address of an `MPI_Request`.
    pub unsafe fn expect_signals(&self, comm: &OwnedComm, tag: c_int, request: usize) -> Result<usize, Code> {
        // SAFETY: the buffer is empty, and the call fills in `request`.
        unsafe {
            call!(self.functions.Recv_init, SIGNAL.as_ptr(), 0, self.byte, 0, tag, comm.0.0, request)?;
            Ok(self.handle_at(request, 0))
        }
    }

    /// Completes such a receive. A failure is a message that is too long, so that the receive fails too.
    pub fn signal(&self, comm: &OwnedComm, tag: c_int, has_succeeded: bool) {
        let mut request = 0usize;
        // SAFETY: the buffer is static. A blocking send could enter the progress engine that calls this.
        _ = unsafe {
            call!(
                self.functions.Isend,
                SIGNAL.as_ptr(),
                !has_succeeded,
                self.byte,
                0,
                tag,
                comm.0.0,
                &raw mut request
            )
            .and_then(|()| call!(self.functions.Request_free, &raw mut request))
        };
    }
}
