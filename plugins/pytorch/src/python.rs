//! The classes that Python sees. `_native.pyi` describes them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tutti::raw::{self, Options};
use tutti_component::{CollType, Error, MemoryType, Rank, ReduceOp, Scalar, Stream, error};

use crate::call::{Block, Call, Side};
use crate::driver::Driver;
use crate::operation::{self, Outcome, Stage};
use crate::pairs::{Letter, Pairs};
use crate::rendezvous;

/// How long a wait goes without looking for Ctrl-C.
const SIGNAL_EVERY: Duration = Duration::from_millis(20);
/// A blocking call up to this size may run to its end inside post, deaf to Ctrl-C. An asynchronous
/// one beyond it is worth waking the thread for.
const SHORT_BYTES: usize = 1 << 20;

pyo3::import_exception!(torch.distributed, DistBackendError);

fn exception(error: Error) -> PyErr {
    DistBackendError::new_err(format!("Tutti: {error}"))
}

fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}

fn memory(is_cuda: bool) -> MemoryType {
    if is_cuda { MemoryType::Cuda } else { MemoryType::Host }
}

fn side(side: &Bound<'_, PyAny>) -> PyResult<Side> {
    if side.is_exact_instance_of::<PyTuple>() {
        return side.extract().map(Side::Whole);
    }
    let (addresses, lengths) = side.extract::<Vec<Block>>()?.into_iter().unzip();
    Ok(Side::Ragged { addresses, lengths })
}

/// Makes progress without the GIL until there is an outcome, `limit` has passed or a signal handler raises.
fn wait<T: Send>(
    py: Python<'_>,
    driver: &Driver,
    limit: Duration,
    outcome: impl Fn() -> Option<T> + Sync,
) -> PyResult<Option<T>> {
    let start = Instant::now();
    loop {
        let left = limit.saturating_sub(start.elapsed());
        let found = py.detach(|| driver.wait(left.min(SIGNAL_EVERY), &outcome));
        if found.is_some() || left <= SIGNAL_EVERY {
            return Ok(found);
        }
        py.check_signals()?;
    }
}

#[pyclass(frozen, module = "tutti_ccl._native")]
struct Collective {
    kind: CollType,
    reduction: Option<(Scalar, ReduceOp)>,
}

#[pymethods]
impl Collective {
    #[new]
    #[pyo3(signature = (kind, reduction = None))]
    fn new(kind: &str, reduction: Option<(String, String)>) -> PyResult<Self> {
        fn named<T: std::str::FromStr>(name: &str) -> PyResult<T> {
            name.parse().map_err(|_| PyValueError::new_err(format!("Tutti knows no {name:?}")))
        }
        let reduction = reduction.map(|(scalar, op)| PyResult::Ok((named(&scalar)?, named(&op)?)));
        Ok(Self { kind: named(kind)?, reduction: reduction.transpose()? })
    }
}

impl Collective {
    fn on(&self, input: Side, output: Side, root: Rank, memory: MemoryType) -> Call {
        let call = Call::new(self.kind, input, output, root, memory);
        match self.reduction {
            Some((scalar, op)) => call.reducing(scalar, op),
            None => call,
        }
    }
}

#[pyclass(frozen, module = "tutti_ccl._native")]
struct Context(Arc<Driver>);

#[pymethods]
impl Context {
    #[new]
    fn new(py: Python<'_>, rank: Rank, size: Rank, allgather: Py<PyAny>) -> PyResult<Self> {
        rendezvous::meet(py, rank, size, allgather)?.and_then(Driver::start).map(Self).map_err(exception)
    }

    fn team(&self, members: Vec<u64>, rank: Rank, identity: u64) -> PyResult<Team> {
        let raw = raw::Team::from_map(self.0.context, &members, rank, Some(identity)).map_err(exception)?;
        Ok(Team { raw, driver: self.0.clone(), pairs: Arc::new(Pairs::new(raw)) })
    }

    fn hurry(&self) {
        self.0.hurry();
    }

    fn next_ended(&self, py: Python<'_>) -> Vec<u64> {
        py.detach(|| self.0.next_ended())
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}

#[pyclass(frozen, module = "tutti_ccl._native")]
struct Team {
    raw: raw::Team,
    driver: Arc<Driver>,
    pairs: Arc<Pairs>,
}

#[pymethods]
impl Team {
    fn run(
        &self,
        collective: &Bound<'_, Collective>,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        root: Rank,
        timeout: f64,
    ) -> PyResult<()> {
        let py = collective.py();
        let call = collective.get().on(side(input)?, side(output)?, root, MemoryType::Host);
        let (blocking, timeout) = (call.len() <= SHORT_BYTES, Some(duration(timeout)));
        let options = Options { blocking, timeout, ..Options::default() };
        let request = py.detach(|| call.post(self.raw, &options, None)).map_err(exception)?;
        let outcome = match request.outcome() {
            None => wait(py, &self.driver, Duration::MAX, || request.outcome())
                .inspect_err(|_| request.stop(error!(Failed, "it was interrupted by a signal")))?,
            ended => ended,
        };
        outcome.expect("a wait with no limit has an outcome").map_err(exception)
    }

