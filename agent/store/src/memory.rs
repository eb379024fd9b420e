//! A store in this process. A job of one node needs no more, since its runner has the newest plan
//! too. With a journal, it is what the embedded store serves.

use std::cell::RefCell;
use std::collections::BTreeMap;

use reknit_protocol::Revision;
use tokio::sync::Notify;

use super::journal::Journal;
use super::{Entry, Error, Store, WATCH_FOR};

/// Each job takes two keys.
const MAX_KEYS: usize = 4096;
const MAX_KEY: usize = 1024;
const MAX_BYTES: usize = 256 << 20;

#[derive(Default)]
pub struct MemoryStore {
    entries: RefCell<BTreeMap<String, Entry>>,
    journal: RefCell<Option<Journal>>,
    changed: Notify,
}

impl MemoryStore {
    pub(super) fn with_journal(journal: Journal, entries: BTreeMap<String, Entry>) -> Self {
        Self { entries: entries.into(), journal: Some(journal).into(), changed: Notify::new() }
    }

    fn revision(&self, key: &str) -> Option<Revision> {
        self.entries.borrow().get(key).map(|entry| entry.revision)
    }
}

impl Store for MemoryStore {
    async fn get(&self, key: &str) -> Result<Option<Entry>, Error> {
        Ok(self.entries.borrow().get(key).cloned())
    }

    async fn watch(&self, key: &str, known: Option<Revision>) -> Result<Option<Revision>, Error> {
        let change = async {
            while self.revision(key) == known {
                self.changed.notified().await;
            }
        };
        let _ = tokio::time::timeout(WATCH_FOR, change).await;
        Ok(self.revision(key))
    }

    async fn compare_and_swap(
        &self,
        key: &str,
        expected: Option<Revision>,
        value: &[u8],
    ) -> Result<Revision, Error> {
        Self::check_size(value)?;
        if self.revision(key) != expected {
            return Err(Error::Conflict);
        }
        let mut entries = self.entries.borrow_mut();
        let others = entries.iter().filter(|(other, _)| *other != key);
        let (keys, bytes) =
            others.fold((1, value.len()), |(n, bytes), (_, e)| (n + 1, bytes + e.value.len()));
        if keys > MAX_KEYS || bytes > MAX_BYTES || key.len() > MAX_KEY {
            return Err(Error::Refused(format!(
                "the store holds {MAX_KEYS} keys and {MAX_BYTES} bytes at most; \
                 stop it when no job uses it, and delete its journal"
            )));
        }
        // A key starts from the time, so that one in a store that has lost its journal is not taken
        // for an older state of itself.
        let now = || jiff::Timestamp::now().as_microsecond().max(1) as u64;
        let revision = Revision(expected.map_or_else(now, |last| last.0.saturating_add(1)));
        let entry = Entry { value: value.to_vec(), revision };
        if let Some(journal) = &mut *self.journal.borrow_mut() {
            let problem =
                |error| Error::Away(format!("the store cannot write its journal: {error}"));
            journal.append(key, &entry, &entries).map_err(problem)?;
        }
        entries.insert(key.to_owned(), entry);
        self.changed.notify_waiters();
        Ok(revision)
    }
}
