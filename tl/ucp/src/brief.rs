//! Leaves the header out of a short message when the receiver can work it out.
//!
//! With its header a frame spills into a second cache line of UCX's shared-memory queue, which
//! nearly doubles its latency. Both ends follow the short messages, which that queue keeps in order.

use tutti_engine::Header;

/// The longest message that is followed.
pub const MOST_DATA: usize = 64;

type Words = [u64; size_of::<Header>() / 8];

/// Expects a header to differ from the last as that did from the one before, as in a loop of calls.
#[derive(Default)]
pub struct Forecast {
    last: Words,
    next: Words,
}

impl Forecast {
    #[inline]
    pub fn next(&self) -> Header {
        bytemuck::cast(self.next)
    }

    #[inline]
    pub fn learn(&mut self, header: &Header) {
        let words: Words = bytemuck::cast(*header);
        self.next = std::array::from_fn(|at| words[at].wrapping_add(words[at].wrapping_sub(self.last[at])));
        self.last = words;
    }
}
