//! Data that lies in several spans.

use smallvec::SmallVec;
use tutti_component::Span;

pub type Parts = SmallVec<[Span; 2]>;

#[inline]
pub fn len(parts: &[Span]) -> usize {
    parts.iter().map(|part| part.len()).sum()
}

/// At most `len` bytes of the concatenation of `parts`, from `offset` on.
#[inline]
pub fn clip(parts: &[Span], mut offset: usize, mut len: usize) -> impl Iterator<Item = Span> {
    parts.iter().filter_map(move |part| {
        let skipped = offset.min(part.len());
        let taken = len.min(part.len() - skipped);
        (offset, len) = (offset - skipped, len - taken);
        (taken > 0).then(|| part.slice(skipped, taken))
    })
}

/// Fills `dst` from `offset` in `parts` on, as far as they go, and says how far that is.
#[inline]
pub fn gather(dst: Span, parts: &[Span], offset: usize) -> usize {
    clip(parts, offset, dst.len()).fold(0, |done, part| {
        dst.slice(done, part.len()).copy_from(part);
        done + part.len()
    })
}

/// Copies `src` to `offset` in `parts`.
#[inline]
pub fn scatter(parts: &[Span], offset: usize, src: Span) {
    clip(parts, offset, src.len()).fold(0, |done, part| {
        part.copy_from(src.slice(done, part.len()));
        done + part.len()
    });
}
