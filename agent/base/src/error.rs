//! Why a command ends without success, and the exit code for each kind of ending.

use std::io;

use reknit_protocol::Outcome;

pub const FAILED: u8 = 1;
pub const WRONG_CALL: u8 = 2;
/// `EX_TEMPFAIL`: nothing is wrong with the job, and it can be started again.
const STOPPED: u8 = 75;
/// As a shell tells of SIGINT.
pub const INTERRUPTED: u8 = 130;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] reknit_config::Error),
    #[error("{0}")]
    WrongCall(String),
    #[error("{0}")]
    Failed(String),
    #[error("cannot {doing}: {source}")]
    System { doing: String, source: io::Error },
}

impl Error {
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Config(_) | Self::WrongCall(_) => WRONG_CALL,
            Self::Failed(_) | Self::System { .. } => FAILED,
        }
    }
}

pub fn exit_code(outcome: &Outcome) -> u8 {
    match outcome {
        Outcome::Succeeded => 0,
        Outcome::Failed | Outcome::CannotGoOn(_) => FAILED,
        Outcome::BadInput(_) => WRONG_CALL,
        Outcome::Stopped(_) => STOPPED,
    }
}

pub trait Doing<T> {
    /// Says what was being done, to complete "cannot ...".
    fn doing(self, what: impl Into<String>) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, what: impl Into<String>) -> Result<T, Error> {
        self.map_err(|source| Error::System { doing: what.into(), source: source.into() })
    }
}
