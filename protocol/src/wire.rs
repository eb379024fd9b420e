//! The bytes on a socket: a greeting whose form never changes, then framed messages.

use std::fmt;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::WorkerId;

/// The versions of the messages that this build speaks.
pub const VERSIONS: Versions = Versions { oldest: 9, newest: 9 };

/// The largest message, in bytes. A record of set-up is the only one that comes near it.
pub const MAX_FRAME: usize = 32 << 20;

/// The size of the length that stands before each message.
pub const HEADER: usize = 4;

/// The variable that tells a worker the abstract name of its runner's socket.
pub const SOCKET_VARIABLE: &str = "REKNIT_WORKER_SOCKET";
/// The variable that tells a worker its [`WorkerId`].
pub const WORKER_VARIABLE: &str = "REKNIT_WORKER_ID";

/// The variable that tells `reknit run` and its workers which run of a rehearsal they are.
pub const REHEARSAL_VARIABLE: &str = "REKNIT_WORKER_REHEARSAL";

const MAGIC: [u8; 4] = *b"RKNT";

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the peer is not reknit")]
    NotReknit,
    #[error(
        "one speaks protocol {client} and the other {server}; \
         install the same release of reknit for both"
    )]
    NoCommonVersion { client: Versions, server: Versions },
    #[error("a message of {0} bytes is over the limit of {MAX_FRAME}")]
    TooLarge(usize),
    #[error("a message is malformed: {0}")]
    Malformed(#[from] postcard::Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Versions {
    pub oldest: u16,
    pub newest: u16,
}

impl fmt::Display for Versions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.oldest == self.newest {
            write!(f, "version {}", self.oldest)
        } else {
            write!(f, "versions {} to {}", self.oldest, self.newest)
        }
    }
}

/// The newest version that both sides speak.
pub fn agree(client: Versions, server: Versions) -> Result<u16, Error> {
    let newest = client.newest.min(server.newest);
    if newest < client.oldest.max(server.oldest) {
        return Err(Error::NoCommonVersion { client, server });
    }
    Ok(newest)
}

/// The first bytes in each direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    pub versions: Versions,
    /// Zero where the client is no worker.
    pub worker: WorkerId,
}

impl Greeting {
    pub const SIZE: usize = 16;

    pub fn new(worker: WorkerId) -> Self {
        Self { versions: VERSIONS, worker }
    }

    pub fn encode(self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        bytes[..4].copy_from_slice(&MAGIC);
        bytes[4..6].copy_from_slice(&self.versions.oldest.to_le_bytes());
        bytes[6..8].copy_from_slice(&self.versions.newest.to_le_bytes());
        bytes[8..].copy_from_slice(&self.worker.0.to_le_bytes());
        bytes
    }

    pub fn decode(bytes: [u8; Self::SIZE]) -> Result<Self, Error> {
        let [m0, m1, m2, m3, o0, o1, n0, n1, worker @ ..] = bytes;
        if [m0, m1, m2, m3] != MAGIC {
            return Err(Error::NotReknit);
        }
        let versions =
            Versions { oldest: u16::from_le_bytes([o0, o1]), newest: u16::from_le_bytes([n0, n1]) };
        Ok(Self { versions, worker: WorkerId(u64::from_le_bytes(worker)) })
    }
}

/// A message with its length before it.
pub fn frame(message: &impl Serialize) -> Result<Vec<u8>, Error> {
    let mut bytes = postcard::to_extend(message, vec![0; HEADER])?;
    let length = checked(bytes.len() - HEADER)?;
    bytes[..HEADER].copy_from_slice(&(length as u32).to_le_bytes());
    Ok(bytes)
}

/// The length of the message that follows `header`.
pub fn length(header: [u8; HEADER]) -> Result<usize, Error> {
    checked(u32::from_le_bytes(header) as usize)
}

/// A message without a length, for carriers that keep their own.
pub fn encode(message: &impl Serialize) -> Result<Vec<u8>, Error> {
    Ok(postcard::to_stdvec(message)?)
}

/// As `encode`, with no allocation. Gives the length.
pub fn encode_into(message: &impl Serialize, buffer: &mut [u8]) -> Result<usize, Error> {
    Ok(postcard::to_slice(message, buffer)?.len())
}

pub fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, Error> {
    Ok(postcard::from_bytes(body)?)
}

fn checked(length: usize) -> Result<usize, Error> {
    if length > MAX_FRAME { Err(Error::TooLarge(length)) } else { Ok(length) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ToRunner;

    #[test]
    fn the_greeting_keeps_its_bytes() {
        let greeting =
            Greeting { versions: Versions { oldest: 1, newest: 2 }, worker: WorkerId(7) };
        assert_eq!(&greeting.encode(), b"RKNT\x01\0\x02\0\x07\0\0\0\0\0\0\0");
        assert_eq!(Greeting::decode(greeting.encode()), Ok(greeting));
        assert_eq!(Greeting::decode(*b"GET / HTTP/1.1\r\n"), Err(Error::NotReknit));
    }

    #[test]
    fn both_sides_take_the_newest_common_version() {
        let range = |oldest, newest| Versions { oldest, newest };
        assert_eq!(agree(range(1, 3), range(2, 5)), Ok(3));
        assert!(agree(range(1, 1), range(2, 5)).is_err());
        assert!(agree(range(6, 7), range(2, 5)).is_err());
    }

    #[test]
    fn an_oversized_length_is_refused_before_its_body_is_read() {
        assert_eq!(length([0xff; HEADER]), Err(Error::TooLarge(u32::MAX as usize)));
    }

    #[test]
    fn a_cut_message_is_an_error() {
        let message = ToRunner::Record(crate::Seat(0), vec![1, 2, 3]);
        let bytes = frame(&message).unwrap();
        assert_eq!(decode(&bytes[HEADER..]), Ok(message));
        assert!(decode::<ToRunner>(&bytes[HEADER..bytes.len() - 1]).is_err());
    }
}
