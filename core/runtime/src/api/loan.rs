//! Lends buffers to the core.
//!
//! The core may touch a buffer while its request's status is `RUNNING`, from whichever thread
//! makes progress. So [`run`] never returns or unwinds in that state, and a [`Loan`] owns its
//! buffers on the heap and stops the request before it shows or frees them. Leaking a loan leaks them.

use std::ptr::NonNull;
use std::sync::Arc;

use tutti_component::{CollType, Datatype, MemoryType, ReduceOp, Result, Scalar, bail, error};

use super::call::Terms;
use super::team::Home;
use super::{Element, Input};
use crate::raw::{self, Arguments, Blocks, Buffer, Integers, Options, Which};

/// A call with the addresses of its buffers.
struct Lent<'a> {
    terms: &'a Terms<'a>,
    in_place: bool,
    input: Buffer,
    output: Buffer,
}

impl<'a> Lent<'a> {
    #[inline]
    fn new<T: Element>(
        terms: &'a Terms<'a>,
        in_place: bool,
        input: NonNull<[T]>,
        output: NonNull<[T]>,
    ) -> Result<Self> {
        let input = if in_place { output } else { input };
        let datatype = match T::HAS_INDEX {
            true => pair_type(terms, T::SCALAR, size_of::<T>()).map_err(|error| error.during(terms.kind))?,
            false => T::SCALAR.into(),
        };
        Ok(Self { terms, in_place, input: describe(input, datatype), output: describe(output, datatype) })
    }

    #[inline]
    fn init(&self, options: Options) -> Result<&'static raw::Request> {
        let request = self.terms.team.raw.init(self, &Options { timeout: self.terms.timeout, ..options });
        request.map_err(|error| error.during(self.terms.kind))
    }
}

/// Value-index pairs of `size` bytes, as a generic type whose reduction is the host executor's kernel.
fn pair_type(terms: &Terms<'_>, value: Scalar, size: usize) -> Result<Datatype> {
    let reduce = terms.team.raw.devices()?.executor(MemoryType::Host)?.value_index_kernel(value, terms.op);
    if terms.kind.reduces() && reduce.is_none() {
        bail!(NotSupported, "operation {} is not defined on pairs of {value} and an index", terms.op);
    }
    Ok(Datatype::Generic { size, reduce })
}

#[inline]
fn describe<T>(slice: NonNull<[T]>, datatype: Datatype) -> Buffer {
    let (address, count) = (slice.as_ptr().expose_provenance(), slice.len() as u64);
    Buffer { address, count, datatype, memory: Some(MemoryType::Host) }
}

// SAFETY: a `Lent` is made only by `run` and `Loan::new`, which keep the promise of the module's
// comment for both slices. `blocks` checks that the counts stay inside them.
unsafe impl Arguments for Lent<'_> {
    fn kind(&self) -> CollType {
        self.terms.kind
    }

    fn in_place(&self) -> bool {
        self.in_place
    }

    fn root(&self) -> u64 {
        self.terms.root as u64
    }

    fn op(&self) -> Result<ReduceOp> {
        Ok(self.terms.op)
    }

    fn buffer(&self, which: Which) -> Result<Buffer> {
        use {CollType::*, Which::*};
        let Terms { kind, team, .. } = *self.terms;
        let buffer = if which == Src { self.input } else { self.output };
        // The core divides bytes, and so would cut an element in two.
        let has_blocks = matches!((kind, which), (Allgather | Alltoall | Gather, Dst) | (Scatter, Src));
        if has_blocks && !buffer.count.is_multiple_of(team.size() as u64) {
            bail!(
                InvalidParam,
                "a buffer of {} elements does not divide among {} ranks",
                buffer.count,
                team.size()
            );
        }
        Ok(buffer)
    }

    fn blocks(&self, which: Which, ranks: usize, _displaced: bool) -> Result<Blocks<'_>> {
        let Terms { kind, team, input_counts, output_counts, .. } = *self.terms;
        // UCC passes the counts of reduce_scatterv with its output, which is one of their blocks.
        let is_scattered = kind == CollType::ReduceScatterv;
        let counts = if which == Which::Src || is_scattered { input_counts } else { output_counts };
        if counts.len() != ranks {
            bail!(InvalidParam, "there are {} counts for {ranks} ranks", counts.len());
        } else if kind == CollType::Alltoallv && self.in_place && input_counts != output_counts {
            bail!(InvalidParam, "in place, the counts of the input and of the output must be equal");
        }
        let Buffer { address, count, datatype, memory } = self.buffer(which)?;
        let wanted = match is_scattered && !self.in_place {
            true => counts[team.rank()] as u128,
            false => counts.iter().map(|&count| count as u128).sum(),
        };
        if wanted != count.into() {
            let side = if which == Which::Src { "input" } else { "output" };
            bail!(InvalidParam, "the {side} has {count} elements, but the counts give it {wanted}");
        }
        Ok(Blocks { address, counts: Integers::Usize(counts), displacements: None, datatype, memory })
    }
}

