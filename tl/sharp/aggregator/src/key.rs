//! The shared key, and how two ends show that they have it without sending it.
//!
//! The parent sends a [`Challenge`], the child a [`Response`], and the parent its own [`Proof`].

use std::fs::File;
use std::io::Read;
use std::path::Path;

use hmac_sha256::{HMAC, Hash};
use tutti_component::{Result, bail, error};

/// Changes whenever two builds could misread each other.
pub(crate) const PROTOCOL: [u8; 8] = *b"tutti-a1";
const SHORTEST: usize = 16;
const LONGEST: usize = 4096;

/// [`PROTOCOL`] and a nonce.
pub(crate) type Challenge = [u8; 24];
/// A nonce and a proof.
pub(crate) type Response = [u8; 48];
pub(crate) type Proof = [u8; 32];

/// What a parent answers a wrong response with.
pub(crate) const REFUSAL: Proof = [0; 32];

/// The secret that aggregators and their clients share.
#[derive(Clone)]
pub struct Key([u8; 32]);

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| error!(NoResource, "no random number: {cause}"))?;
    Ok(bytes)
}

pub(crate) fn challenge() -> Result<Challenge> {
    let mut challenge: Challenge = random()?;
    challenge[..PROTOCOL.len()].copy_from_slice(&PROTOCOL);
    Ok(challenge)
}

/// Compares in a time that does not tell how many bytes were right.
pub(crate) fn are_equal(left: &Proof, right: &[u8]) -> bool {
    left.iter().zip(right).fold(0, |differences, (a, b)| std::hint::black_box(differences | (a ^ b))) == 0
}

impl Key {
    /// Reads a key file. White space around the key and a byte-order mark do not count.
    pub fn read(path: &Path) -> Result<Self> {
        let (mut bytes, name) = (Vec::new(), path.display());
        File::open(path)
            .and_then(|file| file.take(LONGEST as u64 + 1).read_to_end(&mut bytes))
            .map_err(|cause| error!(InvalidParam, "cannot read the key file {name}: {cause}"))?;
        let secret = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
        if secret.len() < SHORTEST || bytes.len() > LONGEST {
            bail!(InvalidParam, "the key file {name} must hold from {SHORTEST} to {LONGEST} bytes");
        }
        Ok(Self(Hash::hash(secret)))
    }

    fn prove(&self, role: &[u8], challenge: &Challenge, nonce: &[u8]) -> Proof {
        HMAC::mac([role, challenge, nonce].concat(), self.0)
    }

    /// A child's response, and the proof that it expects in return.
    pub(crate) fn respond(&self, challenge: &Challenge) -> Result<(Response, Proof)> {
        let mut response: Response = random()?;
        let (nonce, proof) = response.split_at_mut(size_of::<Response>() - size_of::<Proof>());
        proof.copy_from_slice(&self.prove(b"child", challenge, nonce));
        let expected = self.prove(b"parent", challenge, nonce);
        Ok((response, expected))
    }

    /// A parent's proof, if the response is right.
    pub(crate) fn admit(&self, challenge: &Challenge, response: &Response) -> Option<Proof> {
        let (nonce, proof) = response.split_at(size_of::<Response>() - size_of::<Proof>());
        are_equal(&self.prove(b"child", challenge, nonce), proof)
            .then(|| self.prove(b"parent", challenge, nonce))
    }
}
