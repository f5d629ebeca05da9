//! Moves cache lines ahead of their use.

use tutti_component::Span;

/// The reach of a prefetcher.
const PAGE: usize = 4 << 10;

/// Asks for the cache line at `address` to be made ready for writing.
#[inline(always)]
pub fn claim(address: usize) {
    // SAFETY: a prefetch changes no memory and cannot fault, at any address. Processors that lack
    // `prefetchw` run it as a no-op.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
}

/// Brings data that is in no cache into this core's. Prefetchers stop at the end of a page, so reading
/// several pages side by side keeps more lines on their way than a copy or a reduction would.
#[inline(never)]
pub fn fetch(data: Span) {
    let rest = fetch_pages::<4>(data);
    fetch_pages::<2>(rest);
}

/// Reads as many groups of `PAGES` as there are, and gives the rest.
#[inline(always)]
fn fetch_pages<const PAGES: usize>(mut data: Span) -> Span {
    while data.len() >= PAGES * PAGE {
        for line in 0..PAGE / 64 {
            for page in 0..PAGES {
                // SAFETY: the byte lies within the span, which is on loan.
                unsafe { data.as_ptr().add(page * PAGE + 64 * line).read_volatile() };
            }
        }
        data = data.slice(PAGES * PAGE, data.len() - PAGES * PAGE);
    }
    data
}
