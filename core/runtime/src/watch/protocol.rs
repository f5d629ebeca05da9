//! What watch threads say to each other.

use serde::{Deserialize, Serialize};
use tutti_component::CallName;

use super::journal::{History, Record};

/// The longest frame from a stranger, and from a member.
pub const HANDSHAKE_BYTES: usize = 64;
pub const FRAME_BYTES: usize = 1 << 20;

/// A context's random identity.
pub type Endpoint = u64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Frame {
    /// The listener speaks first, so that the secret never goes to a wrong address.
    Banner(Endpoint),
    /// On a Unix socket, this and the welcome carry the sender's journal.
    Hello {
        from: Endpoint,
        secret: u128,
    },
    Welcome,
    /// From `tutti status`, in the place of a hello.
    StatusRequest,
    StatusReport(String),
    /// These four are passed on to every neighbour, once.
    Choice(Endpoint, u64),
    Departure(Departure),
    Failure(Failure),
    Inquiry(Inquiry),
    /// This goes back the way that its inquiry came.
    Answer(Answer),
}

/// Why a context is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
pub enum Fate {
    #[strum(to_string = "died")]
    Died,
    #[strum(to_string = "dropped off the network")]
    Unreachable,
    #[strum(to_string = "exited")]
    Exited,
    #[strum(to_string = "destroyed its context")]
    Left,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Departure {
    pub endpoint: Endpoint,
    pub fate: Fate,
    /// Missing if it died with no neighbour on its node.
    pub history: Option<History>,
}

/// A call that failed on one rank, and so cannot be relied on to end on the others.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub name: CallName,
    pub status: i32,
    pub reason: String,
    /// After a mismatch, the reporter with its last calls on that team.
    pub evidence: Option<(Endpoint, Vec<Record>)>,
}

/// Asks every rank what it has been doing.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Inquiry {
    pub id: u64,
    pub about: Option<CallName>,
    /// The asker's rank, if it means to print a stall report. The lowest that asks in time does.
    pub claim: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub id: u64,
    pub from: Endpoint,
    pub history: History,
    /// The lowest claim on that call that it knows of.
    pub claim: Option<u32>,
}

impl Frame {
    /// The frame behind its length.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = postcard::to_extend(self, vec![0; 4]).expect("plain data always encodes");
        let len = bytes.len() as u32 - 4;
        bytes[..4].copy_from_slice(&len.to_le_bytes());
        bytes
    }

    /// Takes the first frame off `input` if it is all there. Junk, and any frame longer than
    /// `limit`, is an error.
    pub fn decode(input: &mut Vec<u8>, limit: usize) -> Result<Option<Self>, Junk> {
        let Some((len, rest)) = input.split_first_chunk() else { return Ok(None) };
        let len = Some(u32::from_le_bytes(*len) as usize).filter(|&len| len <= limit).ok_or(Junk)?;
        let Some(body) = rest.get(..len) else { return Ok(None) };
        let frame = postcard::from_bytes(body).map_err(|_| Junk)?;
        input.drain(..4 + len);
        Ok(Some(frame))
    }
}

#[derive(Debug)]
pub struct Junk;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { cases: 4096, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn any_bytes_are_a_usable_frame_or_junk(variant in 0u8..11, body in prop::collection::vec(prop_oneof![0u8..4, any::<u8>()], 0..120)) {
            let mut input = [&(body.len() as u32 + 1).to_le_bytes()[..], &[variant], &body, b"next"].concat();
            if let Ok(frame) = Frame::decode(&mut input, FRAME_BYTES) {
                prop_assert_eq!(&input[..], b"next");
                if let Some(Frame::Answer(Answer { history, .. }) | Frame::Departure(Departure { history: Some(history), .. })) = frame {
                    for record in &history.records {
                        prop_assert!(!record.to_string().is_empty());
                        history.sighting(CallName { sequence: record.name.sequence / 2, ..record.name });
                    }
                }
            }
        }
    }

    #[test]
    fn an_overlong_frame_is_refused_by_its_length_alone() {
        assert!(Frame::decode(&mut 65u32.to_le_bytes().to_vec(), HANDSHAKE_BYTES).is_err());
        assert!(Frame::decode(&mut 64u32.to_le_bytes().to_vec(), HANDSHAKE_BYTES).unwrap().is_none());
    }
}
