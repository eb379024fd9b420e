//! The store, through which every plan passes before anyone acts on it.

#[cfg(test)]
mod conformance;
mod embedded;
mod etcd;
pub mod journal;
mod kubernetes;
mod memory;
pub mod server;

use std::time::Duration;

pub use embedded::EmbeddedStore;
pub use etcd::EtcdStore;
pub use kubernetes::KubernetesStore;
pub use memory::MemoryStore;
use reknit_protocol::Revision;
use serde::{Deserialize, Serialize};

/// How long a watch waits before it returns with nothing new, which shows that the store lives.
const WATCH_FOR: Duration = Duration::from_secs(3);
/// How long any other answer may take.
const PATIENCE: Duration = Duration::from_secs(3);
/// The most bytes in a value: what etcd takes by default, less room for the rest of a request.
const MAX_VALUE: usize = (3 << 19) - 4096;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub value: Vec<u8>,
    pub revision: Revision,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    #[error("another writer was first")]
    Conflict,
    /// Trying again may help. A write may have been made all the same.
    #[error("{0}")]
    Away(String),
    /// Trying again will not help.
    #[error("{0}")]
    Refused(String),
}

#[allow(async_fn_in_trait, reason = "its futures never leave their thread")]
pub trait Store {
    const MAX_VALUE: usize = MAX_VALUE;

    /// Never older than a write that has been answered.
    async fn get(&self, key: &str) -> Result<Option<Entry>, Error>;

    /// The revision of `key` as soon as it differs from `known`, or else after a few seconds.
    async fn watch(&self, key: &str, known: Option<Revision>) -> Result<Option<Revision>, Error>;

    /// Writes `value` only if `key` still stands at `expected`, or is absent where that is none.
    async fn compare_and_swap(
        &self,
        key: &str,
        expected: Option<Revision>,
        value: &[u8],
    ) -> Result<Revision, Error>;

    fn check_size(value: &[u8]) -> Result<(), Error> {
        let (length, limit) = (value.len(), Self::MAX_VALUE);
        (length <= limit).then_some(()).ok_or_else(|| Error::Refused(format!(
            "a record of {length} bytes is over the store's limit of {limit}; give the nodes shorter names"
        )))
    }
}
