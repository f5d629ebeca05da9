//! What contexts tell each other: a card out of band, a hello and its answer, and then frames.

use std::hash::Hasher;
use std::net::SocketAddr;

use bytemuck::{Pod, Zeroable, bytes_of};
use serde::{Deserialize, Serialize};
use siphasher::sip128::{Hasher128, SipHasher};
use tutti_component::{Result, bail, error};
use tutti_engine::Header;

use crate::config::ChannelBounds;

/// The most data bytes in a frame.
pub const MAX_MESSAGE: usize = 1 << 20;
/// Up to this many data bytes, a copy next to the frame costs less than the kernel's walk over a vector.
pub const SHORT_BYTES: usize = 2048;

/// The key to one context's door. It never crosses a connection: only proofs made with it do.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Secret([u8; 16]);

pub type Proof = [u8; 16];

impl Secret {
    pub fn random() -> Result<Self> {
        random().map(Self)
    }
}

fn random() -> Result<[u8; 16]> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|cause| error!(NoResource, "no random number: {cause}"))?;
    Ok(bytes)
}

/// How to reach a context.
#[derive(Clone, Serialize, Deserialize)]
pub struct Card {
    pub secret: Secret,
    pub addresses: Vec<SocketAddr>,
    pub channels: ChannelBounds,
}

/// What a proof vouches for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// The dialer belongs to the job.
    Member,
    /// The door has taken this connection as the channel.
    Welcome,
    /// The channel is open, or about to be, over another connection.
    Taken,
}

/// The first bytes from a dialer, which the door answers with one [`Proof`] or by hanging up.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Hello {
    /// The dialer's endpoint.
    pub from: u64,
    pub channel: u64,
    nonce: [u8; 16],
    proof: Proof,
}

impl Hello {
    pub fn new(secret: &Secret, dialed: SocketAddr, from: u64, channel: usize) -> Result<Self> {
        let hello = Self { from, channel: channel as u64, nonce: random()?, proof: Proof::default() };
        Ok(Self { proof: hello.prove(Claim::Member, secret, dialed), ..hello })
    }

    /// A proof covers the address dialed, so a stranger who answers at one of a peer's addresses
    /// cannot pass the hello on to another.
    pub fn prove(&self, claim: Claim, secret: &Secret, dialed: SocketAddr) -> Proof {
        let mut hasher = SipHasher::new_with_key(&secret.0);
        hasher.write(&bytes_of(self)[..std::mem::offset_of!(Self, proof)]);
        hasher.write(format!("{} {} {}", claim as u8, dialed.ip(), dialed.port()).as_bytes());
        hasher.finish128().as_bytes()
    }

    pub fn is_from_member(&self, secret: &Secret, dialed: SocketAddr) -> bool {
        // As integers, so that the time taken does not tell how many bytes were right.
        u128::from_ne_bytes(self.proof) == u128::from_ne_bytes(self.prove(Claim::Member, secret, dialed))
    }
}

/// What goes in front of a message's data.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Frame {
    mark: u32,
    len: u32,
    pub header: Header,
}

impl Frame {
    pub const BYTES: usize = size_of::<Self>();
    const MARK: u32 = u32::from_be_bytes(*b"tti1");

    #[inline]
    pub fn new(header: &Header, len: usize) -> Self {
        Self { mark: Self::MARK, len: len as u32, header: *header }
    }

    /// The length of the data that follows, if this is a frame at all.
    #[inline]
    pub fn checked_len(&self) -> Result<usize> {
        if self.mark != Self::MARK || self.len as usize > MAX_MESSAGE {
            bail!(Failed, "it sent bytes that are not a message");
        }
        Ok(self.len as usize)
    }
}
