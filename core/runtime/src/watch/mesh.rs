//! The connections between watch threads: whom to dial, whom to admit, and who has hung up.
//!
//! In each group a rank dials the survivors 1, 2, 4, … places after it. That takes a logarithmic
//! number of sockets, and news still gets round ranks that are stopped or dead.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrAny};

use super::Contact;
use super::connection::{Connection, FLAGS};
use super::journal::History;
use super::os::{JournalFile, Socket};
use super::protocol::{Departure, Endpoint, FRAME_BYTES, Fate, Frame, HANDSHAKE_BYTES};

/// The most connections that have not yet shown the secret, and how long each may take.
const MAX_STRANGERS: usize = 64;
const STRANGER_TIME: Duration = Duration::from_secs(5);
/// The pause before dialling again. It also lets a wave of goodbyes pass before the mesh is mended.
const REDIAL: Duration = Duration::from_millis(100);

pub type LinkId = u64;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// Accepted, and not yet known.
    Stranger(Instant),
    /// Dialled; the banner has not come.
    Dialling(Endpoint),
    /// The banner was right, and the hello has gone out.
    Greeting(Endpoint),
    Neighbour(Endpoint),
    /// `tutti status`, waiting for its report.
    Visitor,
}

struct Link {
    connection: Connection,
    role: Role,
}

/// What the mesh has to tell its owner.
pub enum Happening {
    Frame(LinkId, Frame),
    Joined(LinkId),
    Lost(Departure),
}

pub struct Mesh {
    endpoint: Endpoint,
    secret: u128,
    host_timeout: Duration,
    journal: Arc<JournalFile>,
    /// Each with whether it is a Unix socket.
    listeners: Vec<(Socket, bool)>,
    /// When out of descriptors, the listeners rest until then.
    accepts_from: Instant,
    links: BTreeMap<LinkId, Link>,
    next_link: LinkId,
    groups: Vec<Vec<Endpoint>>,
    pub contacts: HashMap<Endpoint, Contact>,
    pub departures: HashMap<Endpoint, Departure>,
    /// Peers that no address led to at set-up. That is a fault of the network, not a death.
    unwatched: BTreeSet<Endpoint>,
    /// Set while a group is being set up.
    pub is_meeting: bool,
    mend_at: Option<Instant>,
    pub happenings: Vec<Happening>,
}

impl Mesh {
    pub fn new(endpoint: Endpoint, secret: u128, host_timeout: Duration, journal: Arc<JournalFile>) -> Self {
        Self {
            endpoint,
            secret,
            host_timeout,
            journal,
            listeners: Vec::new(),
            accepts_from: Instant::now(),
            links: BTreeMap::new(),
            next_link: 0,
            groups: Vec::new(),
            contacts: HashMap::new(),
            departures: HashMap::new(),
            unwatched: BTreeSet::new(),
            is_meeting: false,
            mend_at: None,
            happenings: Vec::new(),
        }
    }

    pub fn listen(&mut self, listener: Socket, is_local: bool) {
        self.listeners.push((listener, is_local));
    }

    pub fn meet(&mut self, group: Vec<Contact>) {
        let endpoints: Vec<_> = group.iter().map(|contact| contact.endpoint).collect();
        if !self.groups.contains(&endpoints) {
            self.groups.push(endpoints);
        }
        self.contacts.extend(group.into_iter().map(|contact| (contact.endpoint, contact)));
        self.is_meeting = true;
        self.mend();
    }

    /// Ends set-up, giving up on neighbours that have not answered.
    pub fn finish_meeting(&mut self) {
        for endpoint in self.missing() {
            self.give_up(endpoint);
        }
        self.is_meeting = false;
    }

    /// The neighbours that this rank should have dialled and is not connected to.
    pub fn missing(&self) -> BTreeSet<Endpoint> {
        let mut wanted = BTreeSet::new();
        for group in &self.groups {
            let alive: Vec<_> =
                group.iter().filter(|endpoint| !self.departures.contains_key(endpoint)).collect();
            let Some(position) = alive.iter().position(|&&endpoint| endpoint == self.endpoint) else {
                continue;
            };
            let distances =
                (0..32).map(|power| 1 << power).take_while(|&distance| 2 * distance <= alive.len());
            // Two ranks that stand opposite each other need only one connection.
            let distances = distances.filter(|&distance| 2 * distance < alive.len() || position < distance);
            wanted.extend(distances.map(|distance| *alive[(position + distance) % alive.len()]));
        }
        wanted
            .retain(|&endpoint| !self.unwatched.contains(&endpoint) && !self.has(Role::Neighbour(endpoint)));
        wanted
    }

