//! The exported functions.
//!
//! Each has two names. Programs call `MPI_X`, and profilers and some Fortran bindings call `PMPI_X`. Every
//! parameter is declared as a word, which fits each ABI. An error handler may throw, so they all may unwind.

use std::ffi::c_int;
use std::mem::transmute;

use crate::arguments::{Arguments, Collective, Words};
use crate::forward::{Export, narrowed};
use crate::front::{Front, Model};
use crate::serve::{Mode, serve};

macro_rules! word {
    ($parameter:ident) => {
        usize
    };
}

/// Calls the function at an address with these words.
macro_rules! pass {
    ($function:expr $(, $argument:ident)*) => {
        // SAFETY: the function has these parameters, and the arguments are the program's own.
        unsafe { transmute::<usize, unsafe extern "C-unwind" fn($(word!($argument)),*) -> c_int>($function)($($argument),*) }
    };
}

/// Exports `$body` under both names. It sees its own [`Export`] as `$export`.
macro_rules! export {
    ($name:expr, $export:ident, ($($parameter:ident),*) $body:block) => {
        const _: () = {
            static $export: Export = Export::new($name);

            #[inline(never)]
            fn run($($parameter: usize),*) -> c_int $body

            #[unsafe(export_name = concat!("PMPI_", $name))]
            unsafe extern "C-unwind" fn below_profilers($($parameter: usize),*) -> c_int {
                run($($parameter),*)
            }

            #[unsafe(export_name = concat!("MPI_", $name))]
            unsafe extern "C-unwind" fn above_profilers($($parameter: usize),*) -> c_int {
                match $export.profiler() {
                    Some(profiler) => pass!(profiler $(, $parameter)*),
                    None => run($($parameter),*),
                }
            }
        };
    };
}

/// Exports each collective, and its large-count form. A single buffer, count or datatype goes by the receiving one's name.
macro_rules! collectives {
    ($($name:literal: $mode:ident $collective:ident($($parameter:ident),+);)+) => {$(
        const _: () = {
            /// One copy of the serving code does for all four names.
            #[inline(never)]
            fn intercept(front: &'static Front, words: &Words, is_large: bool) -> Option<c_int> {
                // SAFETY: the words are the arguments of the call that is under way.
                serve(front, Collective::$collective, Mode::$mode, unsafe { Arguments::new(front.mpi, words, is_large) })
            }

            fn plain(Words { $($parameter,)+ .. }: Words) -> c_int {
                static PLAIN: Export = Export::new($name);
                PLAIN.host().map_or_else(|| PLAIN.missing(), |host| pass!(host $(, $parameter)+))
            }

            export!($name, EXPORT, ($($parameter),+) {
                let words = Words { $($parameter,)+ ..Words::default() };
                Front::get().and_then(|front| intercept(front, &words, false)).unwrap_or_else(|| plain(words))
            });

            collectives!(@large $collective $name, intercept, plain, ($($parameter),+));
        };
    )+};
    (@large Barrier $($rest:tt)+) => {};
    (@large $collective:ident $name:literal, $intercept:ident, $plain:ident, ($($parameter:ident),+)) => {
        export!(concat!($name, "_c"), EXPORT, ($($parameter),+) {
            let words = Words { $($parameter,)+ ..Words::default() };
            Front::get().and_then(|front| $intercept(front, &words, true)).unwrap_or_else(|| match EXPORT.host() {
                Some(host) => pass!(host $(, $parameter)+),
                // SAFETY: the words are the arguments of the call that is under way.
                None => unsafe { narrowed(words, Collective::$collective == Collective::ReduceScatter, $plain) },
            })
        });
    };
}

