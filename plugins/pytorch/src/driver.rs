//! Who makes progress: a caller that waits, and otherwise a thread of the context's own.
//!
//! Both share their cores with PyTorch's compute threads, so they spin only while data moves.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{process, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tutti::raw::Context;
use tutti_component::{Activity, Result, error};

use crate::operation::Operation;

/// The longest that anything running goes without a poll.
const TICK: Duration = Duration::from_millis(1);
const SHORTEST_NAP: Duration = Duration::from_micros(50);
/// The thread keeps ticking for this many ticks after its last work. Waking it costs more than a
/// short call takes, and most callers soon wait themselves.
const TICKS_BEFORE_SLEEP: u32 = 100;
/// Idle polls between looks at the clock and offers of the core: a few microseconds.
const POLLS_PER_LOOK: u32 = 64;

/// How someone waits while nothing moves.
#[derive(Clone, Copy)]
struct Patience {
    spin: Duration,
    /// After that a nap is the lull so far divided by this, so it adds little to any wait.
    nap_divisor: u32,
}

const CALLER: Patience = Patience { spin: Duration::from_millis(2), nap_divisor: 16 };
/// The thread's core has better things to do.
const THREAD: Patience = Patience { spin: Duration::from_micros(100), nap_divisor: 3 };

/// Tells how long nothing has moved.
#[derive(Default)]
struct Lull {
    polls: u32,
    since: Option<Instant>,
}

impl Lull {
    /// Polls once, and gives the time to nap for if it is time for one.
    fn poll(&mut self, context: Context, patience: Patience) -> Option<Duration> {
        if context.advance() == Activity::Moved {
            *self = Self::default();
            return None;
        }
        self.polls = self.polls.wrapping_add(1);
        if !self.polls.is_multiple_of(POLLS_PER_LOOK) {
            return None;
        }
        let lasted = self.since.get_or_insert_with(Instant::now).elapsed();
        if lasted < patience.spin {
            thread::yield_now();
            return None;
        }
        Some((lasted / patience.nap_divisor).clamp(SHORTEST_NAP, TICK))
    }
}

#[derive(Default)]
struct Docket {
    /// Operations that the thread sees to, each with Python's token for it.
    tended: Vec<(Arc<Operation>, u64)>,
    /// The tokens of those that ended while nobody waited.
    ended: Vec<u64>,
    is_asleep: bool,
    is_closed: bool,
}

/// A context with its thread.
pub struct Driver {
    pub context: Context,
    docket: Mutex<Docket>,
    has_work: Condvar,
    has_ended: Condvar,
    /// Callers that are making progress themselves.
    waiters: AtomicUsize,
    /// The threads that a caller may use while it waits for a large call.
    pub threads: AtomicUsize,
    pid: u32,
}

impl Driver {
    pub fn start(context: Context) -> Result<Arc<Self>> {
        let (docket, has_work, has_ended, waiters) = Default::default();
        let driver = Arc::new(Self {
            context,
            docket,
            has_work,
            has_ended,
            waiters,
            threads: 1.into(),
            pid: process::id(),
        });
        let shared = driver.clone();
        if let Err(cause) = thread::Builder::new().name("tutti-progress".into()).spawn(move || shared.run()) {
            context.destroy();
            return Err(error!(NoResource, "cannot start the progress thread: {cause}"));
        }
        Ok(driver)
    }

    /// Whether this is a forked child, which could wait for ever to stop its parent's requests.
    pub fn is_inherited(&self) -> bool {
        process::id() != self.pid
    }

    /// Makes progress on this thread until `outcome` gives one, or for about `limit`.
    pub fn wait<T>(&self, limit: Duration, outcome: impl Fn() -> Option<T>) -> Option<T> {
        self.waiters.fetch_add(1, Relaxed);
        let (mut lull, start) = (Lull::default(), Instant::now());
        let mut polls = 0u32;
        let found = loop {
            let nap = lull.poll(self.context, CALLER);
            polls = polls.wrapping_add(1);
            let found = outcome();
            if found.is_some() || polls.is_multiple_of(POLLS_PER_LOOK) && start.elapsed() >= limit {
                break found;
            }
            nap.into_iter().for_each(thread::sleep);
        };
        self.waiters.fetch_sub(1, Relaxed);
        found
    }

    /// Has the thread see `operation` through, starting within a tick.
    pub fn tend(&self, operation: Arc<Operation>, token: u64) {
        let mut docket = self.docket.lock();
        docket.tended.push((operation, token));
        if docket.is_asleep {
            self.has_work.notify_one();
        }
    }

    /// Has the thread start at once.
    pub fn hurry(&self) {
        self.has_work.notify_one();
    }

    /// Sleeps for up to `limit` until some operations have ended unseen, and gives their tokens.
    /// Once closed it gives `None`.
    pub fn next_ended(&self, limit: Duration) -> Option<Vec<u64>> {
        let mut docket = self.docket.lock();
        let is_idle = |docket: &mut Docket| docket.ended.is_empty() && !docket.is_closed;
        self.has_ended.wait_while_for(&mut docket, is_idle, limit);
        (!docket.is_closed).then(|| std::mem::take(&mut docket.ended))
    }

    /// Ends the thread and the context.
    pub fn close(&self) {
        if !std::mem::replace(&mut self.docket.lock().is_closed, true) {
            self.has_work.notify_one();
            self.has_ended.notify_all();
            self.context.destroy();
        }
    }

    fn run(&self) {
        let (mut lull, mut idle_ticks) = (Lull::default(), TICKS_BEFORE_SLEEP);
        let mut docket = self.docket.lock();
        while !docket.is_closed {
            if docket.tended.is_empty() {
                idle_ticks = idle_ticks.saturating_add(1);
            } else {
                idle_ticks = 0;
                self.reap(&mut docket);
            }
            if idle_ticks > TICKS_BEFORE_SLEEP {
                docket.is_asleep = true;
                self.has_work.wait(&mut docket);
                docket.is_asleep = false;
            } else if docket.tended.is_empty() || self.waiters.load(Relaxed) > 0 {
                lull = Lull::default();
                self.has_work.wait_for(&mut docket, TICK);
            } else {
                let nap = MutexGuard::unlocked(&mut docket, || lull.poll(self.context, THREAD));
                if nap.is_some_and(|nap| !self.has_work.wait_for(&mut docket, nap).timed_out()) {
                    lull = Lull::default();
                }
            }
        }
    }

    fn reap(&self, Docket { tended, ended, .. }: &mut Docket) {
        tended.retain(|(operation, token)| {
            let has_ended = operation.outcome().is_some();
            if has_ended && !operation.is_seen.load(Relaxed) {
                ended.push(*token);
                self.has_ended.notify_one();
            }
            !has_ended
        });
    }
}
