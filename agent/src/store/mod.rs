//! The store, through which every plan passes before anyone acts on it.

mod memory;

pub use memory::MemoryStore;
use tokio::sync::mpsc::UnboundedReceiver;

/// Counts the writes to a store. A later write has a higher revision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Revision(u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub value: Vec<u8>,
    pub revision: Revision,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("another writer changed `{0}` first")]
    Conflict(String),
}

pub trait Store {
    async fn get(&self, key: &str) -> Result<Option<Entry>, Error>;

    /// Every value that `key` takes from now on, in order.
    async fn watch(&self, key: &str) -> Result<UnboundedReceiver<Entry>, Error>;

    /// Writes `value` only if `key` still stands at `expected`, or is absent where that is none.
    async fn compare_and_swap(
        &self,
        key: &str,
        expected: Option<Revision>,
        value: Vec<u8>,
    ) -> Result<Revision, Error>;
}