    pub fn has_living_neighbour(&self) -> bool {
        let is_living = |link: &Link| matches!(link.role, Role::Neighbour(endpoint) if !self.departures.contains_key(&endpoint));
        self.links.values().any(is_living)
    }

    fn has(&self, role: Role) -> bool {
        self.links.values().any(|link| link.role == role)
    }

    fn is_calling(&self, endpoint: Endpoint) -> bool {
        self.has(Role::Dialling(endpoint)) || self.has(Role::Greeting(endpoint))
    }

    fn mend_soon(&mut self) {
        self.mend_at.get_or_insert_with(|| Instant::now() + REDIAL);
    }

    /// Dials every address of each missing neighbour at once. The first that proves right is kept.
    pub fn mend(&mut self) {
        self.mend_at = None;
        for endpoint in self.missing() {
            if self.is_calling(endpoint) {
                continue;
            }
            let (mut is_own_fault, mut is_gone) = (false, false);
            let addresses: Vec<SocketAddrAny> = self.contacts[&endpoint].addresses.clone();
            for address in addresses {
                match Connection::dial(&address, self.host_timeout) {
                    Ok(connection) => _ = self.add(connection, Role::Dialling(endpoint)),
                    Err(Errno::AGAIN | Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS) => {
                        is_own_fault = true
                    }
                    // No firewall stands before a Unix socket, so even during set-up this is a death.
                    Err(Errno::CONNREFUSED) => is_gone |= address.address_family() == AddressFamily::UNIX,
                    Err(_) => {}
                }
            }
            if is_own_fault {
                self.mend_soon();
            } else if is_gone {
                self.take_for_dead(endpoint);
            } else if !self.is_calling(endpoint) {
                self.give_up(endpoint);
            }
        }
    }

    /// No address led to `endpoint`.
    fn give_up(&mut self, endpoint: Endpoint) {
        if !self.is_meeting {
            self.take_for_dead(endpoint);
        } else if self.unwatched.insert(endpoint) {
            let Contact { description, addresses, .. } = &self.contacts[&endpoint];
            tracing::warn!(
                "cannot watch the process at {description}, so its death may go unnoticed: no answer at \
                 {addresses:?}; set UCC_TL_TCP_IFACE, or raise `ulimit -n` if descriptors ran out"
            );
        }
        self.links.retain(|_, link| link.role != Role::Dialling(endpoint));
    }

    fn take_for_dead(&mut self, endpoint: Endpoint) {
        self.happenings.push(Happening::Lost(Departure { endpoint, fate: Fate::Died, history: None }));
    }

    fn add(&mut self, connection: Connection, role: Role) -> LinkId {
        self.next_link += 1;
        self.links.insert(self.next_link, Link { connection, role });
        self.next_link
    }

    /// Records a departure, and says whether it tells anything new.
    pub fn record(&mut self, departure: &Departure) -> bool {
        let known = self.departures.get(&departure.endpoint);
        let is_news = known.is_none_or(|known| known.history.is_none() && departure.history.is_some());
        if is_news {
            self.departures.insert(departure.endpoint, departure.clone());
            self.mend_soon();
        }
        is_news
    }

    pub fn send(&mut self, link: LinkId, frame: &Frame) {
        if let Some(link) = self.links.get_mut(&link) {
            link.connection.send(&frame.encode());
        }
    }

    /// Sends a frame to every neighbour but the one that it came from.
    pub fn flood(&mut self, frame: &Frame, source: Option<LinkId>) {
        let encoded = frame.encode();
        for (&id, link) in &mut self.links {
            if matches!(link.role, Role::Neighbour(_) | Role::Greeting(_)) && Some(id) != source {
                link.connection.send(&encoded);
            }
        }
    }

    pub fn has_output(&self) -> bool {
        self.links.values().any(|link| link.connection.has_output())
    }

    /// Sleeps until a socket or `wake` is ready, or until `deadline`, and deals with the sockets.
    pub fn wait(&mut self, wake: PollFd<'_>, deadline: Option<Instant>) {
        let now = Instant::now();
        let expiries = self.links.values().filter_map(|link| match link.role {
            Role::Stranger(since) => Some(since + STRANGER_TIME),
            _ => None,
        });
        let resting = Some(self.accepts_from).filter(|&until| until > now);
        let deadline = expiries.chain(deadline).chain(self.mend_at).chain(resting).min();
        let timeout = deadline.and_then(|deadline| deadline.saturating_duration_since(now).try_into().ok());

        let wanted = |link: &Link| {
            if link.connection.has_output() { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN }
        };
        let links = self.links.values().map(|link| PollFd::new(&link.connection.socket, wanted(link)));
        let listeners = self
            .listeners
            .iter()
            .filter(|_| resting.is_none())
            .map(|(socket, _)| PollFd::new(socket, PollFlags::IN));
        let mut sockets: Vec<_> = links.chain(listeners).chain([wake]).collect();
        _ = rustix::event::poll(&mut sockets, timeout.as_ref());
        let ready = self.links.keys().zip(&sockets).filter(|(_, socket)| !socket.revents().is_empty());
        let ready: Vec<_> = ready.map(|(&id, _)| id).collect();

        ready.into_iter().for_each(|id| self.serve(id));
        self.accept();
        let now = Instant::now();
        self.links
            .retain(|_, link| !matches!(link.role, Role::Stranger(since) if since + STRANGER_TIME <= now));
        if self.mend_at.is_some_and(|at| at <= now) {
            self.mend();
        }
    }

