//! The shared file of a context, and mappings of it.
//!
//! It is a `memfd`, so it needs no `/dev/shm` and vanishes with the last process that holds it.
//! A pool comes first, then one lane for each peer.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use tutti_component::{Error, Result, Span, bail, error};

use crate::pool::SLOT;
use crate::ring::Cell;

pub const CELLS: usize = 64;

/// The bytes by which the mapping of a peer's heap grows.
const HEAP_STEP: usize = 16 << 20;

/// A word with a pair of cache lines to itself.
#[repr(C, align(128))]
pub struct Counter(pub AtomicU64);

/// All that a context tells one peer.
#[repr(C)]
pub struct Lane {
    pub cells: [Cell; CELLS],
    /// How many of the peer's cells this context has finished with.
    pub finished: Counter,
    /// How many cells this context had published when it last found no room for another.
    pub blocked_at: Counter,
    /// By cell: one more than the position of the last loan in it that this context has finished with.
    /// A lender cannot go by `finished`, which an earlier message for another call may hold up.
    pub returned: [AtomicU64; CELLS],
}

/// An error from the system, with the limit to raise where there is one.
pub fn os_error(action: &str, errno: Errno) -> Error {
    match errno {
        Errno::MFILE | Errno::NFILE => error!(NoResource, "cannot {action}: {errno}; raise `ulimit -n`"),
        Errno::NOMEM => error!(NoMemory, "cannot {action}: {errno}; raise `ulimit -v` or vm.max_map_count"),
        _ => error!(NoResource, "cannot {action}: {errno}"),
    }
}

/// A shared mapping, which stays at one address until it is dropped or grown.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping belongs to the process, and is reached only through atomics and spans.
unsafe impl Send for Mapping {}

impl Mapping {
    fn new(file: BorrowedFd<'_>, offset: u64, len: usize, access: ProtFlags) -> Result<Self> {
        // SAFETY: the kernel picks a free range, so nothing else is affected.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, offset) };
        let start = start.map_err(|errno| os_error("map shared memory", errno))?;
        Ok(Self { start: NonNull::new(start.cast()).expect("a mapping is never at 0"), len })
    }

    /// Maps part of a peer's file, after making sure that no access can ever fault.
    pub fn of_peer(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self> {
        let is_sealed = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let size = fs::fstat(file).map_or(0, |status| status.st_size as u64);
        if !is_sealed || offset.saturating_add(len as u64) > size {
            bail!(Failed, "its shared memory is not what it announced");
        }
        Self::new(file, offset, len, ProtFlags::READ)
    }

    /// Maps the start of a peer's heap. The mapping keeps the file, so that it can [`grow`](Self::grow).
    pub fn of_heap(file: BorrowedFd<'_>) -> Result<Self> {
        Self::new(file, 0, rustix::param::page_size(), ProtFlags::READ)
    }

    /// Maps at least `len` bytes, perhaps elsewhere, which ends the loan of every span of it.
    #[cold]
    pub fn grow(&mut self, len: usize) -> Result<()> {
        let len = len.next_multiple_of(HEAP_STEP);
        // SAFETY: the range is this mapping, and its spans are no longer used.
        let start = unsafe { mm::mremap(self.start.as_ptr().cast(), self.len, len, MremapFlags::MAYMOVE) };
        let start = start.map_err(|errno| os_error("map its zero-copy memory", errno))?;
        (self.start, self.len) = (NonNull::new(start.cast()).expect("a mapping is never at 0"), len);
        Ok(())
    }

    /// Takes its first pages at once, which is quicker than a fault for each. Older kernels refuse.
    pub fn populate(&self, len: usize) {
        // SAFETY: the advice changes no byte.
        _ = unsafe { mm::madvise(self.start.as_ptr().cast(), len.min(self.len), Advice::LinuxPopulateWrite) };
    }

    /// Lends the whole mapping until it is dropped.
    #[inline]
    pub fn span(&self) -> Span {
        // SAFETY: the range is mapped, and the rings say who may touch which part of it when.
        unsafe { Span::new(self.start.as_ptr().expose_provenance(), self.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range was mapped by `new`, and no reference into it outlives `self`.
        _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// A mapping of a [`Lane`], followed by the slot that is reserved for its peer.
pub struct LaneMapping(Mapping);

impl LaneMapping {
    const BYTES: usize = size_of::<Lane>() + SLOT;

    pub fn of_peer(file: BorrowedFd<'_>, offset: u64) -> Result<Self> {
        Mapping::of_peer(file, offset, Self::BYTES).map(Self)
    }

    #[inline]
    pub fn lane(&self) -> &Lane {
        // SAFETY: the mapping is page-aligned and long enough, and a `Lane` is nothing but atomics,
        // for which any bytes are valid and which another process may change at any time.
        unsafe { self.0.start.cast().as_ref() }
    }

    #[inline]
    pub fn reserved_slot(&self) -> Span {
        self.0.span().slice(size_of::<Lane>(), SLOT)
    }

    /// Lends `words`, which must lie in this lane, as bytes.
    #[inline]
    pub fn lend(&self, words: &[AtomicU64], len: usize) -> Span {
        self.0.span().slice(words.as_ptr().addr() - self.0.start.addr().get(), len)
    }
}

/// This context's own file.
pub struct Segment {
    file: OwnedFd,
    len: u64,
}

impl Segment {
    pub fn new() -> Result<Self> {
        let file = fs::memfd_create("tutti-shm", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
            .and_then(|file| fs::fcntl_add_seals(&file, SealFlags::SHRINK).map(|()| file))
            .map_err(|errno| os_error("create shared memory", errno))?;
        Ok(Self { file, len: 0 })
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Appends `len` zeroed bytes, which take no memory until touched, and gives their offset.
    pub fn grow(&mut self, len: usize) -> Result<(u64, Mapping)> {
        let offset = self.len;
        let end = offset + len.next_multiple_of(rustix::param::page_size()) as u64;
        fs::ftruncate(&self.file, end).map_err(|errno| os_error("grow shared memory", errno))?;
        self.len = end;
        let mapping = Mapping::new(self.file(), offset, len, ProtFlags::READ | ProtFlags::WRITE)?;
        // SAFETY: the advice changes nothing in this process. It keeps a forked child from writing
        // messages in this rank's name.
        _ = unsafe { mm::madvise(mapping.start.as_ptr().cast(), len, Advice::LinuxDontFork) };
        Ok((offset, mapping))
    }

    pub fn add_lane(&mut self) -> Result<(u64, LaneMapping)> {
        self.grow(LaneMapping::BYTES).map(|(offset, mapping)| (offset, LaneMapping(mapping)))
    }
}
