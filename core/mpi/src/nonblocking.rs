//! Non-blocking collectives. The program holds a generalized request, which the collective's end completes.

use std::ptr;

use tutti::raw::{Callback, Options, Request};
use tutti_libmpi::{Completer, Mpi};

use crate::arguments::Arguments;
use crate::call::Call;
use crate::communicator::Served;
use crate::indirect::Staging;
use crate::outcome::{Outcome, Reason};
use crate::{hook, indirect};

struct InFlight {
    mpi: &'static Mpi,
    request: &'static Request,
    staging: Staging,
    completer: Completer,
}

pub fn start(mpi: &'static Mpi, served: &Served, call: &Call<'_>, arguments: Arguments<'_>) -> Outcome {
    let handle = arguments.request()?;
    let team = served.nonblocking.as_ref().ok_or(Reason::NonBlocking)?;
    let mut slot = Box::new(None::<InFlight>);
    let callback = Some(Callback { function: complete, data: (&raw mut *slot).expose_provenance() });
    let (request, staging) = indirect::init(team, call, &Options { callback, ..Options::default() })?;
    // SAFETY: the program passed the address of its request.
    let completer = unsafe { Completer::start(mpi, handle) }.inspect_err(|_| _ = request.finalize())?;
    staging.load();
    *slot = Some(InFlight { mpi, request, staging, completer });
    // The callback owns it from here on.
    _ = Box::into_raw(slot);
    hook::post(mpi, team.context(), request)
}

extern "C" fn complete(data: usize, _: i32) {
    // SAFETY: `start` gave up this box, and the runtime calls back once.
    let slot = unsafe { Box::from_raw(ptr::with_exposed_provenance_mut::<Option<InFlight>>(data)) };
    let Some(InFlight { mpi, request, staging, completer }) = *slot else { return };
    let outcome = request.wait().map_err(Into::into).and_then(|()| staging.deliver());
    _ = request.finalize();
    hook::note_end();
    completer.complete(outcome.map_or_else(|failure| failure.code(mpi), |()| 0));
}
