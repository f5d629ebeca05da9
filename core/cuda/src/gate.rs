//! Holds a client's stream while the host runs a collective.
//!
//! Some calls of the driver wait for every stream, and so would wait for ever while one is held.
//! Kernels are therefore loaded before a gate shuts, and memory is released only when none is shut.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release};

use parking_lot::Mutex;
use tutti_component::{MemoryType, Result, Stream, bail};

use crate::driver::cu;
use crate::queue::handle;
use crate::{Block, Event, Gpu, is_capturing};

struct Gates {
    shut: usize,
    /// Words of pinned memory. Each only grows, so a stream that comes late to an old gate still passes.
    idle_latches: Vec<&'static AtomicU32>,
    put_off: Vec<Box<dyn FnOnce() + Send>>,
}

static GATES: Mutex<Gates> = Mutex::new(Gates { shut: 0, idle_latches: Vec::new(), put_off: Vec::new() });

/// Whether any stream of this process is being held.
pub fn any_gate_is_shut() -> bool {
    GATES.lock().shut > 0
}

/// Runs a call that waits for every stream: now if no gate is shut, or else along with a later one.
pub(crate) fn when_all_are_open(call: impl FnOnce() + Send + 'static) {
    GATES.lock().put_off.push(Box::new(call));
    run_put_off();
}

/// Runs the calls that were put off, unless a gate is still shut.
pub(crate) fn run_put_off() {
    let mut gates = GATES.lock();
    if gates.shut == 0 {
        gates.put_off.drain(..).for_each(|call| call());
    }
}

/// A point in a client's stream. If it is shut, later work there waits until this is dropped.
pub struct Gate {
    reached: Event,
    latch: Option<&'static AtomicU32>,
}

impl Gate {
    /// Puts a gate at the end of `stream`.
    pub fn new(stream: Stream, is_shut: bool) -> Result<Self> {
        let gpu = Gpu::of_stream(stream)?;
        if is_capturing(stream)? {
            bail!(
                NotSupported,
                "a graph can capture only tl/nccl, on a team that has run a collective on it"
            );
        }
        // Copies need no kernels, and a reduction reports why there are none.
        _ = gpu.load_kernels();
        let mut gate = Self { reached: Event::record(gpu, stream)?, latch: None };
        if is_shut {
            let latch = *gate.latch.insert(take_latch(gpu)?);
            let (address, opened) = (latch.as_ptr() as u64, latch.load(Relaxed).wrapping_add(1));
            // SAFETY: the latch is never freed. With no flags, the stream waits until it is at least `opened`.
            gpu.enter(|| unsafe { cu!(cuStreamWaitValue32_v2(handle(stream), address, opened, 0)) })?;
        }
        Ok(gate)
    }

    /// Whether the stream has finished all that came before.
    pub fn is_reached(&self) -> Result<bool> {
        self.reached.is_done()
    }
}

fn take_latch(gpu: &'static Gpu) -> Result<&'static AtomicU32> {
    // A client may never come here but with a gate, so this is the time for what was put off.
    run_put_off();
    let idle = GATES.lock().idle_latches.pop();
    let mut fresh = Vec::new();
    if idle.is_none() {
        let page = Box::leak(Box::new(Block::new(gpu, 4096, MemoryType::Host)?)).span();
        page.write(&[0; 4096]);
        // SAFETY: the page is aligned, is never freed, and is from now on reached only through atomics.
        fresh
            .extend(unsafe { std::slice::from_raw_parts(page.as_ptr().cast::<AtomicU32>(), page.len() / 4) });
    }
    let latch = idle.or_else(|| fresh.pop()).expect("a page has latches");
    let mut gates = GATES.lock();
    gates.idle_latches.extend(fresh);
    gates.shut += 1;
    Ok(latch)
}

impl Drop for Gate {
    fn drop(&mut self) {
        if let Some(latch) = self.latch {
            latch.fetch_add(1, Release);
            let mut gates = GATES.lock();
            gates.idle_latches.push(latch);
            gates.shut -= 1;
        }
    }
}
