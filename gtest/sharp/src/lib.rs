//! Real aggregators on threads of the test, each on a loopback port of its own.

use std::fmt;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rustix::net::{self, AddressFamily, SocketType};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tempfile::NamedTempFile;
use tutti::raw::{Library, Threading};
use tutti::settings::Config;
use tutti_aggregator::{Limits, Statistics, read_key};

/// The key of every aggregator here.
pub const KEY: &str = "a key that only these tests use";
/// The limits of `tutti aggregate`.
pub const ROOMY: Limits = Limits { memory: 256 << 20, window: 512 << 10 };

/// A file that holds `key`.
pub fn key_file(key: &str) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(key.as_bytes()).unwrap();
    file
}

/// Waits for what must happen, however slow the machine is.
#[track_caller]
pub fn wait_until(mut has_happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !has_happened() {
        assert!(start.elapsed() < Duration::from_secs(100), "it never happened");
        thread::sleep(Duration::from_micros(200));
    }
}

/// An aggregator that can be stopped and started again. It displays as its address.
pub struct Aggregator {
    /// Where it listens.
    pub address: SocketAddr,
    /// Keeps the port from other programs while nothing listens on it.
    _claim: OwnedFd,
    shared: Arc<(AtomicBool, Mutex<Statistics>)>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Aggregator {
    /// One that refuses connections until it is started.
    pub fn stopped() -> Self {
        // One process holds both ends of every connection.
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
        let claim = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        net::sockopt::set_socket_reuseaddr(&claim, true).unwrap();
        net::bind(&claim, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
        let address = net::getsockname(&claim).unwrap().try_into().unwrap();
        Self { address, _claim: claim, shared: Arc::default(), thread: Mutex::default() }
    }

    /// Several that are running.
    pub fn several<const N: usize>(limits: Limits) -> [Self; N] {
        let all = [(); N].map(|()| Self::stopped());
        all.iter().for_each(|aggregator| aggregator.start(limits));
        all
    }

    /// Starts it afresh.
    pub fn start(&self, limits: Limits) {
        let config = Config::from_vars(None, [("UCC_LOG_LEVEL".into(), "fatal".into())]);
        let library = Library::new(config, Threading::MULTIPLE).unwrap();
        let executor = library.devices().executor(Default::default()).unwrap().clone();
        let (listener, shared) = (TcpListener::bind(self.address).unwrap(), self.shared.clone());
        let key = read_key(key_file(KEY).path()).unwrap();
        shared.0.store(true, SeqCst);
        let goes_on = move |statistics| {
            *shared.1.lock() = statistics;
            shared.0.load(SeqCst)
        };
        let serve = move || tutti_aggregator::serve(listener, key, executor, limits, goes_on).unwrap();
        *self.thread.lock() = Some(thread::spawn(serve));
    }

    /// Closes all its sockets without a word, as its death would, and gives its last figures.
    pub fn stop(&self) -> Statistics {
        self.shared.0.store(false, SeqCst);
        if let Some(thread) = self.thread.lock().take() {
            assert!(thread.join().is_ok() || thread::panicking(), "the aggregator panicked");
        }
        *self.statistics()
    }

    /// Its recent figures. It stands still for as long as they are held.
    pub fn statistics(&self) -> MutexGuard<'_, Statistics> {
        self.shared.1.lock()
    }
}

impl Drop for Aggregator {
    fn drop(&mut self) {
        self.stop();
    }
}

impl fmt::Display for Aggregator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}
