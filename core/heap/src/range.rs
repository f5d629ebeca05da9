//! Addresses that are set aside for a file, of which parts are mapped at a time.

use std::os::fd::BorrowedFd;
use std::ptr;

use rustix::io::Result;
use rustix::mm::{self, MapFlags, ProtFlags};
use tutti_component::Span;

/// Takes addresses, and no memory.
const VACANT: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

pub struct Reservation(Span);

impl Reservation {
    pub fn new(len: usize) -> Result<Self> {
        // SAFETY: the kernel picks a free range. Only the parts that `map` fills are ever lent.
        unsafe {
            let start = mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), VACANT)?;
            Ok(Self(Span::new(start.expose_provenance(), len)))
        }
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn offset_of(&self, span: Span) -> Option<usize> {
        span.address().checked_sub(self.0.address())
    }

    /// Puts these pages of `file` at the same offset in the range, which must be vacant there.
    pub fn map(&self, file: BorrowedFd<'_>, offset: usize, len: usize) -> Result<Span> {
        let (part, access) = (self.0.slice(offset, len), ProtFlags::READ | ProtFlags::WRITE);
        let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::POPULATE;
        // SAFETY: it replaces only a part of this reservation.
        unsafe { mm::mmap(part.as_ptr().cast(), len, access, flags, file, offset as u64) }.map(|_| part)
    }

    /// Makes a part that is no longer on loan vacant again, so that a stray access faults.
    pub fn unmap(&self, offset: usize, len: usize) {
        let start = self.0.slice(offset, len).as_ptr().cast();
        // SAFETY: it replaces only a part of this reservation.
        _ = unsafe { mm::mmap_anonymous(start, len, ProtFlags::empty(), VACANT | MapFlags::FIXED) };
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: only a reservation that lost the race to be the heap's is dropped, and it lent nothing.
        _ = unsafe { mm::munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}
