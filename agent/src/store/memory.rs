//! The store of a job on one node. It needs no journal: the runner has the newest plan too.

use std::cell::RefCell;
use std::collections::HashMap;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{Entry, Error, Revision, Store};

#[derive(Default)]
pub struct MemoryStore(RefCell<Contents>);

#[derive(Default)]
struct Contents {
    writes: u64,
    entries: HashMap<String, Entry>,
    watchers: Vec<(String, UnboundedSender<Entry>)>,
}

impl Store for MemoryStore {
    async fn get(&self, key: &str) -> Result<Option<Entry>, Error> {
        Ok(self.0.borrow().entries.get(key).cloned())
    }

    async fn watch(&self, key: &str) -> Result<UnboundedReceiver<Entry>, Error> {
        let (sender, receiver) = unbounded_channel();
        self.0.borrow_mut().watchers.push((key.to_owned(), sender));
        Ok(receiver)
    }

    async fn compare_and_swap(
        &self,
        key: &str,
        expected: Option<Revision>,
        value: Vec<u8>,
    ) -> Result<Revision, Error> {
        let mut contents = self.0.borrow_mut();
        if contents.entries.get(key).map(|entry| entry.revision) != expected {
            return Err(Error::Conflict(key.to_owned()));
        }
        contents.writes += 1;
        let revision = Revision(contents.writes);
        let entry = Entry { value, revision };
        contents
            .watchers
            .retain(|(watched, sender)| watched != key || sender.send(entry.clone()).is_ok());
        contents.entries.insert(key.to_owned(), entry);
        Ok(revision)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn of_two_writers_on_one_parent_only_the_first_is_seen() {
        let store = MemoryStore::default();
        let mut watch = store.watch("plan").await.unwrap();
        let parent = store.compare_and_swap("plan", None, vec![0]).await.unwrap();
        store.compare_and_swap("other", None, vec![9]).await.unwrap();
        store.compare_and_swap("plan", Some(parent), vec![1]).await.unwrap();
        for stale in [Some(parent), None] {
            let second = store.compare_and_swap("plan", stale, vec![2]).await;
            assert_eq!(second, Err(Error::Conflict("plan".into())));
        }
        let seen: Vec<_> =
            std::iter::from_fn(|| watch.try_recv().ok()).map(|entry| entry.value).collect();
        assert_eq!(seen, [[0], [1]]);
        assert_eq!(store.get("plan").await.unwrap().unwrap().value, [1]);
    }
}
