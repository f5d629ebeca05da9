//! Passes a call on: to the next profiler, or to the host.

use std::ffi::c_int;
use std::sync::OnceLock;

use tutti_libmpi::loader;

use crate::arguments::Words;

/// What a function returns that the host lacks. Only a weakly linked program can call one, and mpi4py takes this
/// number to mean that the function is not implemented.
pub const UNAVAILABLE: c_int = 0xaaaa_aaaa_u32 as c_int;

/// `MPI_ERR_COUNT` in every ABI.
const ERR_COUNT: c_int = 2;

/// One exported function, and where it leads. Nothing here depends on the host's ABI.
pub struct Export {
    /// After `MPI_`.
    name: &'static str,
    host: OnceLock<Option<usize>>,
    profiler: OnceLock<Option<usize>>,
}

impl Export {
    pub const fn new(name: &'static str) -> Self {
        Self { name, host: OnceLock::new(), profiler: OnceLock::new() }
    }

    /// The host's own function, unless it has none.
    #[inline(always)]
    pub fn host(&self) -> Option<usize> {
        *self.host.get_or_init(|| host_function(self.name))
    }

    /// The `MPI_` function of a profiler that was loaded after the front. It calls the front's `PMPI_` function.
    #[inline(always)]
    pub fn profiler(&self) -> Option<usize> {
        *self.profiler.get_or_init(|| loader::profiler(&format!("MPI_{}", self.name)))
    }
}

fn host_function(name: &str) -> Option<usize> {
    loader::symbol(&format!("PMPI_{name}")).or_else(|| loader::symbol(&format!("MPI_{name}")))
}

/// Calls `plain` with the large counts of `words` cut to C's `int`, for a host that has no large-count functions.
/// A program can reach this only by weak linking, as mpi4py does.
///
/// # Safety
/// `words` are the arguments of a collective with large counts, in which every array that is not null is valid.
#[cold]
pub unsafe fn narrowed(
    mut words: Words,
    has_local_counts: bool,
    plain: impl FnOnce(Words) -> c_int,
) -> c_int {
    type Query = unsafe extern "C-unwind" fn(usize, usize) -> c_int;
    let ask = |name, second| {
        let found = host_function(name)?;
        // SAFETY: each of these functions takes a communicator and one integer or pointer.
        Some(unsafe { std::mem::transmute::<usize, Query>(found)(words.comm, second) })
    };
    let arrays = [&mut words.sendcounts, &mut words.sdispls, &mut words.recvcounts, &mut words.rdispls];
    let (mut is_inter, mut ranks): (c_int, c_int) = (0, 0);
    if arrays.iter().any(|array| **array != 0) {
        if let Some(code @ 1..) = ask("Comm_test_inter", &raw mut is_inter as usize) {
            return code;
        }
        ask(
            if is_inter != 0 && !has_local_counts { "Comm_remote_size" } else { "Comm_size" },
            &raw mut ranks as usize,
        );
    }
    let mut fits =
        [words.sendcount, words.recvcount].iter().all(|&count| c_int::try_from(count as i64).is_ok());
    let mut copies = Vec::new();
    for array in arrays.into_iter().filter(|array| **array != 0) {
        // SAFETY: it has an entry for each rank.
        let large = unsafe { std::slice::from_raw_parts(*array as *const i64, ranks as usize) };
        fits &= large.iter().all(|&number| c_int::try_from(number).is_ok());
        let copy: Vec<_> = large.iter().map(|&number| number as c_int).collect();
        *array = copy.as_ptr() as usize;
        copies.push(copy);
    }
    if !fits {
        ask("Comm_call_errhandler", ERR_COUNT as usize);
        return ERR_COUNT;
    }
    plain(words)
}
