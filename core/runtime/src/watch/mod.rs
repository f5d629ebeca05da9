//! The watch: one sleeping thread for each context, which notices deaths and relays them, spreads
//! failures, and answers "where are you?" while the application is busy elsewhere.
//!
//! It has its own sockets, so it works whichever TLs run. It never touches a request: it leaves
//! `News` and sets a flag, and the thread that makes progress acts on them.

mod agent;
mod connection;
mod journal;
mod mesh;
#[allow(unsafe_code)]
mod os;
mod protocol;
mod recent;
mod report;
mod status;
mod witness;

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, thread};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};
use rustix::net::addr::SocketAddrArg;
use rustix::net::{self, SocketAddrAny, SocketAddrUnix, SocketType};
use tutti_component::{CallName, Error, Rank, Result, error};

use self::journal::Journal;
pub(crate) use self::journal::{Sighting, Signature, State};
pub(crate) use self::os::generation;
use self::os::{JournalFile, Socket};
pub(crate) use self::protocol::{Departure, Endpoint, Failure, Fate};
pub(crate) use self::recent::Recent;
pub use self::status::status;
pub use self::witness::testify;

/// How long a leaving rank waits for its own watch to say goodbye, without which it counts as dead.
const LEAVE_TIME: Duration = Duration::from_secs(5);

/// How to reach another context's watch.
pub(crate) struct Contact {
    pub endpoint: Endpoint,
    pub secret: u128,
    /// Its host and process, for messages.
    pub description: String,
    pub addresses: Vec<SocketAddrAny>,
}

/// A call that has waited long enough to ask the other ranks about it.
pub(crate) struct Suspicion {
    pub name: CallName,
    pub signature: Signature,
    pub rank: Rank,
    pub members: Vec<Endpoint>,
    /// Set if it has waited long enough for a stall report.
    pub stalled_for: Option<Duration>,
}

pub(crate) enum News {
    Departure(Departure),
    Failure(Failure),
}

enum Command {
    Listen(Socket),
    Meet(Vec<Contact>),
    Announce(Failure),
    Inquire(Suspicion),
    Publish(u64),
    /// The sender is dropped once the goodbye is out.
    Leave(Fate, Sender<()>),
}

/// What the two threads share.
struct Shared {
    commands: Sender<Command>,
    wake: OwnedFd,
    journal: Arc<JournalFile>,
    has_news: AtomicBool,
    news: Mutex<Vec<News>>,
    /// The members of each team, by incarnation.
    teams: Mutex<HashMap<u64, Vec<Endpoint>>>,
    /// What each rank has chosen at the end of each shrink.
    choices: Mutex<HashSet<(Endpoint, u64)>>,
    /// How many groups the mesh has finished connecting.
    meetings: AtomicU64,
    generation: usize,
}

impl Shared {
    fn command(&self, command: Command) {
        _ = self.commands.send(command);
        _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }

    fn tell(&self, news: News) {
        let mut all = self.news.lock();
        // A rank that is away from the library for long misses old failures, but no departure.
        if all.len() < 4096 || matches!(news, News::Departure(_)) {
            all.push(news);
        }
        self.has_news.store(true, Relaxed);
    }

    /// Says goodbye, so that leaving differs from dying, and says whether the thread has ended.
    fn leave(&self, fate: Fate) -> bool {
        let (done, wait) = mpsc::channel();
        self.generation == generation() && {
            self.command(Command::Leave(fate, done));
            wait.recv_timeout(LEAVE_TIME) == Err(mpsc::RecvTimeoutError::Disconnected)
        }
    }
}

/// Every watch of this process, since some clients exit without destroying their contexts.
static WATCHES: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

extern "C" fn at_exit() {
    // In a forked child the lock may be held by a thread that is not there.
    let watches = WATCHES.try_lock_for(Duration::from_millis(10));
    for watch in watches.iter().flat_map(|watches| watches.iter()).filter_map(Weak::upgrade) {
        watch.leave(Fate::Exited);
    }
}

struct JournalRef(Arc<JournalFile>);

impl std::ops::Deref for JournalRef {
    type Target = journal::Words;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// The handle of a context's watch thread. Dropping it says goodbye.
pub(crate) struct Watch {
    shared: Arc<Shared>,
    journal: Journal<JournalRef>,
    thread: Option<thread::JoinHandle<()>>,
    pub secret: u128,
    /// Where it listens for other nodes; nowhere until it has met one.
    pub addresses: Vec<SocketAddr>,
    meetings: u64,
}

fn socket_prefix(pid: u32) -> String {
    format!("tutti-watch-{pid}-")
}

/// The abstract socket on which a context's watch listens for its own node.
pub(crate) fn local_address(pid: u32, endpoint: Endpoint) -> SocketAddrAny {
    let name = format!("{}{endpoint:016x}", socket_prefix(pid));
    SocketAddrUnix::new_abstract_name(name.as_bytes()).expect("the name is short").as_any()
}

fn listener(address: &SocketAddrAny) -> io::Result<Socket> {
    let socket =
        Socket::new(net::socket_with(address.address_family(), SocketType::STREAM, connection::FLAGS, None)?);
    net::bind(&socket, address)?;
    net::listen(&socket, 256)?;
    Ok(socket)
}

fn start_error(cause: io::Error) -> Error {
    let remedy = match cause.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => "; raise `ulimit -n`",
        Some(libc::EAGAIN | libc::ENOMEM) => "; raise `ulimit -v` or `ulimit -u`",
        _ => "",
    };
    error!(NoResource, "cannot start to watch the other ranks: {cause}{remedy}")
}

