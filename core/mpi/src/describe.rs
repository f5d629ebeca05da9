//! From MPI's arguments to a [`Call`]. Only the arguments that count on this rank are read.
//!
//! An invalid argument leaves the call to the host, which reports it. Every other reason to leave it
//! rests on values that are equal on all ranks.

use tutti_component::{CollType, Datatype as Element, Rank};
use tutti_libmpi::{Comm, Operation};

use crate::arguments::Direction::{self, Recv, Send};
use crate::arguments::{Arguments, Collective};
use crate::call::{Call, Data};
use crate::datatype::{Datatype, Datatypes, Known};
use crate::outcome::{Outcome, Reason};
use crate::reducer::Reducer;
use crate::typemap::Typemap;

/// Nothing is mapped below this address, so data there comes from a null buffer.
const FIRST_ADDRESS: usize = 4096;

/// One rank's call, before it has been looked at.
pub struct Description<'a> {
    pub arguments: Arguments<'a>,
    pub datatypes: &'a Datatypes,
    pub comm: Comm,
    pub rank: Rank,
    pub size: Rank,
    /// Where a blocking call keeps a reduction that the host must compute.
    pub reducer: Option<&'a Reducer>,
}

impl<'a> Description<'a> {
    #[inline(always)]
    pub fn call(&self, collective: Collective) -> Outcome<Call<'a>> {
        use Collective::*;
        let kind = collective.kind();
        let call = match collective {
            Barrier => Call::new(kind),
            Bcast => {
                let (src, bytes) = self.even(Recv, 1)?;
                Call { root: self.root()?, src, bytes, ..Call::new(kind) }
            }
            Allgather | Allgatherv | Gather | Gatherv => self.gather(kind, Recv)?,
            Scatter | Scatterv => self.gather(kind, Send)?,
            Alltoall => self.alltoall(kind, |direction| self.even(direction, self.size as usize))?,
            Alltoallv => self.alltoall(kind, |direction| self.varying(direction))?,
            Alltoallw => self.alltoall(kind, |direction| self.general(direction))?,
            Allreduce | Exscan | Reduce | ReduceScatter | ReduceScatterBlock | Scan => {
                self.reduction(kind)?
            }
        };
        let is_empty = call.bytes == 0 && !kind.is_signal() && !kind.has_private_counts();
        if is_empty { Err(Reason::Empty.into()) } else { Ok(call) }
    }

    #[inline(always)]
    fn root(&self) -> Result<Rank, Reason> {
        Some(self.arguments.root()).filter(|&root| root < self.size).ok_or(Reason::InvalidArgument)
    }

    /// A gather or an allgather; or, with the directions swapped, a scatter. `all` has a block for each rank.
    #[inline(always)]
    fn gather(&self, kind: CollType, all: Direction) -> Outcome<Call<'a>> {
        let own = if all == Recv { Send } else { Recv };
        let root = if kind.is_rooted() { self.root()? } else { 0 };
        let has_all = !kind.is_rooted() || self.rank == root;
        let in_place = has_all && self.arguments.is_in_place(own);
        let (own_data, own_bytes) = if in_place { (Data::Unused, 0) } else { self.even(own, 1)? };
        let (all_data, bytes) = match kind {
            _ if !has_all => (Data::Unused, own_bytes.saturating_mul(self.size as usize)),
            CollType::Allgatherv | CollType::Gatherv | CollType::Scatterv => self.varying(all)?,
            _ => self.even(all, self.size as usize)?,
        };
        let bytes = if kind.has_private_counts() { 0 } else { bytes };
        let (src, dst) = if all == Recv { (own_data, all_data) } else { (all_data, own_data) };
        Ok(Call { in_place, root, src, dst, bytes, ..Call::new(kind) })
    }

    #[inline(always)]
    fn alltoall(
        &self,
        kind: CollType,
        side: impl Fn(Direction) -> Outcome<(Data<'a>, usize)>,
    ) -> Outcome<Call<'a>> {
        let in_place = self.arguments.is_in_place(Send);
        let (dst, bytes) = side(Recv)?;
        let (src, sent) = if in_place { (Data::Unused, bytes) } else { side(Send)? };
        if kind == CollType::Alltoall && sent != bytes {
            return Err(Reason::InvalidArgument.into());
        }
        let bytes = if kind.has_private_counts() { 0 } else { bytes };
        Ok(Call { in_place, src, dst, bytes, ..Call::new(kind) })
    }

    #[inline(always)]
    fn reduction(&self, kind: CollType) -> Outcome<Call<'a>> {
        let arguments = &self.arguments;
        let mut call = Call::new(kind);
        let (count, result_count) = if kind == CollType::ReduceScatterv {
            let shares = *call.shares.insert(arguments.counts(Recv, self.size as usize)?);
            (shares.total(), shares.get(self.rank as usize) as usize)
        } else {
            let count = arguments.count(Recv)?;
            (
                if kind == CollType::ReduceScatter {
                    count.saturating_mul(self.size as usize)
                } else {
                    count
                },
                count,
            )
        };
        let datatype = self.datatype(Recv)?;
        let size = datatype.bounds.size;
        if count == 0 || size == 0 {
            return Err(Reason::Empty.into());
        }
        let operation = self.datatypes.operation(arguments.op().into());
        call.datatype = match (operation, datatype.scalar) {
            (Some(operation), _) if !datatype.category.is_some_and(|category| category.takes(operation)) => {
                return Err(Reason::Operation.into());
            }
            (Some(Operation::Arithmetic(op)), Some(scalar)) => {
                call.op = op;
                scalar.into()
            }
            _ => {
                let reducer = self.reducer.ok_or(Reason::NonBlocking)?;
                Element::Generic { size, reduce: Some(reducer.prepare(&datatype, arguments.op())) }
            }
        };
        call.bytes = size.saturating_mul(if kind == CollType::ReduceScatter { result_count } else { count });
        call.root = if kind.is_rooted() { self.root()? } else { 0 };

        let has_buffer = !kind.is_rooted() || self.rank == call.root;
        let is_in_place = has_buffer && arguments.is_in_place(Send);
        // In place, the runtime leaves a rank's block where it was, but MPI wants it at the buffer's start.
        call.in_place = is_in_place && !matches!(kind, CollType::ReduceScatter | CollType::ReduceScatterv);
        if !call.in_place {
            call.src =
                elements(&datatype, arguments.buffer(if is_in_place { Recv } else { Send })?, count, 1)?;
        }
        if call.in_place || has_buffer && !(kind == CollType::Exscan && self.rank == 0) {
            call.dst = elements(&datatype, arguments.buffer(Recv)?, result_count, 1)?;
        }
        Ok(call)
    }

    #[inline(always)]
    fn datatype(&self, direction: Direction) -> Outcome<Known<'a>> {
        self.datatypes.get(self.arguments.datatype(direction)?, self.comm)
    }

    /// A side of `blocks` equal blocks, and its length in bytes.
    #[inline(always)]
    fn even(&self, direction: Direction, blocks: usize) -> Outcome<(Data<'a>, usize)> {
        let address = self.arguments.buffer(direction)?;
        let count = self.arguments.count(direction)?.saturating_mul(blocks);
        if count == 0 {
            return Ok((Data::Contiguous { address, count }, 0));
        }
        let datatype = self.datatype(direction)?;
        let size = datatype.bounds.size;
        Ok((elements(&datatype, address, count, size)?, count.saturating_mul(size)))
    }

    /// A side with a count and a displacement for each rank, and its length in bytes.
    #[inline]
    fn varying(&self, direction: Direction) -> Outcome<(Data<'a>, usize)> {
        let address = self.arguments.buffer(direction)?;
        let counts = self.arguments.counts(direction, self.size as usize)?;
        let displacements = self.arguments.displacements(direction, self.size as usize)?;
        let count = counts.total();
        if count == 0 {
            return Ok((Data::Blocks { address, unit: 1, counts, displacements: None }, 0));
        }
        let datatype = self.datatype(direction)?;
        let size = datatype.bounds.size;
        let data = if datatype.is_dense && size > 0 && address >= FIRST_ADDRESS {
            Data::Blocks { address, unit: size, counts, displacements: Some(displacements) }
        } else {
            let block = |(count, displacement): (isize, isize)| {
                let offset = displacement.wrapping_mul(datatype.bounds.extent);
                mapped(&datatype, address.wrapping_add_signed(offset), count as usize)
            };
            Data::Mapped(counts.iter().zip(displacements.iter()).map(block).collect::<Result<_, _>>()?)
        };
        Ok((data, count.saturating_mul(size)))
    }

    /// A side of an alltoallw, whose displacements are in bytes.
    fn general(&self, direction: Direction) -> Outcome<(Data<'a>, usize)> {
        let address = self.arguments.buffer(direction)?;
        let counts = self.arguments.counts(direction, self.size as usize)?;
        let displacements = self.arguments.displacements(direction, self.size as usize)?;
        let mut blocks = Vec::with_capacity(self.size as usize);
        for (rank, (count, displacement)) in counts.iter().zip(displacements.iter()).enumerate() {
            blocks.push(match count {
                0 => Typemap::default(),
                _ => {
                    let datatype =
                        self.datatypes.get(self.arguments.datatype_for(direction, rank)?, self.comm)?;
                    mapped(&datatype, address.wrapping_add_signed(displacement), count as usize)?
                }
            });
        }
        Ok((Data::Mapped(blocks), 0))
    }
}

/// `count` elements at `address`, each of which is `units` of the call's own elements.
#[inline(always)]
fn elements(
    datatype: &Datatype,
    address: usize,
    count: usize,
    units: usize,
) -> Result<Data<'static>, Reason> {
    if datatype.is_dense && address >= FIRST_ADDRESS {
        return Ok(Data::Contiguous { address, count: count.saturating_mul(units) });
    }
    let map = mapped(datatype, address, count)?;
    Ok(match map.start() {
        Some(address) => Data::Contiguous { address, count: count.saturating_mul(units) },
        None => Data::Mapped(vec![map]),
    })
}

/// Like [`Datatype::at`], but refuses a null buffer. With `MPI_BOTTOM` the addresses are in the datatype.
#[inline(never)]
fn mapped(datatype: &Datatype, address: usize, count: usize) -> Result<Typemap, Reason> {
    let map = datatype.at(address, count);
    let lowest = address.wrapping_add_signed(datatype.bounds.true_lb);
    let is_valid = map.len() == 0 || lowest >= FIRST_ADDRESS && map.len() < 1 << 56;
    if is_valid { Ok(map) } else { Err(Reason::InvalidArgument) }
}
