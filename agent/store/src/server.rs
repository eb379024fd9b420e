//! Serves the embedded store, on a thread of its own, for as long as the process lives.

use std::io;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use reknit_base::error::{self, Doing};
use reknit_base::runtime;
use reknit_network::link;
use reknit_network::peers::{self, Service, Trust};
use reknit_protocol::Revision;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::watch;

use super::journal::Journal;
use super::{Entry, Error, MemoryStore, Store};

/// How long a client may keep a connection without asking anything.
const IDLE: Duration = Duration::from_secs(60);

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Request {
    Get(String),
    Watch(String, Option<Revision>),
    Swap(String, Option<Revision>, Vec<u8>),
}

/// Only a `Get` is answered with the value.
pub(super) type Answer = Result<Option<Entry>, Error>;

pub struct Server {
    pub journal: PathBuf,
    clients: watch::Receiver<usize>,
}

impl Server {
    /// The journal is named for `host` as the user wrote it, which outlasts a change of machine.
    pub fn start(
        listener: TcpListener,
        host: &str,
        state_dir: Option<&Path>,
        trust: Trust,
    ) -> Result<Self, error::Error> {
        let port = listener.local_addr().doing("listen")?.port();
        let name = format!("store-{}-{port}.journal", host.replace('/', "_"));
        let path = reknit_base::state::folder(state_dir)?.join(name);
        let (journal, entries) = Journal::open(&path).map_err(|error| {
            error::Error::WrongCall(format!(
                "cannot use the store's journal {}: {error}; give another --state-dir, or move the \
                 file away if no job that used it still runs",
                path.display()
            ))
        })?;
        let (count, clients) = watch::channel(0);
        let serve = move || async move {
            let listener = peers::adopt(listener).doing("listen")?;
            let store = Rc::new(MemoryStore::with_journal(journal, entries));
            loop {
                let stream = peers::accept(&listener).await;
                let (store, trust, count) = (Rc::clone(&store), trust.clone(), count.clone());
                tokio::task::spawn_local(async move {
                    count.send_modify(|count| *count += 1);
                    let _ = attend(stream, &store, &trust).await;
                    count.send_modify(|count| *count -= 1);
                });
            }
        };
        runtime::on_a_thread("store", serve).doing("start a thread")?;
        Ok(Self { journal: path, clients })
    }

    /// Waits until no client is connected.
    pub async fn deserted(&mut self) {
        let _ = self.clients.wait_for(|count| *count == 0).await;
    }
}

async fn attend(stream: TcpStream, store: &MemoryStore, trust: &Trust) -> Result<(), link::Error> {
    let mut pipe = trust.welcome(stream, Service::Store).await?.into_pipe();
    loop {
        let request =
            tokio::time::timeout(IDLE, link::read(&mut pipe)).await.map_err(io::Error::from)??;
        let bare = |revision| Entry { value: Vec::new(), revision };
        let answer: Answer = match request {
            Request::Get(key) => store.get(&key).await,
            Request::Swap(key, expected, value) => {
                store.compare_and_swap(&key, expected, &value).await.map(bare).map(Some)
            }
            Request::Watch(key, known) => tokio::select! {
                revision = store.watch(&key, known) => revision.map(|revision| revision.map(bare)),
                _ = pipe.read_u8() => return Ok(()),
            },
        };
        link::write(&mut pipe, &answer).await?;
    }
}
