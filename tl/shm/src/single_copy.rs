//! Reads another process's memory through the kernel.

use std::io;
use std::sync::LazyLock;

use tutti_component::Span;

/// Copies from `address` in process `pid` to `dst`, and after that reads the word at `witness`.
pub fn pull(pid: i32, address: u64, dst: Span, witness: u64) -> io::Result<u64> {
    let mut word = 0u64;
    let range = |base: usize, len| libc::iovec {
        iov_base: std::ptr::with_exposed_provenance_mut(base),
        iov_len: len,
    };
    let local = [range(dst.address(), dst.len()), range((&raw mut word).expose_provenance(), 8)];
    let remote = [range(address as usize, dst.len()), range(witness as usize, 8)];
    // SAFETY: the kernel writes only `dst`, which is on loan, and `word`. It checks the remote
    // addresses itself, and handles the ranges in order.
    match unsafe { libc::process_vm_readv(pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) } {
        ..0 => Err(io::Error::last_os_error()),
        copied if copied as usize == dst.len() + 8 => Ok(word),
        _ => Err(io::Error::from_raw_os_error(libc::EFAULT)),
    }
}

/// Whether one copy by the kernel beats two through the pool. It does on Intel's processors, and
/// takes up to half as long again on AMD's.
pub static BEATS_STAGING: LazyLock<bool> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    #[allow(unused_unsafe)]
    // SAFETY: every x86-64 processor has this instruction.
    return unsafe { std::arch::x86_64::__cpuid(0) }.ebx != u32::from_le_bytes(*b"Auth");
    #[cfg(not(target_arch = "x86_64"))]
    true
});
