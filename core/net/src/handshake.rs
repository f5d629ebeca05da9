//! How the two ends of a connection prove that they have one key, without sending it.
//!
//! The listener sends a [`Challenge`], the dialer a [`Hello`], and the listener an [`Answer`]. Each has a
//! fixed size. The last two carry a few words for the protocol above, and an HMAC-SHA-256 over all that
//! has been said, which includes a nonce from each end.

use bytemuck::{Pod, Zeroable, bytes_of};
use hmac_sha256::{HMAC, Hash};
use serde::{Deserialize, Serialize};
use tutti_component::{Result, error};

use crate::Address;

/// What a dialer says about itself.
pub type HelloWords = [u64; 6];
/// What a listener says in return.
pub type AnswerWords = [u64; 2];

type Nonce = [u8; 16];
type Proof = [u8; 32];

/// A protocol that runs over this handshake.
#[derive(Clone, Copy)]
pub struct Service {
    /// Names it, and changes whenever two builds could misread each other.
    pub mark: [u8; 8],
    /// Whether proofs cover the address dialed, so that whoever answers at one of a peer's addresses
    /// cannot relay the handshake to another. That rules out NAT and forwarded ports.
    pub covers_address: bool,
}

/// A shared secret.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Key([u8; 32]);

/// Bytes from the system's generator.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| error!(NoResource, "no random number: {cause}"))?;
    Ok(bytes)
}

impl Key {
    /// The key of those who have no secret. It admits anyone who speaks the protocol.
    pub const PUBLIC: Self = Self([0; 32]);

    /// A new key.
    pub fn random() -> Result<Self> {
        random().map(Self)
    }

    /// The key that a secret of any length stands for.
    pub fn derive(secret: &[u8]) -> Self {
        Self(Hash::hash(secret))
    }
}

/// The listener's first message.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Challenge {
    mark: [u8; 8],
    nonce: Nonce,
}

/// The dialer's message.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Hello {
    pub(crate) words: HelloWords,
    nonce: Nonce,
    proof: Proof,
}

/// The listener's second message. All zeros refuse a wrong proof.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Answer {
    words: AnswerWords,
    proof: Proof,
}

impl Challenge {
    /// A fresh one.
    pub fn new(service: Service) -> Result<Self> {
        Ok(Self { mark: service.mark, nonce: random()? })
    }

    /// Whether one for `service` could start with these bytes.
    pub fn may_start_with(service: Service, bytes: &[u8]) -> bool {
        bytes.iter().zip(service.mark).all(|(&byte, due)| byte == due)
    }
}

/// What both ends know once the challenge has passed.
#[derive(Clone)]
pub struct Transcript {
    key: Key,
    said: Vec<u8>,
}

/// Compares in a time that does not tell how many bytes were right.
fn are_equal(left: &Proof, right: &Proof) -> bool {
    left.iter().zip(right).fold(0, |differences, (a, b)| std::hint::black_box(differences | (a ^ b))) == 0
}

impl Transcript {
    /// Starts with the challenge, and the address at which it was given.
    pub fn new(service: Service, key: Key, challenge: &Challenge, address: &Address) -> Self {
        let place = match address {
            // Not `to_string`: the scope of a link-local address differs between hosts.
            Address::Tcp(address) if service.covers_address => format!("{} {}", address.ip(), address.port()),
            _ => String::new(),
        };
        Self { key, said: [&Hash::hash(place.as_bytes()), bytes_of(challenge)].concat() }
    }

    fn prove(&self, hello: &Hello, answer: &[u8]) -> Proof {
        // The two proofs cover texts of different lengths, so neither can stand in for the other.
        HMAC::mac([&self.said, bytes_of(&hello.words), &hello.nonce, answer].concat(), self.key.0)
    }

    /// The dialer's message.
    pub fn hello(&self, words: HelloWords) -> Result<Hello> {
        let unproven = Hello { words, nonce: random()?, proof: Proof::default() };
        Ok(Hello { proof: self.prove(&unproven, &[]), ..unproven })
    }

    /// Whether the dialer has the key.
    pub fn is_genuine(&self, hello: &Hello) -> bool {
        are_equal(&hello.proof, &self.prove(hello, &[]))
    }

    /// The listener's answer to a genuine hello.
    pub fn answer(&self, hello: &Hello, words: AnswerWords) -> Answer {
        Answer { words, proof: self.prove(hello, bytes_of(&words)) }
    }

    /// The words of an answer to `hello`, or what is wrong with it.
    pub fn check(&self, hello: &Hello, answer: &Answer) -> Result<AnswerWords, &'static str> {
        if are_equal(&answer.proof, &self.prove(hello, bytes_of(&answer.words))) {
            Ok(answer.words)
        } else if bytes_of(answer).iter().all(|&byte| byte == 0) {
            Err("it has a different key")
        } else {
            Err("it cannot prove that it has the key")
        }
    }
}
