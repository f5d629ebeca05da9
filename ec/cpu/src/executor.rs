//! Checks a request, and cuts it into the ranges that kernels take.

use std::mem::MaybeUninit;
use std::{ptr, slice};

use tutti_component::{
    Datatype, Error, Executor, MemoryTypes, ReduceOp, Reduction, Result, Span, Store, Ticket, error,
};

use crate::generic;
use crate::kernel::{self, Output};
use crate::table::{Entry, Table};

/// Below this many bytes, neither aligning nor streaming repays its set-up.
const SHORT: usize = 512;

/// The size of the buffer for results that cannot go straight to their place.
const STAGE: usize = 4096;

/// Uninitialised bytes on the stack, aligned to a cache line.
#[repr(align(64))]
pub(crate) struct Scratch<const LEN: usize>(MaybeUninit<[u8; LEN]>);

impl<const LEN: usize> Scratch<LEN> {
    pub fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    pub fn start(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}

pub(crate) struct CpuExecutor {
    table: Table,
}

impl CpuExecutor {
    pub fn new(table: Table) -> Self {
        Self { table }
    }

    /// Reduces with stores that never straddle a cache line, where the alignment allows.
    ///
    /// # Safety
    /// The reduction has passed the checks in `reduce`, and `entry` is from this table.
    #[inline(never)]
    unsafe fn reduce_long(&self, entry: &Entry, reduction: &Reduction<'_>, divisor: u32) {
        let &Reduction { dst, sources, datatype, store, .. } = reduction;
        let (to, len) = (dst.as_ptr(), dst.len());
        let cached = Output { divisor, store: Store::Cached };
        let lines = kernel::whole_lines(to, len);
        let can_split = entry.streams && lines.start & (datatype.size() - 1) == 0;
        let divides_later = divisor > 1 && entry.divide.is_some();
        // SAFETY: every range is whole elements of the spans, and only whole lines are streamed.
        unsafe {
            if divides_later || store == Store::Streaming && !can_split {
                self.reduce_staged(entry, reduction, divisor);
            } else if can_split {
                if lines.start > 0 {
                    (entry.short)(to, sources, 0..lines.start, cached);
                }
                (entry.long)(to.add(lines.start), sources, lines.clone(), Output { divisor, store });
                if lines.end < len {
                    (entry.short)(to.add(lines.end), sources, lines.end..len, cached);
                }
            } else {
                (entry.long)(to, sources, 0..len, cached);
            }
        }
        if store == Store::Streaming {
            kernel::fence();
        }
    }

    /// Reduces piece by piece into a buffer, and divides and copies from there.
    ///
    /// # Safety
    /// As for `reduce_long`. A fence follows a streamed result.
    #[inline(never)]
    unsafe fn reduce_staged(&self, entry: &Entry, reduction: &Reduction<'_>, divisor: u32) {
        let &Reduction { dst, sources, store, .. } = reduction;
        let mut scratch = Scratch::<STAGE>::new();
        let stage = scratch.start();
        for at in (0..dst.len()).step_by(STAGE) {
            let len = STAGE.min(dst.len() - at);
            let kernel = if len < SHORT { entry.short } else { entry.long };
            // SAFETY: the piece is whole elements, and the kernel fills `len` bytes of the stage.
            unsafe {
                kernel(stage, sources, at..at + len, Output { divisor, store: Store::Cached });
                if let Some(divide) = entry.divide {
                    divide(slice::from_raw_parts_mut(stage, len), divisor);
                }
                match store {
                    Store::Cached => ptr::copy_nonoverlapping(stage, dst.as_ptr().add(at), len),
                    Store::Streaming => self.table.stream_copy()(dst.as_ptr().add(at), stage, len),
                }
            }
        }
    }
}

impl Executor for CpuExecutor {
    fn memory_types(&self) -> MemoryTypes {
        MemoryTypes::HOST
    }

    fn copy(&self, dst: Span, src: Span, store: Store) -> Result<Ticket> {
        let len = dst.len();
        if src.len() != len {
            return Err(unequal_copy(dst.len(), src.len()));
        }
        // SAFETY: the spans are on loan, equally long and apart, and the table suits the processor.
        unsafe {
            if store == Store::Cached || len < SHORT {
                ptr::copy_nonoverlapping(src.as_ptr(), dst.as_ptr(), len);
            } else {
                self.table.stream_copy()(dst.as_ptr(), src.as_ptr(), len);
                kernel::fence();
            }
        }
        Ok(Ticket::DONE)
    }

    fn reduce(&self, reduction: &Reduction<'_>) -> Result<Ticket> {
        let &Reduction { dst, sources, datatype, op, divisor, .. } = reduction;
        let len = dst.len();
        if sources.len() < 2 || sources.iter().any(|source| source.len() != len) {
            return Err(refusal(reduction));
        }
        let &Datatype::Scalar(scalar) = datatype else {
            // SAFETY: the sources have just been checked.
            return unsafe { generic::reduce(reduction) };
        };
        let divisor = if op == ReduceOp::Avg { divisor } else { 1 };
        // Every predefined size is a power of two.
        let is_valid = len & (scalar.size() - 1) == 0 && divisor != 0;
        let Some(entry) = self.table.entry(scalar, op).filter(|_| is_valid) else {
            return Err(refusal(reduction));
        };
        // SAFETY: the spans are on loan and have passed the checks, and the table suits the processor.
        unsafe {
            if len < SHORT && (divisor == 1 || entry.divide.is_none()) {
                (entry.short)(dst.as_ptr(), sources, 0..len, Output { divisor, store: Store::Cached });
            } else {
                self.reduce_long(entry, reduction, divisor);
            }
        }
        Ok(Ticket::DONE)
    }

    fn is_done(&self, _: Ticket) -> Result<bool> {
        Ok(true)
    }
}

#[cold]
#[inline(never)]
fn unequal_copy(dst_len: usize, src_len: usize) -> Error {
    error!(InvalidParam, "cannot copy {src_len} bytes into {dst_len}")
}

/// Says which check a reduction failed.
#[cold]
#[inline(never)]
pub(crate) fn refusal(reduction: &Reduction<'_>) -> Error {
    let &Reduction { dst, sources, datatype, op, divisor, .. } = reduction;
    let len = dst.len();
    if sources.len() < 2 {
        error!(InvalidParam, "a reduction needs two or more sources, not {}", sources.len())
    } else if let Some(source) = sources.iter().find(|source| source.len() != len) {
        error!(InvalidParam, "cannot reduce a source of {} bytes into {len}", source.len())
    } else if len.checked_rem(datatype.size()) != Some(0) {
        error!(InvalidParam, "{len} bytes are not a whole number of elements of {datatype}")
    } else if datatype.scalar().is_none() {
        error!(NotSupported, "{datatype} has no reduce callback")
    } else if op == ReduceOp::Avg && divisor == 0 {
        error!(InvalidParam, "an average cannot divide by zero")
    } else {
        error!(NotSupported, "{op} is not defined on {datatype}")
    }
}
