//! The sizes of the processor's caches.

use std::sync::LazyLock;

/// In bytes, for the first processor, or usual ones if the kernel does not tell.
#[derive(Clone, Copy, Debug)]
pub struct Caches {
    /// The second level, which a core has to itself.
    pub own: usize,
    /// The last level.
    pub shared: usize,
}

impl Caches {
    /// This machine's.
    pub fn get() -> Self {
        static CACHES: LazyLock<Caches> = LazyLock::new(|| {
            // The kernel lists the first level's two halves, and then each further level.
            let (second, third) = (size(2), size(3));
            Caches { own: second.unwrap_or(1 << 20), shared: third.or(second).unwrap_or(32 << 20) }
        });
        *CACHES
    }
}

fn size(index: usize) -> Option<usize> {
    let text =
        std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/size")).ok()?;
    Some(text.trim().strip_suffix('K')?.parse::<usize>().ok()? << 10)
}
