//! Buffers for messages that cannot go straight to their destination, shared by all peers.

use tutti_component::{HostBuffer, Result};

use crate::wire::MAX_MESSAGE;

const SMALLEST: usize = 256;
const CLASSES: usize = (MAX_MESSAGE / SMALLEST).ilog2() as usize + 1;
/// The most bytes that idle buffers may hold on to.
const KEPT_BYTES: usize = 16 << 20;

/// Idle buffers by size, each size a power of two.
#[derive(Default)]
pub struct Buffers {
    idle: [Vec<HostBuffer>; CLASSES],
    idle_bytes: usize,
}

#[inline]
fn class(len: usize) -> usize {
    len.div_ceil(SMALLEST).next_power_of_two().ilog2() as usize
}

impl Buffers {
    /// A buffer of at least `len` bytes: the last given back, which is the likeliest to be cached.
    #[inline]
    pub fn take(&mut self, len: usize) -> Result<HostBuffer> {
        let class = class(len);
        let Some(buffer) = self.idle[class].pop() else { return HostBuffer::new(SMALLEST << class) };
        self.idle_bytes -= buffer.span().len();
        Ok(buffer)
    }

    #[inline]
    pub fn give_back(&mut self, buffer: HostBuffer) {
        let len = buffer.span().len();
        // Small buffers have a share of their own, which large ones cannot use up.
        if self.idle_bytes + len <= KEPT_BYTES || self.idle[class(len)].len() < 4 {
            self.idle_bytes += len;
            self.idle[class(len)].push(buffer);
        }
    }
}
