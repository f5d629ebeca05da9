//! Non-blocking collectives: each is a generalized request, which the host's progress hook advances.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use parking_lot::Mutex;
use tutti::raw::{Callback, Context, Options, Request};
use tutti_component::Activity;
use tutti_libmpi::{Completer, Mpi, ProgressHook};

use crate::arguments::Arguments;
use crate::call::Call;
use crate::communicator::Served;
use crate::front::Front;
use crate::indirect::Staging;
use crate::outcome::{Outcome, Reason};
use crate::serve;

/// [`IS_HOOKED`], plus [`ONE_REQUEST`] for each request in flight.
static STATE: AtomicUsize = AtomicUsize::new(0);
const IS_HOOKED: usize = 1;
const ONE_REQUEST: usize = 2;

/// The context that the hook advances.
static CONTEXT: Mutex<Option<Context>> = Mutex::new(None);

struct InFlight {
    mpi: &'static Mpi,
    request: &'static Request,
    staging: Staging,
    completer: Completer,
}

pub fn start(front: &'static Front, served: &Served, call: &Call<'_>, arguments: Arguments<'_>) -> Outcome {
    if arguments.request() == 0 {
        return Err(Reason::InvalidArgument.into());
    }
    let mut slot = Box::new(None::<InFlight>);
    let callback = Callback { function: complete, data: (&raw mut *slot).expose_provenance() };
    let (request, staging) =
        serve::init(served, call, &Options { callback: Some(callback), ..Options::default() })?;
    // SAFETY: the program passed the address of its request.
    let completer = unsafe { Completer::start(front.mpi, arguments.request()) }
        .inspect_err(|_| _ = request.finalize())?;
    *slot = Some(InFlight { mpi: front.mpi, request, staging, completer });
    // The callback owns it from here on.
    _ = Box::into_raw(slot);
    STATE.fetch_add(ONE_REQUEST, AcqRel);
    request.post()?;
    let state = STATE.load(Acquire);
    if state >= ONE_REQUEST && state & IS_HOOKED == 0 && STATE.fetch_or(IS_HOOKED, AcqRel) & IS_HOOKED == 0 {
        *CONTEXT.lock() = Some(served.team.context());
        let is_permanent = matches!(front.mpi.progress_hook(), Some(ProgressHook::Permanent));
        front.mpi.add_progress_hook(if is_permanent { poll_permanently } else { poll_until_done })?;
    }
    Ok(())
}

extern "C" fn complete(data: usize, _: i32) {
    // SAFETY: `start` gave up this box, and the runtime calls back once.
    let slot = unsafe { Box::from_raw(ptr::with_exposed_provenance_mut::<Option<InFlight>>(data)) };
    let Some(InFlight { mpi, request, staging, completer }) = *slot else { return };
    let code = match request.wait() {
        Ok(()) => {
            staging.deliver();
            if staging.is_truncated { mpi.constants.err_truncate } else { 0 }
        }
        Err(error) => mpi.error_code(&format!("tutti: {error}")),
    };
    _ = request.finalize();
    STATE.fetch_sub(ONE_REQUEST, AcqRel);
    completer.complete(code);
}

#[inline]
fn advance() -> Activity {
    if STATE.load(Acquire) < ONE_REQUEST {
        return Activity::Idle;
    }
    let context = *CONTEXT.lock();
    context.map_or(Activity::Idle, Context::advance)
}

extern "C" fn poll_permanently() -> c_int {
    (advance() == Activity::Moved).into()
}

extern "C" fn poll_until_done() -> c_int {
    advance();
    (STATE.load(Acquire) == IS_HOOKED && STATE.compare_exchange(IS_HOOKED, 0, AcqRel, Acquire).is_ok()).into()
}

/// Follows the host's finalisation, which drops its hooks.
pub fn reset() {
    STATE.store(0, Release);
    *CONTEXT.lock() = None;
}
