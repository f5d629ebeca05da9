//! Decides who runs a collective, and runs a blocking one.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tutti::log::COLL_TRACE;
use tutti::raw::{Options, Request};
use tutti_component::{Error, Result, Status, error};
use tutti_libmpi::Progress;

use crate::arguments::{Arguments, Collective};
use crate::call::Call;
use crate::communicator::{Communicator, Served};
use crate::describe::Description;
use crate::front::Front;
use crate::indirect::{self, Staging};
use crate::outcome::{Outcome, Reason, Unserved};
use crate::{nonblocking, setup};

/// Polls of a waiting call for each turn that the host gets.
const POLLS_PER_TURN: u32 = 8;
/// Polls before the host's first turn in a call between hosts, whose stages are mostly over by then.
const POLLS_BEFORE_TURNS: u32 = 256;

/// Whether a call waits for its collective.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Blocking,
    Nonblocking,
}

/// Serves a call and gives its error code, or gives `None` if the host is to run it.
#[inline(always)]
pub fn serve(
    front: &'static Front,
    collective: Collective,
    mode: Mode,
    arguments: Arguments<'_>,
) -> Option<c_int> {
    let communicator = match front.communicator(arguments.comm()?) {
        Ok(communicator) => communicator,
        Err(code) => return Some(code.0),
    };
    let outcome = match communicator.verdict.get() {
        Some(&Err(reason)) => Err(reason.into()),
        None if mode == Mode::Nonblocking => Err(Reason::NotSetUp.into()),
        verdict => {
            let served = verdict.and_then(|verdict| verdict.as_ref().ok());
            let attempt = AssertUnwindSafe(
                #[inline(always)]
                || attempt(front, communicator, served, collective, mode, arguments),
            );
            catch_unwind(attempt).unwrap_or_else(|_| Err(error!(Failed, "stopped by the panic above").into()))
        }
    };
    match outcome {
        Ok(()) => {
            communicator.served.add(1);
            Some(0)
        }
        Err(Unserved::Left(reason)) => {
            communicator.count_left(reason);
            if front.is_tracing {
                trace_left(communicator, collective, mode, reason);
            }
            None
        }
        Err(failure) => Some(raise(front, communicator, failure)),
    }
}

#[inline(always)]
fn attempt(
    front: &'static Front,
    communicator: &Communicator,
    served: Option<&Served>,
    collective: Collective,
    mode: Mode,
    arguments: Arguments<'_>,
) -> Outcome {
    match served {
        Some(served) if mode == Mode::Nonblocking && !served.serves_nonblocking => {
            return Err(Reason::NonBlocking.into());
        }
        Some(Served { fabric: Some(_), .. }) if !tutti_tl_mpi::has_stages(collective.kind()) => {
            return Err(Reason::BetweenHosts.into());
        }
        _ => {}
    }
    let &Communicator { comm, rank, size, .. } = communicator;
    let reducer = (mode == Mode::Blocking).then_some(&*communicator.reducer);
    let call =
        Description { arguments, datatypes: &front.datatypes, comm, rank, size, reducer }.call(collective)?;
    let served = match served {
        Some(served) => served,
        None => setup::count(front, communicator, call.bytes)?,
    };
    if served.fabric.is_some() && !tutti_tl_mpi::gains_from_stages(call.kind, call.bytes, &call.datatype) {
        return Err(Reason::BetweenHosts.into());
    }
    match mode {
        Mode::Blocking => run(front, served, &call),
        Mode::Nonblocking => nonblocking::start(front, served, &call, arguments),
    }
}

#[inline(always)]
fn run(front: &Front, served: &Served, call: &Call<'_>) -> Outcome {
    // A blocking post would spin for a stage that only this thread can run.
    let options = Options { blocking: served.fabric.is_none(), ..Options::default() };
    if !call.is_direct() {
        return run_indirect(front, served, call, &options);
    }
    match served.team.start(call, &options) {
        Ok(None) => Ok(()),
        Ok(Some(request)) => Ok(wait(front, served, request)?),
        Err(error) if error.status() == Status::InvalidParam => run_indirect(front, served, call, &options),
        Err(error) => Err(refusal(error)),
    }
}

#[inline(never)]
fn run_indirect(front: &Front, served: &Served, call: &Call<'_>, options: &Options) -> Outcome {
    let (request, staging) = init(served, call, options)?;
    request.post()?;
    wait(front, served, request)?;
    staging.deliver();
    if staging.is_truncated { Err(Unserved::Truncated) } else { Ok(()) }
}

/// Inits any call.
pub fn init(served: &Served, call: &Call<'_>, options: &Options) -> Outcome<(&'static Request, Staging)> {
    let first = match call.is_direct() {
        true => served.team.init(call, options).map(|request| (request, Staging::default())),
        false => indirect::init(&served.team, call, options, false),
    };
    match first {
        Err(error) if error.status() == Status::InvalidParam => {
            indirect::init(&served.team, call, options, true)
        }
        outcome => outcome,
    }
    .map_err(refusal)
}

/// What becomes of a call that the runtime would not init. Components decline alike on all ranks.
#[cold]
fn refusal(error: Error) -> Unserved {
    tracing::debug!("a call is refused: {error}");
    match error.status() {
        Status::NotSupported => Reason::NoComponent.into(),
        Status::InvalidParam => Reason::InvalidArgument.into(),
        _ => error.into(),
    }
}

/// Waits for a request and finalizes it. A peer may be unable to join the call until one of this rank's sends
/// or receives completes, so the host makes progress too.
#[inline(never)]
fn wait(front: &Front, Served { team, fabric, .. }: &Served, request: &Request) -> Result<()> {
    let context = team.context();
    let mut polls = 0u32;
    if fabric.is_none() && request.status() == Request::RUNNING {
        request.wait_briefly();
        polls = POLLS_BEFORE_TURNS;
    }
    let mut host = None;
    while request.status() == Request::RUNNING {
        if let Some(fabric) = fabric {
            fabric.run_due_stage();
            context.rest_if_crowded();
        }
        if polls >= POLLS_BEFORE_TURNS && polls.is_multiple_of(POLLS_PER_TURN) {
            _ = host.get_or_insert_with(|| Progress::start(front.mpi)).as_mut().map(Progress::poll);
        }
        polls = polls.wrapping_add(1);
        context.progress();
    }
    let outcome = request.wait();
    request.finalize().and(outcome)
}

#[cold]
fn trace_left(communicator: &Communicator, collective: Collective, mode: Mode, reason: Reason) {
    if communicator.rank == 0 {
        let (prefix, size) = (if mode == Mode::Nonblocking { "i" } else { "" }, communicator.size);
        tracing::info!(target: COLL_TRACE, "left {prefix}{collective} on {size} ranks to the MPI: {reason}");
    }
}

/// Passes a failure to the communicator's error handler, and gives its code.
#[cold]
fn raise(front: &Front, communicator: &Communicator, failure: Unserved) -> c_int {
    let mpi = front.mpi;
    let code = match failure {
        Unserved::Reported(code) => return code.0,
        Unserved::Failed(error) => mpi.error_code(&format!("tutti: {error}")),
        Unserved::Truncated | Unserved::Left(_) => mpi.constants.err_truncate,
    };
    communicator.served.add(1);
    mpi.raise(communicator.comm, code);
    code
}
