//! A call's arguments, as a client would pass them.

use tutti::raw::{Arguments, Blocks, Buffer, Integers, Which};
use tutti_component::{CollType, ReduceOp, Result, error};

#[derive(Clone)]
pub struct Call {
    pub kind: CollType,
    pub in_place: bool,
    pub root: u64,
    pub op: ReduceOp,
    pub is_commutative: bool,
    /// Source and destination. `None` is a side in which a client leaves garbage.
    pub sides: [Option<Side>; 2],
    /// False for the empty calls that the core completes by itself.
    pub moves_data: bool,
}

#[derive(Clone)]
pub struct Side {
    pub buffer: Buffer,
    /// The counts and displacements, for a side that has them.
    pub arrays: Option<[Array; 2]>,
}

#[derive(Clone)]
pub enum Array {
    Narrow(Vec<u32>),
    Wide(Vec<i64>),
}

impl Array {
    /// 32-bit entries if they are wanted and will do.
    pub fn new(entries: Vec<i64>, wants_narrow: bool) -> Self {
        let narrow: Option<_> = entries.iter().map(|&entry| u32::try_from(entry).ok()).collect();
        narrow.filter(|_| wants_narrow).map_or(Self::Wide(entries), Self::Narrow)
    }

    fn integers(&self) -> Integers<'_> {
        match self {
            Self::Narrow(entries) => Integers::U32(entries),
            Self::Wide(entries) => Integers::I64(entries),
        }
    }
}

impl Call {
    fn side(&self, which: Which) -> Result<&Side> {
        let side = self.sides[usize::from(which == Which::Dst)].as_ref();
        side.ok_or_else(|| error!(Failed, "the library read {which}, which is garbage in this call"))
    }
}

// SAFETY: calls are made beside the buffers that they describe, which are left alone while the
// request runs, and leaked if a test fails meanwhile.
unsafe impl Arguments for Call {
    fn kind(&self) -> CollType {
        self.kind
    }

    fn in_place(&self) -> bool {
        self.in_place
    }

    fn root(&self) -> u64 {
        if self.kind.is_rooted() { self.root } else { u64::MAX }
    }

    fn op(&self) -> Result<ReduceOp> {
        Ok(self.op)
    }

    fn is_commutative(&self) -> bool {
        self.is_commutative
    }

    fn buffer(&self, which: Which) -> Result<Buffer> {
        let side = self.side(which)?;
        assert!(side.arrays.is_none(), "the library took {which} for contiguous");
        Ok(side.buffer)
    }

    fn blocks(&self, which: Which, _: usize, displaced: bool) -> Result<Blocks<'_>> {
        let Side { buffer: Buffer { address, datatype, memory, .. }, ref arrays } = *self.side(which)?;
        let [counts, displacements] = arrays.as_ref().expect("only a v-collective has arrays");
        let displacements = displaced.then(|| displacements.integers());
        Ok(Blocks { address, counts: counts.integers(), displacements, datatype, memory })
    }
}

/// The reduce callback of the generic datatypes, whose context is the size of an element.
///
/// # Safety
/// Each pointer has `count` elements behind it.
pub unsafe extern "C" fn combine(
    size: usize,
    dst: *mut u8,
    left: *const u8,
    right: *const u8,
    count: usize,
) -> i32 {
    for start in (0..count).map(|element| element * size) {
        for offset in 0..size {
            let at = start + offset;
            // SAFETY: the byte is inside all three, and `dst` is written after both are read.
            unsafe { *dst.add(at) = crate::reference::combine_byte(offset, *left.add(at), *right.add(at)) }
        }
    }
    0
}

/// The reduce callback of [`Element::Affine`](crate::reference::Element::Affine).
///
/// # Safety
/// Each pointer has `count` elements behind it.
pub unsafe extern "C" fn compose(
    _: usize,
    dst: *mut u8,
    left: *const u8,
    right: *const u8,
    count: usize,
) -> i32 {
    let [dst, left, right] = [dst, left.cast_mut(), right.cast_mut()].map(<*mut u8>::cast::<[u8; 2]>);
    for at in 0..count {
        // SAFETY: the element is inside all three, and `dst` is written after both are read.
        unsafe { *dst.add(at) = crate::reference::compose(*left.add(at), *right.add(at)) }
    }
    0
}
