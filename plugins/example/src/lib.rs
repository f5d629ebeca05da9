//! `tl/example`: small allreduces within a node, over Unix datagram sockets.
//!
//! Each rank sends its vector to every rank, itself included, and reduces the vectors that it gets
//! in rank order, so that all ranks have the same bits. `c/dgram.c` does the same in C.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;

use tutti_component::{
    Activity, AlgorithmId, CallName, Capabilities, CollType, Collective, Completion, Datatype, Error,
    Executor, HostBuffer, Manifest, MemoryType, MemoryTypes, Offer, Peer, PeerId, Posted, Rank, ReduceOp,
    Reduction, Result, Score, Setting, SettingType, Settings, Setup, Span, Store, TaskId, TeamId, TeamInfo,
    TeamShape, Transport, TransportLayer, bail, error,
};

tutti_component::register!(Tl, Example);
tutti_plugin::export!();

/// Above the 15 of `tl/shm`.
const SCORE: Score = 20;
const LONGEST_VECTOR: usize = 32 << 10;
const MAX_BYTES: Setting = Setting::new(
    "MAX_BYTES",
    SettingType::Bytes { min: 1, max: LONGEST_VECTOR as u64 },
    "4096",
    "The largest allreduce that it bids for.",
)
.shared();

/// What precedes a vector: the name of the call, the sender's rank, and its history. Anyone on the
/// node can write to the socket, but a stranger cannot guess a name.
type Envelope = [u8; 40];
/// Where the history starts. Letters match on what comes before it.
const HISTORY: usize = 32;

fn envelope(name: CallName, sender: Rank) -> Envelope {
    let words = [name.channel, name.sequence, name.round.into(), sender.into(), name.history.into()]
        .map(u64::to_ne_bytes);
    std::array::from_fn(|index| words.as_flattened()[index])
}

fn failed(cause: io::Error) -> Error {
    error!(Failed, "the socket of tl/example failed: {cause}")
}

struct Example;

impl TransportLayer for Example {
    fn manifest(&self) -> Manifest {
        let summary = "small allreduces over Unix datagram sockets, in Rust";
        Manifest { settings: vec![MAX_BYTES], ..Manifest::new("example", summary, SCORE) }
    }

    fn offers(&self, shape: &TeamShape, _: Capabilities, settings: &Settings) -> Vec<Offer> {
        let bytes = 0..=settings.number(&MAX_BYTES).map_or(LONGEST_VECTOR, |most| most as usize);
        let offer =
            Offer { memory: MemoryTypes::HOST, bytes, ..Offer::always(CollType::Allreduce, SCORE, 0) };
        if shape.nodes == 1 && shape.size > 1 { vec![offer] } else { Vec::new() }
    }

    fn open(&self, setup: &Setup<'_>) -> Result<Box<dyn Transport>> {
        let socket = UnixDatagram::bind_addr(&address_of(setup.endpoint)?).map_err(failed)?;
        socket.set_nonblocking(true).map_err(failed)?;
        tracing::debug!(endpoint = setup.endpoint, "listening");
        let executor = setup.devices.executor(MemoryType::Host)?.clone();
        let (peers, teams, tasks) = Default::default();
        Ok(Box::new(Office { mail: Mail { socket, executor, peers, letters: Vec::new() }, teams, tasks }))
    }
}

/// Peers know each other's endpoints, so this TL needs no address of its own.
fn address_of(endpoint: u64) -> Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("tutti-example-{endpoint:x}")).map_err(failed)
}

struct Office {
    mail: Mail,
    teams: HashMap<TeamId, Team>,
    tasks: BTreeMap<TaskId, Task>,
}

struct Team {
    rank: Rank,
    peers: Vec<PeerId>,
}

struct Task {
    team: TeamId,
    input: Span,
    output: Span,
    datatype: Datatype,
    op: ReduceOp,
    run: Option<Run>,
}

struct Run {
    name: CallName,
    /// How many ranks have been sent the vector.
    sent: usize,
    abort_reason: Option<Error>,
}

struct Mail {
    socket: UnixDatagram,
    executor: Arc<dyn Executor>,
    peers: HashMap<PeerId, SocketAddr>,
    /// Oldest first. A letter may come before its task is posted.
    letters: Vec<(Envelope, HostBuffer)>,
}

