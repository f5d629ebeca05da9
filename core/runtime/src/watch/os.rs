//! What the watch needs from the system and safe Rust does not offer.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::journal::{WORDS, Words};

/// The memory of this rank's journal.
pub struct JournalFile {
    file: File,
    words: NonNull<Words>,
}

// SAFETY: the mapping belongs to the process and holds only atomics.
unsafe impl Send for JournalFile {}
// SAFETY: as above.
unsafe impl Sync for JournalFile {}

impl JournalFile {
    pub fn new() -> io::Result<Self> {
        let file = File::from(memfd_create("tutti-journal", MemfdFlags::CLOEXEC)?);
        file.set_len(size_of::<Words>() as u64)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks a free range, so nothing else is affected.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), size_of::<Words>(), access, MapFlags::SHARED, &file, 0) }?;
        Ok(Self { file, words: NonNull::new(start.cast()).expect("a mapping is never at 0") })
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// A copy of the journal in another rank's file.
    pub fn copy_of(file: &File) -> Option<Words> {
        let mut words = [0u64; WORDS];
        file.read_exact_at(bytemuck::cast_slice_mut(&mut words), 0).ok()?;
        Some(words.map(AtomicU64::new))
    }
}

impl Deref for JournalFile {
    type Target = Words;

    #[inline]
    fn deref(&self) -> &Words {
        // SAFETY: the mapping is aligned, as long as `Words`, and lasts as long as `self`.
        unsafe { self.words.as_ref() }
    }
}

impl Drop for JournalFile {
    fn drop(&mut self) {
        // SAFETY: the range was mapped by `new`, and no reference into it outlives `self`.
        _ = unsafe { mm::munmap(self.words.as_ptr().cast(), size_of::<Words>()) };
    }
}

/// How many forks lie between this process and the one that loaded the library.
static GENERATION: AtomicUsize = AtomicUsize::new(0);

extern "C" fn after_fork_in_child() {
    GENERATION.fetch_add(1, Relaxed);
}

/// Differs in a forked child, which has the parent's handles but must not act as its rank.
#[inline]
pub fn generation() -> usize {
    GENERATION.load(Relaxed)
}

/// Makes `generation` count.
pub fn install_fork_hook() {
    static ONCE: Once = Once::new();
    // SAFETY: the handler is a function of this library, which is never unloaded.
    ONCE.call_once(|| unsafe {
        libc::pthread_atfork(None, None, Some(after_fork_in_child));
    });
}