/// Runs a call on borrowed buffers.
#[inline]
pub(super) fn run<T: Element, I: Input<T>>(terms: &Terms<'_>, input: &I, output: &mut [T]) -> Result<()> {
    run_lent(&Lent::new(terms, I::IN_PLACE, input.elements().into(), output.into())?)
}

fn run_lent(lent: &Lent<'_>) -> Result<()> {
    let request = Held(lent.init(Options { blocking: true, ..Options::default() })?);
    request.0.post()?;
    lent.terms.team.home.wait(request.0)
}

/// A request of the core that is finalized when dropped.
struct Held(&'static raw::Request);

impl Drop for Held {
    #[inline]
    fn drop(&mut self) {
        if self.0.status() == raw::Request::RUNNING {
            // Only a panic inside the core leads here, after which it cannot be trusted to stop.
            std::process::abort();
        }
        _ = self.0.finalize();
    }
}

/// A request that may outlive its team's handle. Dropping it stops it.
pub(super) struct Operation {
    request: Held,
    home: Arc<Home>,
}

impl Operation {
    pub fn post(&mut self) -> Result<()> {
        self.request.0.post()
    }

    pub fn test(&mut self) -> Result<bool> {
        self.home.advance(self.request.0);
        if self.is_running() { Ok(false) } else { self.wait().map(|()| true) }
    }

    pub fn wait(&mut self) -> Result<()> {
        self.home.wait(self.request.0)
    }

    /// Gives it up if it is running, and returns once the core has let go of the buffers.
    pub fn stop(&mut self) {
        if self.is_running() {
            self.request.0.abort(error!(Failed, "it was cancelled while running"));
            _ = self.wait();
        }
    }

    fn is_running(&self) -> bool {
        self.request.0.status() == raw::Request::RUNNING
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        self.stop();
    }
}

/// A box that, unlike `Box`, may be moved while its contents are borrowed.
struct Parked<B>(NonNull<B>);

impl<B> Parked<B> {
    fn into_inner(self) -> B {
        let parked = std::mem::ManuallyDrop::new(self);
        // SAFETY: the pointer came from a `Box`, and `drop` does not free it again.
        *unsafe { Box::from_raw(parked.0.as_ptr()) }
    }
}

impl<B> Drop for Parked<B> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a `Box`.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// An operation with the buffers that it owns.
pub(super) struct Loan<T, I, O> {
    /// First, so that it stops before the buffers are dropped.
    operation: Operation,
    /// Untouched while `input` and `output` borrow from it.
    buffers: Parked<(I, O)>,
    input: NonNull<[T]>,
    input_is_writable: bool,
    output: NonNull<[T]>,
}

// SAFETY: it owns an `I` and an `O`, and its pointers stand for borrows of their elements.
unsafe impl<T: Element, I: Send, O: Send> Send for Loan<T, I, O> {}
// SAFETY: nothing can be reached through a shared reference to it.
unsafe impl<T: Element, I, O> Sync for Loan<T, I, O> {}

impl<T: Element, I: Input<T> + 'static, O: AsMut<[T]> + 'static> Loan<T, I, O> {
    pub fn once(terms: &Terms<'_>, input: I, output: O) -> Result<Self> {
        Self::new(terms, false, (input, output), |input| input.elements().into())
    }

    pub fn persistent(terms: &Terms<'_>, input: I, output: O) -> Result<Self>
    where
        I: AsMut<[T]>,
    {
        Self::new(terms, true, (input, output), |input| input.as_mut().into())
    }

    fn new(
        terms: &Terms<'_>,
        persistent: bool,
        buffers: (I, O),
        borrow_input: impl FnOnce(&mut I) -> NonNull<[T]>,
    ) -> Result<Self> {
        let mut buffers = Parked(Box::leak(Box::new(buffers)).into());
        // SAFETY: the box is live, and this is the only borrow of it until it is freed.
        let (input, output) = unsafe { buffers.0.as_mut() };
        let (input, output) = (borrow_input(input), output.as_mut().into());
        let options = Options { persistent, ..Options::default() };
        let request = Held(Lent::new(terms, I::IN_PLACE, input, output)?.init(options)?);
        let operation = Operation { request, home: terms.team.home.clone() };
        Ok(Self { operation, buffers, input, input_is_writable: persistent, output })
    }
}

impl<T, I, O> Loan<T, I, O> {
    /// The operation, which the caller must not swap for another.
    pub fn operation(&mut self) -> &mut Operation {
        &mut self.operation
    }

    /// The input and output of a persistent loan.
    pub fn slices(&mut self) -> (&mut [T], &mut [T]) {
        assert!(self.input_is_writable);
        self.operation.stop();
        // SAFETY: both came from exclusive borrows of the parked buffers. The core has let go of
        // them, and cannot be asked to start again while `self` is borrowed.
        unsafe { (self.input.as_mut(), self.output.as_mut()) }
    }

    pub fn into_buffers(self) -> (I, O) {
        drop(self.operation);
        self.buffers.into_inner()
    }
}