collectives! {
    "Allgather": Blocking Allgather(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, comm);
    "Allgatherv": Blocking Allgatherv(sendbuf, sendcount, sendtype, recvbuf, recvcounts, rdispls, recvtype, comm);
    "Allreduce": Blocking Allreduce(sendbuf, recvbuf, recvcount, recvtype, op, comm);
    "Alltoall": Blocking Alltoall(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, comm);
    "Alltoallv": Blocking Alltoallv(sendbuf, sendcounts, sdispls, sendtype, recvbuf, recvcounts, rdispls, recvtype, comm);
    "Alltoallw": Blocking Alltoallw(sendbuf, sendcounts, sdispls, sendtypes, recvbuf, recvcounts, rdispls, recvtypes, comm);
    "Barrier": Blocking Barrier(comm);
    "Bcast": Blocking Bcast(recvbuf, recvcount, recvtype, root, comm);
    "Exscan": Blocking Exscan(sendbuf, recvbuf, recvcount, recvtype, op, comm);
    "Gather": Blocking Gather(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, root, comm);
    "Gatherv": Blocking Gatherv(sendbuf, sendcount, sendtype, recvbuf, recvcounts, rdispls, recvtype, root, comm);
    "Reduce": Blocking Reduce(sendbuf, recvbuf, recvcount, recvtype, op, root, comm);
    "Reduce_scatter": Blocking ReduceScatter(sendbuf, recvbuf, recvcounts, recvtype, op, comm);
    "Reduce_scatter_block": Blocking ReduceScatterBlock(sendbuf, recvbuf, recvcount, recvtype, op, comm);
    "Scan": Blocking Scan(sendbuf, recvbuf, recvcount, recvtype, op, comm);
    "Scatter": Blocking Scatter(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, root, comm);
    "Scatterv": Blocking Scatterv(sendbuf, sendcounts, sdispls, sendtype, recvbuf, recvcount, recvtype, root, comm);

    // The non-blocking v-collectives are missing, because narrowed copies of their arrays would have to outlive the call.
    "Iallgather": Nonblocking Allgather(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, comm, request);
    "Iallreduce": Nonblocking Allreduce(sendbuf, recvbuf, recvcount, recvtype, op, comm, request);
    "Ialltoall": Nonblocking Alltoall(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, comm, request);
    "Ibarrier": Nonblocking Barrier(comm, request);
    "Ibcast": Nonblocking Bcast(recvbuf, recvcount, recvtype, root, comm, request);
    "Igather": Nonblocking Gather(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, root, comm, request);
    "Ireduce": Nonblocking Reduce(sendbuf, recvbuf, recvcount, recvtype, op, root, comm, request);
    "Ireduce_scatter_block": Nonblocking ReduceScatterBlock(sendbuf, recvbuf, recvcount, recvtype, op, comm, request);
    "Iscatter": Nonblocking Scatter(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, root, comm, request);
}

fn init(export: &Export, model: Model, call: impl FnOnce(usize) -> c_int) -> c_int {
    let code = export.host().map_or_else(|| export.missing(), call);
    if let Some(front) = Front::get().filter(|_| code == 0) {
        front.after_init(model);
    }
    code
}

fn finalize(export: &Export, model: Model, call: impl FnOnce(usize) -> c_int) -> c_int {
    let finalize_host = || export.host().map_or_else(|| export.missing(), call);
    match Front::get() {
        Some(front) => front.finalize(model, finalize_host),
        None => finalize_host(),
    }
}

export!("Init", EXPORT, (argc, argv) {
    init(&EXPORT, Model::World, |host| pass!(host, argc, argv))
});
export!("Init_thread", EXPORT, (argc, argv, required, provided) {
    init(&EXPORT, Model::World, |host| pass!(host, argc, argv, required, provided))
});
export!("Session_init", EXPORT, (info, errhandler, session) {
    init(&EXPORT, Model::Session, |host| pass!(host, info, errhandler, session))
});
export!("Finalize", EXPORT, () {
    finalize(&EXPORT, Model::World, |host| pass!(host))
});
export!("Session_finalize", EXPORT, (session) {
    finalize(&EXPORT, Model::Session, |host| pass!(host, session))
});
