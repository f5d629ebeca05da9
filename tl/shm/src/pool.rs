//! The slots in which a context stages what it sends.

use std::ops::Range;

use tutti_component::{Result, Span};

use crate::segment::{Mapping, Segment, claim_line};

/// The longest message. A few of these, with their sources and results, stay in a core's own cache.
pub const LARGE_SLOT: usize = 32 << 10;
const SMALL_SLOT: usize = 2 << 10;

/// Slots of one size.
struct Class {
    free: Vec<u16>,
    /// The most that one peer may hold, so that one that sleeps leaves enough for the others.
    share: u16,
}

struct Slot {
    offset: u32,
    /// The cells that point to it and have not been reclaimed.
    readers: u16,
    class: u8,
}

pub struct Pool {
    mapping: Mapping,
    slots: Vec<Slot>,
    classes: [Class; 2],
    /// The offsets in the next slot that a message like the last would fill, and are not yet claimed.
    unclaimed: Range<usize>,
}

impl Pool {
    /// Makes the pool, at the start of `segment`, for a node of this many ranks.
    pub fn new(segment: &mut Segment, ranks: usize) -> Result<Self> {
        // A direct algorithm stages one slot for each peer in each of a few segments.
        let counts = [(4 * ranks).clamp(64, 2048), (4 * ranks).clamp(32, 256)];
        let (mut slots, mut len) = (Vec::new(), 0);
        let classes = [0, 1].map(|class| {
            let first = slots.len() as u16;
            for _ in 0..counts[class] {
                slots.push(Slot { offset: len as u32, readers: 0, class: class as u8 });
                len += [SMALL_SLOT, LARGE_SLOT][class];
            }
            Class { free: (first..slots.len() as u16).rev().collect(), share: counts[class] as u16 / 2 }
        });
        Ok(Self { mapping: segment.grow(len)?.1, slots, classes, unclaimed: 0..0 })
    }

    pub fn len(&self) -> usize {
        self.mapping.span().len()
    }

    #[inline]
    pub fn class_for(len: usize) -> usize {
        usize::from(len > SMALL_SLOT)
    }

    #[inline]
    pub fn share(&self, class: usize) -> u16 {
        self.classes[class].share
    }

    #[inline]
    pub fn has_free(&self, class: usize) -> bool {
        !self.classes[class].free.is_empty()
    }

    /// A free slot for `len` bytes and that many readers, with its offset and memory.
    #[inline]
    pub fn take(&mut self, len: usize, readers: usize) -> Option<(u16, u64, Span)> {
        let index = self.classes[Self::class_for(len)].free.pop()?;
        self.expect(len);
        let slot = &mut self.slots[index as usize];
        slot.readers = readers as u16;
        Some((index, slot.offset.into(), self.mapping.span().slice(slot.offset as usize, len)))
    }

    /// Notes that the next message will probably have `len` bytes.
    #[inline]
    fn expect(&mut self, len: usize) {
        let next = self.classes[Self::class_for(len)]
            .free
            .last()
            .map(|&slot| self.slots[slot as usize].offset as usize);
        self.unclaimed = next.map_or(0..0, |offset| offset..offset + len);
    }

    /// Spends an idle moment on taking a few lines of the next slot back from their last readers'
    /// caches, which is most of the cost of staging a short message.
    #[inline(always)]
    pub fn warm_up(&mut self) {
        if !self.unclaimed.is_empty() {
            let start = self.mapping.span().address() + self.unclaimed.start;
            (0..4).for_each(|line| claim_line(start + 64 * line));
            self.unclaimed.start += 256;
        }
    }

    /// Notes that one reader has finished with a slot, and gives the slot's class.
    #[inline]
    pub fn release(&mut self, index: u16) -> usize {
        let slot = &mut self.slots[index as usize];
        slot.readers -= 1;
        if slot.readers == 0 {
            self.classes[slot.class as usize].free.push(index);
        }
        slot.class.into()
    }
}