impl Watch {
    pub fn start(endpoint: Endpoint, secret: u128, host_timeout: Duration) -> Result<Self> {
        let start = || -> io::Result<Self> {
            os::install_fork_hook();
            let (journal, (commands, inbox)) = (Arc::new(JournalFile::new()?), mpsc::channel());
            let shared = Arc::new(Shared {
                commands,
                wake: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
                journal: journal.clone(),
                has_news: false.into(),
                news: Mutex::default(),
                teams: Mutex::default(),
                choices: Mutex::default(),
                meetings: 0.into(),
                generation: generation(),
            });
            let mut mesh = mesh::Mesh::new(endpoint, secret, host_timeout, journal.clone());
            mesh.listen(listener(&local_address(std::process::id(), endpoint))?, true);
            let agent = agent::Agent::new(endpoint, shared.clone(), mesh);
            let builder = thread::Builder::new().name("tutti-watch".into()).stack_size(512 << 10);
            let thread = Some(os::without_signals(|| builder.spawn(move || agent.run(&inbox)))?);
            let mut watches = WATCHES.lock();
            watches.retain(|watch| watch.strong_count() > 0);
            watches.push(Arc::downgrade(&shared));
            let journal = Journal::new(JournalRef(journal));
            Ok(Self { shared, journal, thread, secret, addresses: Vec::new(), meetings: 0 })
        };
        start().map_err(start_error)
    }

    /// Listens for other nodes on each of these addresses that can be bound.
    pub fn listen(&mut self, addresses: impl IntoIterator<Item = SocketAddr>) -> Result<()> {
        for address in addresses {
            match listener(&address.as_any())
                .and_then(|socket| Ok((net::getsockname(&socket)?.try_into()?, socket)))
            {
                Ok((bound, socket)) => {
                    self.addresses.push(bound);
                    self.shared.command(Command::Listen(socket));
                }
                Err(cause) if cause.kind() == io::ErrorKind::AddrNotAvailable => {}
                Err(cause) => return Err(start_error(cause)),
            }
        }
        Ok(())
    }

    /// Holds the descriptors that meeting a group takes, so that a shortage shows beforehand.
    pub fn reserve(&self, ranks: usize) -> Result<Vec<OwnedFd>> {
        // Each neighbour takes a socket and a journal.
        let neighbours = (2 * ranks.ilog2() as usize).min(ranks - 1);
        (0..=2 * neighbours).map(|_| self.shared.wake.try_clone().map_err(start_error)).collect()
    }

    /// Starts to connect to a group's watches.
    pub fn meet(&mut self, group: Vec<Contact>) {
        self.meetings += 1;
        self.shared.command(Command::Meet(group));
    }

    /// Whether it has connected to every group, or given up.
    pub fn has_met(&self) -> bool {
        self.shared.meetings.load(Acquire) == self.meetings
    }

    pub fn add_team(&self, incarnation: u64, members: Vec<Endpoint>) {
        self.shared.teams.lock().insert(incarnation, members);
    }

    pub fn remove_team(&self, incarnation: u64) {
        self.shared.teams.lock().remove(&incarnation);
    }

    /// Notes a post in the journal, and gives the position to pass to `end`.
    #[inline(always)]
    pub fn begin(&mut self, name: CallName, signature: Signature) -> u64 {
        self.journal.begin(name, signature)
    }

    #[inline(always)]
    pub fn end(&mut self, position: u64, state: State) {
        self.journal.end(position, state);
    }

    /// Whether there is news, or this is a forked child that has no watch at all.
    #[inline(always)]
    pub fn needs_attention(&self) -> bool {
        self.shared.has_news.load(Relaxed) || self.is_inherited()
    }

    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.shared.generation != generation()
    }

    pub fn take_news(&self) -> Vec<News> {
        let mut news = self.shared.news.lock();
        self.shared.has_news.store(false, Relaxed);
        std::mem::take(&mut *news)
    }

    pub fn announce(&self, failure: Failure) {
        self.shared.command(Command::Announce(failure));
    }

    pub fn inquire(&self, suspicion: Suspicion) {
        self.shared.command(Command::Inquire(suspicion));
    }

    /// Tells every rank how a shrink has ended on this one.
    pub fn publish(&self, choice: u64) {
        self.shared.command(Command::Publish(choice));
    }

    pub fn has_published(&self, endpoint: Endpoint, choice: u64) -> bool {
        self.shared.choices.lock().contains(&(endpoint, choice))
    }

    /// Gets what has been announced out of the door, before the process aborts.
    pub fn flush(&self) {
        self.shared.leave(Fate::Exited);
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        match self.thread.take() {
            Some(thread) if self.shared.leave(Fate::Left) => _ = thread.join(),
            thread => std::mem::forget(thread),
        }
    }
}
