//! Persistent collectives.
//!
//! A generalized request cannot be started again. So the program holds a persistent receive from this process,
//! which the collective's end satisfies. Every call that tests or waits then works unchanged.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use tutti::raw::{Callback, Context, Options, Request};
use tutti_libmpi::{Mpi, OwnedComm};

use crate::arguments::Arguments;
use crate::call::Call;
use crate::communicator::Served;
use crate::indirect::Staging;
use crate::outcome::Outcome;
use crate::{hook, indirect};

struct Persistent {
    mpi: &'static Mpi,
    context: Context,
    request: &'static Request,
    staging: Staging,
    tag: c_int,
}

/// The collectives that exist, by the program's handle. Each one's tag is its index in `by_tag`.
#[derive(Default)]
struct Table {
    by_handle: BTreeMap<usize, Arc<Persistent>>,
    by_tag: Vec<Weak<Persistent>>,
    free_tags: Vec<usize>,
}

static TABLE: Mutex<Option<Table>> = Mutex::new(None);
/// Spares the persistent sends and receives of other programs a look at the table.
static IS_IN_USE: AtomicBool = AtomicBool::new(false);
/// Only a process that has called `MPI_Init` gets here, and it can do so only once.
static SIGNALS: OnceLock<OwnedComm> = OnceLock::new();

pub fn init(mpi: &'static Mpi, served: &Served, call: &Call<'_>, arguments: Arguments<'_>) -> Outcome {
    let address = arguments.request()?;
    let signals = match SIGNALS.get() {
        Some(signals) => signals,
        None => mpi.copy_of_self().map(|copy| SIGNALS.get_or_init(|| copy))?,
    };
    let tag = with_table(|table| {
        table.free_tags.pop().unwrap_or_else(|| {
            table.by_tag.push(Weak::new());
            table.by_tag.len() - 1
        })
    });
    let callback = Some(Callback { function: complete, data: tag });
    let made =
        indirect::init(&served.team, call, &Options { persistent: true, callback, ..Options::default() });
    let (request, staging) = made.inspect_err(|_| with_table(|table| table.free_tags.push(tag)))?;
    #[allow(unsafe_code)]
    // SAFETY: the program passed the address of its request.
    let handle = unsafe { mpi.expect_signals(signals, tag as c_int, address) }
        .inspect_err(|_| _ = request.finalize())?;
    let persistent =
        Arc::new(Persistent { mpi, context: served.team.context(), request, staging, tag: tag as c_int });
    with_table(|table| {
        table.by_tag[tag] = Arc::downgrade(&persistent);
        table.by_handle.insert(handle, persistent);
    });
    IS_IN_USE.store(true, Relaxed);
    Ok(())
}

fn with_table<T>(action: impl FnOnce(&mut Table) -> T) -> T {
    action(TABLE.lock().get_or_insert_default())
}

/// Whether any request of the program's could be a collective of Tutti's.
#[inline(always)]
pub fn is_in_use() -> bool {
    IS_IN_USE.load(Relaxed)
}

/// Follows the host's start of `handle`.
pub fn start(handle: usize) {
    let Some(persistent) = with_table(|table| table.by_handle.get(&handle).cloned()) else { return };
    persistent.staging.load();
    if hook::post(persistent.mpi, persistent.context, persistent.request).is_err() {
        persistent.signal(false);
    }
}

/// Precedes the host's release of `handle`.
pub fn free(handle: usize) {
    let Some(persistent) = with_table(|table| table.by_handle.remove(&handle)) else { return };
    // MPI forbids freeing a running collective. If a program does, the request keeps its tag and its scratch.
    match persistent.request.finalize() {
        Ok(()) => with_table(|table| table.free_tags.push(persistent.tag as usize)),
        Err(_) => std::mem::forget(persistent),
    }
}

extern "C" fn complete(tag: usize, status: i32) {
    hook::note_end();
    if let Some(persistent) = with_table(|table| table.by_tag[tag].upgrade()) {
        persistent.signal(status == Request::OK && persistent.staging.deliver().is_ok());
    }
}

impl Persistent {
    fn signal(&self, has_succeeded: bool) {
        SIGNALS.get().inspect(|signals| self.mpi.signal(signals, self.tag, has_succeeded));
    }
}

/// Follows the host's finalisation.
pub fn reset() {
    IS_IN_USE.store(false, Relaxed);
    TABLE.lock().take();
}
