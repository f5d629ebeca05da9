//! Buffers for messages that have nowhere else to be yet.

use tutti_component::{HostBuffer, Result};

use crate::frame::MAX_MESSAGE;

/// The most bytes that idle buffers may hold on to.
const KEPT_BYTES: usize = 16 << 20;
const SMALLEST: usize = 64;

#[derive(Default)]
pub struct Pool {
    /// By the logarithm of their size.
    idle: [Vec<HostBuffer>; MAX_MESSAGE.ilog2() as usize + 1],
    idle_bytes: usize,
}

impl Pool {
    /// A buffer of at least `len` bytes.
    #[inline]
    pub fn take(&mut self, len: usize) -> Result<HostBuffer> {
        let size = len.max(SMALLEST).next_power_of_two();
        let reused = self.idle[size.ilog2() as usize].pop().inspect(|_| self.idle_bytes -= size);
        reused.map_or_else(|| HostBuffer::new(size), Ok)
    }

    #[inline]
    pub fn give_back(&mut self, buffer: HostBuffer) {
        let size = buffer.span().len();
        if self.idle_bytes + size <= KEPT_BYTES {
            self.idle_bytes += size;
            self.idle[size.ilog2() as usize].push(buffer);
        }
    }
}
