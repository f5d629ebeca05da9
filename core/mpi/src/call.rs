//! A collective in the runtime's terms.

use tutti::raw::{self, Blocks, Buffer, Which};
use tutti_component::{CollType, Datatype, MemoryType, Rank, ReduceOp, Result, bail};

use crate::arguments::Array;
use crate::typemap::Typemap;

/// The memory of one side of a call.
pub enum Data<'a> {
    /// This rank's call has no such side.
    Unused,
    /// `count` contiguous elements of the call's datatype.
    Contiguous { address: usize, count: usize },
    /// A contiguous block for each rank, counted in units of `unit` bytes. Without displacements they are adjacent.
    Blocks { address: usize, unit: usize, counts: Array<'a>, displacements: Option<Array<'a>> },
    /// Anything else: one typemap for the whole side, or in a v-collective one for each rank.
    Mapped(Vec<Typemap>),
}

/// A call whose sides are as [`raw::Arguments`] defines them.
pub struct Call<'a> {
    pub kind: CollType,
    pub in_place: bool,
    pub root: Rank,
    pub op: ReduceOp,
    /// The elements of a reduction, or else bytes.
    pub datatype: Datatype,
    pub src: Data<'a>,
    pub dst: Data<'a>,
    /// The elements in each rank's block of a reduce_scatterv.
    pub shares: Option<Array<'a>>,
    /// The size that selection goes by, equal on all ranks; 0 where no size is.
    pub bytes: usize,
}

impl Call<'_> {
    /// A call with no data.
    #[inline(always)]
    pub const fn new(kind: CollType) -> Self {
        Self {
            kind,
            in_place: false,
            root: 0,
            op: ReduceOp::Sum,
            datatype: Datatype::BYTES,
            src: Data::Unused,
            dst: Data::Unused,
            shares: None,
            bytes: 0,
        }
    }

    /// Whether the runtime can take its buffers as they are.
    #[inline(always)]
    pub fn is_direct(&self) -> bool {
        match (&self.src, &self.dst) {
            (Data::Mapped(_), _) | (_, Data::Mapped(_)) => false,
            // The runtime takes a reduce-scatter in place only if the result goes where this rank's block was.
            (Data::Contiguous { address: src, .. }, Data::Contiguous { address: dst, .. }) => {
                src != dst || !matches!(self.kind, CollType::ReduceScatter | CollType::ReduceScatterv)
            }
            _ => true,
        }
    }

    #[inline(always)]
    fn side(&self, which: Which) -> &Data<'_> {
        if which == Which::Src { &self.src } else { &self.dst }
    }
}

// SAFETY: a call describes the buffers of an MPI collective, which the program leaves alone until that ends,
// or scratch that `pack` keeps for as long.
unsafe impl raw::Arguments for Call<'_> {
    #[inline(always)]
    fn kind(&self) -> CollType {
        self.kind
    }

    #[inline(always)]
    fn in_place(&self) -> bool {
        self.in_place
    }

    #[inline(always)]
    fn root(&self) -> u64 {
        self.root.into()
    }

    #[inline(always)]
    fn op(&self) -> Result<ReduceOp> {
        Ok(self.op)
    }

    /// Ranks may pass different user operations, so what one says of itself cannot decide the algorithm.
    #[inline(always)]
    fn is_commutative(&self) -> bool {
        false
    }

    #[inline(always)]
    fn buffer(&self, which: Which) -> Result<Buffer> {
        let Data::Contiguous { address, count } = *self.side(which) else {
            bail!(InvalidParam, "{which} is not contiguous")
        };
        Ok(Buffer { address, count: count as u64, datatype: self.datatype, memory: Some(MemoryType::Host) })
    }

    /// A team has one reducer, which every generic type refers to. So such a type's size tells it from others.
    #[inline(always)]
    fn digest(&self, which: Which) -> Option<[u64; 3]> {
        let Data::Contiguous { address, count } = *self.side(which) else { return None };
        let datatype = match self.datatype {
            Datatype::Scalar(scalar) => scalar as u64,
            Datatype::Generic { size, .. } => (size as u64) << 8,
        };
        Some([address as u64, count as u64, datatype])
    }

    fn blocks(&self, which: Which, _: usize, _: bool) -> Result<Blocks<'_>> {
        let (address, counts, displacements, datatype) = match (self.side(which), self.shares) {
            (&Data::Contiguous { address, .. }, Some(shares)) => (address, shares, None, self.datatype),
            (&Data::Blocks { address, unit, counts, displacements }, _) => {
                (address, counts, displacements, Datatype::Generic { size: unit, reduce: None })
            }
            _ => bail!(InvalidParam, "{which} has no blocks"),
        };
        let displacements = displacements.map(Into::into);
        Ok(Blocks { address, counts: counts.into(), displacements, datatype, memory: Some(MemoryType::Host) })
    }
}
