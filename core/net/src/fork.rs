//! Sockets that a forked child does not keep. If it did, peers would not see this process die.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// One bit for each descriptor, up to the kernel's usual ceiling, that a forked child must give up.
static OURS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);

/// A socket of this process alone. In a forked child it is no socket, and every transfer on it fails.
pub struct Uninherited(OwnedFd);

impl Uninherited {
    /// Takes over `socket`.
    pub fn new(socket: OwnedFd) -> Self {
        static ONCE: Once = Once::new();
        // SAFETY: the C library forgets the handler if the file that holds it is unloaded.
        ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(after_fork_in_child)) });
        let number = socket.as_raw_fd() as usize;
        if let Some(word) = OURS.get(number / 64) {
            word.fetch_or(1 << (number % 64), Relaxed);
            WORDS_IN_USE.fetch_max(number / 64 + 1, Relaxed);
        }
        Self(socket)
    }
}

impl AsFd for Uninherited {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        let number = self.0.as_raw_fd() as usize;
        if let Some(word) = OURS.get(number / 64) {
            word.fetch_and(!(1 << (number % 64)), Relaxed);
        }
    }
}

/// Puts a stand-in under each socket's number, since the child may yet drop the owner and close it.
extern "C" fn after_fork_in_child() {
    // SAFETY: these calls are safe after a fork, and touch only the stand-in and our own sockets.
    unsafe {
        let stand_in = libc::eventfd(0, 0);
        for (index, word) in OURS[..WORDS_IN_USE.load(Relaxed)].iter().enumerate() {
            let bits = word.swap(0, Relaxed);
            for bit in (0..64).filter(|bit| bits >> bit & 1 != 0) {
                libc::dup3(stand_in, (index * 64 + bit) as i32, libc::O_CLOEXEC);
            }
        }
        libc::close(stand_in);
    }
}
