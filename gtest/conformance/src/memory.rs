//! The host memory that a job's buffers are in.

use std::ops::DerefMut;

use fastrand::Rng;
use tutti::ZeroCopy;

pub type Bytes = Box<dyn DerefMut<Target = [u8]> + Send + Sync>;

/// The host memory that a job's buffers are in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// All come from `malloc`.
    Ordinary,
    /// All come from Tutti's allocator.
    ZeroCopy,
    /// Of every three ranks, the first has zero-copy buffers, the second ordinary ones, and the third either.
    Mixed,
}

impl Memory {
    /// A buffer of `len` times `byte`, for this rank of the job.
    pub(crate) fn allocate(self, rank: usize, byte: u8, len: usize, rng: &mut Rng) -> Bytes {
        let is_zero_copy = match self {
            Self::Ordinary => false,
            Self::ZeroCopy => true,
            Self::Mixed => [true, false, rng.bool()][rank % 3],
        };
        if !is_zero_copy {
            return Box::new(vec![byte; len]);
        }
        let mut buffer = ZeroCopy::zeroed(len).unwrap();
        buffer.fill(byte);
        Box::new(buffer)
    }
}
