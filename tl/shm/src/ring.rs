//! A ring of cells from one producer to one consumer, each of whom writes only its own memory.
//!
//! The producer publishes a cell by its stamp. The consumer may finish with cells in any order, and
//! publishes how many leading ones it has finished with. The consumer's view is mapped read-only,
//! where only relaxed loads are allowed, so acquiring is done with fences.

use crate::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::atomic::{AtomicU64, fence};

/// One message: a first word with the stamp and a length, then `BODY` words.
/// It fills two cache lines, which prefetchers fetch as a pair.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Cell {
    stamp_and_len: AtomicU64,
    pub body: [AtomicU64; BODY],
}

pub const BODY: usize = 15;

/// Stamps count from 1, so that zeroed memory is an empty ring. A stale one is a lap behind.
#[inline]
fn stamp(position: u64) -> u32 {
    (position + 1) as u32
}

/// The cell at `position`. The steps grow, so that no prefetcher takes the next cell from its writer.
#[inline(always)]
pub fn cell_at<const N: usize>(cells: &[Cell; N], position: u64) -> &Cell {
    const { assert!(N.is_power_of_two()) };
    let step = position as usize % N;
    &cells[step * (step + 1) / 2 % N]
}

/// The writing end of a ring of `N` cells.
#[derive(Default)]
pub struct Producer<const N: usize> {
    /// The number of cells published.
    pub tail: u64,
    /// How many of them the consumer was last seen to have finished with.
    pub reclaimed: u64,
}

impl<const N: usize> Producer<N> {
    #[inline]
    pub fn is_full(&self) -> bool {
        self.tail - self.reclaimed == N as u64
    }

    /// Reads the consumer's count, and returns the positions that it has freed since last time.
    #[inline]
    pub fn reclaim(&mut self, finished: &AtomicU64) -> std::ops::Range<u64> {
        let before = self.reclaimed;
        self.reclaimed = finished.load(Relaxed).clamp(before, self.tail);
        fence(Acquire);
        before..self.reclaimed
    }

    /// Publishes a cell whose body is `head`, then `count` words from `rest`, or one if that is 0.
    /// The ring must not be full.
    #[inline(always)]
    pub fn push<const H: usize>(
        &mut self,
        cells: &[Cell; N],
        len: u32,
        head: &[u64; H],
        count: usize,
        rest: impl Fn(usize) -> u64,
    ) {
        let cell = cell_at(cells, self.tail);
        // The second line goes first, so that the one being polled changes hands only once.
        if count > 1 {
            (1..count.min(BODY - H)).rev().for_each(|index| cell.body[H + index].store(rest(index), Relaxed));
        }
        cell.body[H].store(rest(0), Relaxed);
        for (index, &value) in head.iter().enumerate() {
            cell.body[index].store(value, Relaxed);
        }
        cell.stamp_and_len.store(u64::from(stamp(self.tail)) | u64::from(len) << 32, Release);
        self.tail += 1;
    }
}

/// The reading end of a ring of `N` cells, at most 64.
#[derive(Default)]
pub struct Consumer<const N: usize> {
    /// The first cell that is not finished with.
    pub head: u64,
    /// Bit *n* is set if cell `head + n` is finished with.
    finished: u64,
}

impl<const N: usize> Consumer<N> {
    /// The position, length and cell of the oldest unfinished message that `is_wanted`.
    #[inline(always)]
    pub fn find<'a>(
        &self,
        cells: &'a [Cell; N],
        is_wanted: impl Fn(&Cell) -> bool,
    ) -> Option<(u64, u32, &'a Cell)> {
        for ahead in 0..N as u64 {
            let position = self.head + ahead;
            let cell = cell_at(cells, position);
            let first = cell.stamp_and_len.load(Relaxed);
            if first as u32 != stamp(position) {
                break;
            }
            fence(Acquire);
            if self.finished >> ahead & 1 == 0 && is_wanted(cell) {
                return Some((position, (first >> 32) as u32, cell));
            }
        }
        None
    }

    /// Finishes with a cell that `find` gave, and with whatever it pointed to.
    #[inline]
    pub fn finish(&mut self, position: u64, finished: &AtomicU64) {
        if position == self.head && self.finished == 0 {
            self.head += 1;
        } else {
            self.finished |= 1 << (position - self.head);
            let leading = self.finished.trailing_ones();
            self.finished = self.finished.checked_shr(leading).unwrap_or(0);
            self.head += u64::from(leading);
        }
        finished.store(self.head, Release);
    }
}