    #[allow(clippy::too_many_arguments)]
    fn start(
        &self,
        collective: &Bound<'_, Collective>,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        root: Rank,
        timeout: f64,
        stream: Option<usize>,
        owner: Py<PyAny>,
    ) -> PyResult<Operation> {
        let call = collective.get().on(side(input)?, side(output)?, root, memory(stream.is_some()));
        let options = Options { timeout: Some(duration(timeout)), ..Options::default() };
        let request = collective.py().detach(|| call.post(self.raw, &options, stream.map(Stream)));
        // A stream stands still until the thread has seen to its call.
        let is_urgent = stream.is_some() || call.len() > SHORT_BYTES;
        Ok(self.operation(Stage::Collective(request.map_err(exception)?), is_urgent, owner))
    }

    #[allow(clippy::too_many_arguments)]
    fn send(
        &self,
        py: Python<'_>,
        data: Block,
        is_cuda: bool,
        peer: Rank,
        tag: u32,
        timeout: f64,
        owner: Py<PyAny>,
    ) -> PyResult<Operation> {
        let letter = Letter { data, memory: memory(is_cuda), tag, timeout: duration(timeout) };
        let transfer = py.detach(|| self.pairs.send(peer, letter)).map_err(exception)?;
        Ok(self.operation(Stage::Transfer(transfer), data.1 > SHORT_BYTES, owner))
    }

    #[allow(clippy::too_many_arguments)]
    fn receive(
        &self,
        py: Python<'_>,
        data: Block,
        is_cuda: bool,
        peer: Option<Rank>,
        tag: u32,
        timeout: f64,
        owner: Py<PyAny>,
    ) -> PyResult<Operation> {
        let letter = Letter { data, memory: memory(is_cuda), tag, timeout: duration(timeout) };
        let receipt = py.detach(|| self.pairs.receive(peer, letter)).map_err(exception)?;
        Ok(self.operation(Stage::receiving(&self.pairs, receipt), data.1 > SHORT_BYTES, owner))
    }

    fn destroy(&self) {
        self.pairs.close();
        _ = self.raw.destroy();
    }
}

impl Team {
    fn operation(&self, stage: Stage, is_urgent: bool, owner: Py<PyAny>) -> Operation {
        let shared = Arc::new(operation::Operation::new(stage));
        Operation { shared, driver: self.driver.clone(), is_urgent, _owner: owner }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if self.driver.is_inherited() {
            std::mem::forget(self.pairs.clone());
        }
    }
}

/// Dropping it stops it, so the core never outlasts `_owner`'s memory.
#[pyclass(frozen, module = "tutti_ccl._native")]
struct Operation {
    shared: Arc<operation::Operation>,
    driver: Arc<Driver>,
    is_urgent: bool,
    _owner: Py<PyAny>,
}

#[pymethods]
impl Operation {
    fn has_ended(&self) -> bool {
        self.look().is_some()
    }

    fn wait(&self, py: Python<'_>, seconds: f64) -> PyResult<bool> {
        Ok(self.has_ended() || wait(py, &self.driver, duration(seconds), || self.look())?.is_some())
    }

    fn result(&self) -> PyResult<Option<Rank>> {
        self.look().unwrap_or_else(|| Err(error!(InvalidParam, "the call is running"))).map_err(exception)
    }

    fn hand_over(&self, token: u64) {
        self.driver.tend(self.shared.clone(), token);
        if self.is_urgent {
            self.driver.hurry();
        }
    }

    fn stop(&self, reason: &str) {
        self.shared.stop(error!(Failed, "{reason}"));
    }
}

impl Operation {
    fn look(&self) -> Option<Outcome> {
        self.shared.outcome().inspect(|_| self.shared.is_seen.store(true, Relaxed))
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        if self.shared.is_seen.load(Relaxed) {
            return;
        }
        if self.driver.is_inherited() {
            std::mem::forget(self.shared.clone());
        } else {
            self.stop("it was abandoned");
        }
    }
}

#[pymodule(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Collective>()?;
    module.add_class::<Context>()?;
    module.add_class::<crate::memory::Memory>()?;
    module.add_class::<Team>()?;
    module.add_class::<Operation>()
}