impl Mail {
    fn receive(&mut self) -> Result<()> {
        let mut datagram = [0; size_of::<Envelope>() + LONGEST_VECTOR];
        loop {
            let len = match self.socket.recv(&mut datagram) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(()),
                outcome => outcome.map_err(failed)?,
            };
            if let Some((envelope, vector)) = datagram[..len].split_first_chunk() {
                let copy = HostBuffer::new(vector.len())?;
                copy.span().write(vector);
                self.letters.push((*envelope, copy));
            }
        }
    }

    /// Does what can be done without waiting, and says whether the task is complete.
    fn advance(&mut self, team: &Team, task: &mut Task) -> Result<bool> {
        let Some(run) = &mut task.run else { return Ok(false) };
        run.abort_reason.take().map_or(Ok(()), Err)?;
        self.receive()?;
        while let Some(peer) = team.peers.get(run.sent) {
            let mut datagram = envelope(run.name, team.rank).to_vec();
            datagram.resize(size_of::<Envelope>() + task.input.len(), 0);
            task.input.read(&mut datagram[size_of::<Envelope>()..]);
            match self.socket.send_to_addr(&datagram, &self.peers[peer]) {
                Ok(_) => run.sent += 1,
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(cause) => return Err(failed(cause)),
            }
        }

        let size = team.peers.len() as Rank;
        let find = |sender| {
            self.letters
                .iter()
                .position(|letter| letter.0[..HISTORY] == envelope(run.name, sender)[..HISTORY])
        };
        let Some(mut found) = (0..size).map(find).collect::<Option<Vec<_>>>() else { return Ok(false) };
        let sources: Vec<_> = found.iter().map(|&index| self.letters[index].1.span()).collect();
        let fits = |(theirs, vector): &(Envelope, HostBuffer)| {
            let (theirs, ours) = (&theirs[HISTORY..], u64::from(run.name.history).to_ne_bytes());
            vector.span().len() == task.output.len() && (theirs == ours || theirs == [0; 8] || ours == [0; 8])
        };
        if let Some(sender) = found.iter().position(|&index| !fits(&self.letters[index])) {
            bail!(InvalidParam, "the call of rank {sender} differs from this rank's");
        }
        let Task { output: dst, ref datatype, op, .. } = *task;
        let divisor = if op == ReduceOp::Avg { size } else { 1 };
        self.executor.reduce(&Reduction {
            dst,
            sources: &sources,
            datatype,
            op,
            divisor,
            store: Store::Cached,
        })?;
        found.sort_unstable();
        found.into_iter().rev().for_each(|index| _ = self.letters.remove(index));
        Ok(true)
    }
}

impl Transport for Office {
    fn connect(&mut self, group: &[Peer<'_>]) -> Result<()> {
        for peer in group {
            self.mail.peers.insert(peer.id, address_of(peer.endpoint)?);
        }
        Ok(())
    }

    fn create_team(&mut self, team: &TeamInfo<'_>, _: Capabilities, _: &Settings) -> Result<()> {
        self.teams.insert(team.id, Team { rank: team.rank, peers: team.peers.to_vec() });
        Ok(())
    }

    fn destroy_team(&mut self, team: TeamId) {
        self.teams.remove(&team);
    }

    fn init(&mut self, task: TaskId, team: TeamId, _: AlgorithmId, call: &Collective<'_>) -> Result<()> {
        // A TUNE string can send it sizes that it did not bid for.
        if call.bytes > LONGEST_VECTOR {
            bail!(NotSupported, "a datagram holds at most {LONGEST_VECTOR} bytes");
        }
        let Collective { input, output, datatype, op, .. } = *call;
        self.tasks
            .insert(task, Task { team, input: input.span, output: output.span, datatype, op, run: None });
        Ok(())
    }

    fn post(&mut self, task: TaskId, name: CallName) -> Result<Posted> {
        self.tasks.entry(task).and_modify(|task| task.run = Some(Run { name, sent: 0, abort_reason: None }));
        Ok(Posted::Running)
    }

    fn progress(&mut self, ended: &mut Vec<Completion>) -> Activity {
        for (&id, task) in &mut self.tasks {
            let outcome = self.mail.advance(&self.teams[&task.team], task);
            if outcome != Ok(false) {
                task.run = None;
                ended.push(Completion { task: id, error: outcome.err() });
            }
        }
        // The core counts a task that ends as movement.
        Activity::Idle
    }

    fn abort(&mut self, task: TaskId, reason: Error) {
        if let Some(run) = self.tasks.get_mut(&task).and_then(|task| task.run.as_mut()) {
            run.abort_reason.get_or_insert(reason);
        }
    }

    fn finalize(&mut self, task: TaskId) {
        self.tasks.remove(&task);
    }
}