    fn accept(&mut self) {
        for index in 0..self.listeners.len() {
            for _ in 0..MAX_STRANGERS / 4 {
                let (listener, is_local) = &self.listeners[index];
                let socket = match rustix::net::accept_with(listener, FLAGS) {
                    Ok(socket) => Socket::new(socket),
                    Err(Errno::AGAIN) => break,
                    Err(_) => return self.accepts_from = Instant::now() + REDIAL,
                };
                if *is_local && socket.peer_user() != Some(rustix::process::geteuid().as_raw()) {
                    continue;
                }
                let connection = Connection::new(socket, *is_local, self.host_timeout);
                let id = self.add(connection, Role::Stranger(Instant::now()));
                self.send(id, &Frame::Banner(self.endpoint));
                // The oldest makes way. If it was a member, it dials again.
                let strangers =
                    self.links.iter().rev().filter(|(_, link)| matches!(link.role, Role::Stranger(_)));
                if let Some(oldest) = strangers.map(|(&id, _)| id).nth(MAX_STRANGERS) {
                    self.links.remove(&oldest);
                }
            }
        }
    }

    fn serve(&mut self, id: LinkId) {
        while let Some(link) = self.links.get_mut(&id) {
            link.connection.flush();
            let limit = if matches!(link.role, Role::Neighbour(_)) { FRAME_BYTES } else { HANDSHAKE_BYTES };
            let frame = match link.connection.receive(limit) {
                Ok(Some(frame)) => frame,
                Ok(None) => return,
                Err(error) => return self.close(id, &error),
            };
            match (link.role, frame) {
                (Role::Neighbour(_), frame) => self.happenings.push(Happening::Frame(id, frame)),
                (Role::Stranger(_), Frame::Hello { from, secret }) if secret == self.secret => {
                    link.connection.introduce(&Frame::Welcome, self.journal.file());
                    link.role = Role::Neighbour(from);
                    self.happenings.push(Happening::Joined(id));
                }
                (Role::Stranger(_), Frame::StatusRequest) if link.connection.is_local => {
                    link.role = Role::Visitor;
                    self.happenings.push(Happening::Frame(id, Frame::StatusRequest));
                }
                (Role::Dialling(wanted), Frame::Banner(endpoint)) if endpoint == wanted => {
                    let hello = Frame::Hello { from: self.endpoint, secret: self.contacts[&wanted].secret };
                    link.connection.introduce(&hello, self.journal.file());
                    link.role = Role::Greeting(wanted);
                    self.links.retain(|_, link| link.role != Role::Dialling(wanted));
                }
                (Role::Greeting(endpoint), Frame::Welcome) => {
                    link.role = Role::Neighbour(endpoint);
                    self.happenings.push(Happening::Joined(id));
                }
                _ => return self.close(id, &ErrorKind::InvalidData.into()),
            }
        }
    }

    fn close(&mut self, id: LinkId, cause: &io::Error) {
        let Some(Link { connection, role }) = self.links.remove(&id) else { return };
        match role {
            Role::Neighbour(endpoint) => {
                let was_closed = matches!(
                    cause.kind(),
                    ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
                );
                let fate = if was_closed { Fate::Died } else { Fate::Unreachable };
                let words = connection.journal.as_ref().and_then(JournalFile::copy_of);
                let history = words.map(|words| History::read(&words).condensed(None));
                self.happenings.push(Happening::Lost(Departure { endpoint, fate, history }));
            }
            // It was there, but turned this connection away with other strangers, or has just gone.
            Role::Greeting(_) => self.mend_soon(),
            Role::Dialling(_) if connection.is_local => self.mend_soon(),
            Role::Dialling(endpoint)
                if !self.is_calling(endpoint) && !self.has(Role::Neighbour(endpoint)) =>
            {
                self.give_up(endpoint)
            }
            Role::Dialling(_) | Role::Stranger(_) | Role::Visitor => {}
        }
    }
}
