//! A list of spans as one run of bytes.

use tutti_component::Span;

#[inline]
pub fn total(spans: &[Span]) -> usize {
    spans.iter().map(|span| span.len()).sum()
}

#[inline]
pub fn after(span: Span, skipped: usize) -> Span {
    span.slice(skipped, span.len() - skipped)
}

/// The first `len` bytes.
#[inline]
pub fn first(spans: &[Span], mut len: usize) -> impl Iterator<Item = Span> + Clone {
    spans.iter().filter_map(move |span| {
        let taken = len.min(span.len());
        len -= taken;
        (taken > 0).then(|| span.slice(0, taken))
    })
}

/// What is left after `skipped` bytes.
#[inline]
pub fn rest(spans: &[Span], mut skipped: usize) -> impl Iterator<Item = Span> + Clone {
    spans.iter().filter_map(move |&span| {
        let start = skipped.min(span.len());
        skipped -= start;
        (start < span.len()).then(|| after(span, start))
    })
}

/// Fills `dst` from the start of `parts`.
#[inline]
pub fn gather(mut dst: Span, parts: &[Span]) {
    for part in first(parts, dst.len()) {
        dst.slice(0, part.len()).copy_from(part);
        dst = after(dst, part.len());
    }
}

/// Copies `src` to the start of `parts`.
#[inline]
pub fn scatter(parts: &[Span], mut src: Span) {
    for part in first(parts, src.len()) {
        part.copy_from(src.slice(0, part.len()));
        src = after(src, part.len());
    }
}
