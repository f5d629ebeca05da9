//! The loops over memory.

use std::ops::Range;
use std::ptr;

use tutti_component::{Span, Store};

use crate::fold::Fold;
use crate::vector::Vector;
use crate::wide::Operation;

/// The size of a cache line, which is the unit that streaming stores must fill.
pub(crate) const LINE: usize = 64;

/// How many vectors are reduced together, to hide the latency of the arithmetic.
const UNROLL: usize = 4;

/// What happens to results on their way out.
#[derive(Clone, Copy)]
#[repr(C, align(8))] // Passed in one register.
pub(crate) struct Output {
    /// What a sum of floats is divided by.
    pub divisor: u32,
    pub store: Store,
}

/// Reduces the bytes `range` of `sources` into as many bytes at `to`.
///
/// # Safety
/// The processor has the kernel's instructions. There are two or more sources, and `range` is
/// whole elements within each. The output is writable, and overlaps a source's range exactly or
/// not at all. If it is streamed it is whole, aligned lines, and [`fence`] follows.
pub(crate) type Kernel = unsafe fn(to: *mut u8, sources: &[Span], range: Range<usize>, output: Output);

/// Copies `len` bytes, writing whole lines past the cache.
///
/// # Safety
/// The processor has the instructions, the ranges are valid and apart, and [`fence`] follows.
pub(crate) type StreamCopy = unsafe fn(to: *mut u8, from: *const u8, len: usize);

/// Divides integers in place.
pub(crate) type Divide = fn(elements: &mut [u8], divisor: u32);

/// Orders streaming stores before any later store, such as the flag that publishes them.
#[inline]
pub(crate) fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
    #[cfg(not(target_arch = "x86_64"))]
    std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
}

/// The part of `len` bytes at `start` that is whole cache lines.
#[inline]
pub(crate) fn whole_lines(start: *const u8, len: usize) -> Range<usize> {
    let head = (start.addr().wrapping_neg() % LINE).min(len);
    head..len - (len - head) % LINE
}

/// The body of a [`Kernel`] that works on vectors.
#[inline(always)]
pub(crate) unsafe fn reduce<V: Vector, F: Fold>(
    to: *mut u8,
    sources: &[Span],
    Range { start, end }: Range<usize>,
    output: Output,
) {
    let mut at = start;
    // SAFETY: each step stays inside the range, and reads all its sources before it writes.
    unsafe {
        std::hint::assert_unchecked(sources.len() >= 2);
        while end - at >= UNROLL * size_of::<V>() {
            reduce_vectors::<V, F, UNROLL>(to.add(at - start), sources, at, output);
            at += UNROLL * size_of::<V>();
        }
        while end - at >= size_of::<V>() {
            reduce_vectors::<V, F, 1>(to.add(at - start), sources, at, output);
            at += size_of::<V>();
        }
        if at < end {
            let len = end - at;
            let mut partial = F::lift(V::load_part(sources[0].as_ptr().add(at), len));
            for source in &sources[1..] {
                partial = F::combine::<V>(partial, F::lift(V::load_part(source.as_ptr().add(at), len)));
            }
            F::finish::<V>(partial, output.divisor).store_part(to.add(at - start), len);
        }
    }
}

/// Reduces the `N` vectors at offset `at` of each source, under the conditions of a [`Kernel`].
#[inline(always)]
unsafe fn reduce_vectors<V: Vector, F: Fold, const N: usize>(
    to: *mut u8,
    sources: &[Span],
    at: usize,
    output: Output,
) {
    // SAFETY: the caller lends `N` vectors of each source and of the output.
    unsafe {
        let first = sources[0].as_ptr().add(at).cast::<V>();
        let mut partials = [F::lift(first.read_unaligned()); N];
        for (index, partial) in partials.iter_mut().enumerate().skip(1) {
            *partial = F::lift(first.add(index).read_unaligned());
        }
        for source in &sources[1..] {
            let next = source.as_ptr().add(at).cast::<V>();
            for (index, partial) in partials.iter_mut().enumerate() {
                *partial = F::combine::<V>(*partial, F::lift(next.add(index).read_unaligned()));
            }
        }
        for (index, partial) in partials.iter().enumerate() {
            let (result, to) = (F::finish::<V>(*partial, output.divisor), to.cast::<V>().add(index));
            match output.store {
                Store::Cached => to.write_unaligned(result),
                Store::Streaming => result.stream(to.cast()),
            }
        }
    }
}

/// A [`Kernel`] that works on one element at a time, and never streams.
pub(crate) unsafe fn each<O: Operation>(to: *mut u8, sources: &[Span], range: Range<usize>, output: Output) {
    for index in 0..range.len() / size_of::<O::Element>() {
        // SAFETY: the element is inside the range, and any bits are valid in it.
        let read = |source: &Span| unsafe {
            source.as_ptr().add(range.start).cast::<O::Element>().add(index).read_unaligned()
        };
        let result = sources[1..].iter().map(read).fold(read(&sources[0]), O::combine);
        // SAFETY: the output is as long as the range.
        unsafe { to.cast::<O::Element>().add(index).write_unaligned(O::finish(result, output.divisor)) }
    }
}

/// The body of a [`StreamCopy`].
#[inline(always)]
pub(crate) unsafe fn stream_copy<V: Vector>(to: *mut u8, from: *const u8, len: usize) {
    let lines = whole_lines(to, len);
    // SAFETY: the three parts make up the range, and a line is a whole number of aligned vectors.
    unsafe {
        ptr::copy_nonoverlapping(from, to, lines.start);
        for at in lines.clone().step_by(size_of::<V>()) {
            from.add(at).cast::<V>().read_unaligned().stream(to.add(at));
        }
        ptr::copy_nonoverlapping(from.add(lines.end), to.add(lines.end), len - lines.end);
    }
}
