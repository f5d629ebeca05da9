//! The client's out-of-band allgather.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr;

use tutti::raw::Oob;
use tutti_component::{Rank, Result, bail};

use crate::abi::*;
use crate::boundary::required;

pub struct ClientOob {
    rank: Rank,
    size: Rank,
    /// A rank that is alone needs none.
    callbacks: Option<Callbacks>,
    /// Dropped only once the client has finished with the buffers.
    exchange: Option<ManuallyDrop<Exchange>>,
}

#[derive(Clone, Copy)]
struct Callbacks {
    allgather: OobStart,
    test: OobStep,
    free: OobStep,
    info: *mut c_void,
}

struct Exchange {
    request: *mut c_void,
    sent: Vec<u8>,
    received: Vec<u8>,
}

// SAFETY: the callbacks run only inside the client's own calls, on whichever thread it makes them.
unsafe impl Send for ClientOob {}

impl ClientOob {
    pub const ALONE: Self = Self { rank: 0, size: 1, callbacks: None, exchange: None };

    /// # Safety
    /// `oob` points to a filled-in struct, whose callbacks behave as `ucc.h` says.
    pub unsafe fn new(oob: *const ucc_oob_coll_t) -> Result<Self> {
        // SAFETY: as the caller promised.
        let (rank, size) = unsafe { ((*oob).oob_ep, (*oob).n_oob_eps) };
        if rank >= size {
            bail!(InvalidParam, "oob.oob_ep is {rank}, which is not below oob.n_oob_eps, {size}");
        } else if size == 1 {
            return Ok(Self::ALONE);
        }
        // SAFETY: as the caller promised.
        let callbacks = unsafe {
            Callbacks {
                allgather: required((*oob).allgather, "oob.allgather")?,
                test: required((*oob).req_test, "oob.req_test")?,
                free: required((*oob).req_free, "oob.req_free")?,
                info: (*oob).coll_info,
            }
        };
        Ok(Self { rank, size, callbacks: Some(callbacks), exchange: None })
    }
}

impl Oob for ClientOob {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn size(&self) -> Rank {
        self.size
    }

    fn start(&mut self, sent: Vec<u8>) -> Result<()> {
        let Callbacks { allgather, info, .. } = required(self.callbacks, "oob.allgather")?;
        let len = sent.len();
        let received = vec![0; len * self.size as usize];
        let mut exchange = Exchange { request: ptr::null_mut(), sent, received };
        let (src, dst) = (exchange.sent.as_mut_ptr(), exchange.received.as_mut_ptr());
        // SAFETY: both buffers have the stated size, and stay where they are until the request ends.
        let status = unsafe { allgather(src, dst, len, info, &mut exchange.request) };
        if status < 0 {
            bail!(Failed, "the client's oob.allgather returned status {status}");
        }
        self.exchange = Some(ManuallyDrop::new(exchange));
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<Vec<u8>>> {
        let (Some(callbacks), Some(exchange)) = (self.callbacks, self.exchange.take()) else {
            bail!(Failed, "no out-of-band allgather is running");
        };
        // SAFETY: the request is live, because one that has ended is not put back.
        let status = unsafe { (callbacks.test)(exchange.request) };
        if status > 0 {
            self.exchange = Some(exchange);
            return Ok(None);
        }
        // SAFETY: the request has ended, and this is its only release.
        unsafe { (callbacks.free)(exchange.request) };
        if status < 0 {
            // The buffers are leaked, since parts of a failed exchange may still be in flight.
            bail!(Failed, "the client's oob.req_test returned status {status}");
        }
        Ok(Some(ManuallyDrop::into_inner(exchange).received))
    }
}
