//! The agent's dealings with the store: it follows the ledger and the doubts, and keeps trying each
//! write until it is answered.

use std::rc::Rc;
use std::time::Duration;

use reknit_protocol::agent::Input;
use reknit_protocol::{Ledger, Revision};
use reknit_store::{Entry, Error, Store};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::watch;
use tokio::task::JoinSet;

const RETRY_AFTER: Duration = Duration::from_millis(100);

pub enum StoreNews {
    Input(Input),
    /// The store had the ledger, and no longer has.
    Vanished,
    /// The store has answered, or has not.
    Health(Result<(), Error>),
}

enum Request {
    Write(Option<Revision>, Ledger),
    Doubt,
    Read,
}

/// Dropping it ends all traffic with the store.
pub struct LedgerClient {
    requests: UnboundedSender<Request>,
    pub news: UnboundedReceiver<StoreNews>,
    follows: watch::Sender<bool>,
    _task: JoinSet<()>,
}

struct StoreClient<S> {
    store: S,
    ledger_key: String,
    doubt_key: String,
    news: UnboundedSender<StoreNews>,
}

impl LedgerClient {
    pub fn start(store: impl Store + 'static, prefix: &str) -> Self {
        let ((requests, queue), (sender, news)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let (ledger_key, doubt_key) = (format!("{prefix}/ledger"), format!("{prefix}/doubt"));
        let (mut _task, (follows, is_wanted)) = (JoinSet::new(), watch::channel(true));
        _task.spawn_local(
            Rc::new(StoreClient { store, ledger_key, doubt_key, news: sender })
                .run(queue, is_wanted),
        );
        Self { requests, news, follows, _task }
    }

    pub fn write(&self, expected: Option<Revision>, ledger: Ledger) {
        let _ = self.requests.send(Request::Write(expected, ledger));
    }

    pub fn doubt(&self) {
        let _ = self.requests.send(Request::Doubt);
    }

    pub fn read(&self) {
        let _ = self.requests.send(Request::Read);
    }

    /// Whether each change of the ledger is read.
    pub fn follow(&self, follows: bool) {
        self.follows.send_if_modified(|old| std::mem::replace(old, follows) != follows);
    }
}

impl<S: Store + 'static> StoreClient<S> {
    async fn run(
        self: Rc<Self>,
        mut requests: UnboundedReceiver<Request>,
        is_wanted: watch::Receiver<bool>,
    ) {
        let serve = async {
            // A request replaces the one of its kind that is under way.
            let mut tasks = [(); 3].map(|()| JoinSet::new());
            while let Some(request) = requests.recv().await {
                let [write, doubt, read] = &mut tasks;
                let task = match request {
                    Request::Write(..) => write,
                    Request::Doubt => doubt,
                    Request::Read => read,
                };
                let store_client = Rc::clone(&self);
                *task = JoinSet::new();
                task.spawn_local(async move {
                    match request {
                        Request::Write(expected, ledger) => {
                            store_client.write(expected, ledger).await
                        }
                        Request::Doubt => store_client.doubt().await,
                        Request::Read => drop(store_client.read_ledger().await),
                    }
                });
            }
        };
        tokio::join!(serve, self.follow_ledger_while(is_wanted), self.follow_doubts());
    }

    async fn follow_ledger_while(&self, mut is_wanted: watch::Receiver<bool>) {
        while is_wanted.wait_for(|it| *it).await.is_ok() {
            tokio::select! {
                () = self.follow_ledger() => {}
                _ = is_wanted.wait_for(|it| !it) => {}
            }
        }
    }

    async fn insist<T>(&self, attempt: impl AsyncFn() -> Result<T, Error>) -> T {
        loop {
            let result = attempt().await;
            let _ =
                self.news.send(StoreNews::Health(result.as_ref().map(drop).map_err(Error::clone)));
            match result {
                Ok(value) => return value,
                Err(_) => tokio::time::sleep(RETRY_AFTER).await,
            }
        }
    }

    fn tell(&self, input: Input) {
        let _ = self.news.send(StoreNews::Input(input));
    }

    async fn read_ledger(&self) -> Option<Revision> {
        let decode = |Entry { value, revision }| {
            let advice = "run the same release on all nodes, or give another --rdzv-id";
            let refuse = |error| {
                Error::Refused(format!("its record of this job cannot be read: {error}; {advice}"))
            };
            Ok((revision, Ledger::decode(&value).map_err(refuse)?))
        };
        let seen = self
            .insist(async || self.store.get(&self.ledger_key).await?.map(decode).transpose())
            .await;
        let revision = seen.as_ref().map(|(revision, _)| *revision);
        self.tell(Input::Ledger(seen));
        revision
    }

    async fn follow_ledger(&self) {
        let mut known = None;
        loop {
            let before = std::mem::replace(&mut known, self.read_ledger().await);
            if before.is_some() && known.is_none() {
                let _ = self.news.send(StoreNews::Vanished);
            }
            while self.insist(async || self.store.watch(&self.ledger_key, known).await).await
                == known
            {}
        }
    }

    async fn follow_doubts(&self) {
        let mut known = None;
        loop {
            let revision =
                self.insist(async || self.store.watch(&self.doubt_key, known).await).await;
            if std::mem::replace(&mut known, revision) != revision {
                self.tell(Input::Doubted);
            }
        }
    }

    /// A conflict may be with an earlier try of this very write, which the ledger then shows.
    async fn write(&self, expected: Option<Revision>, ledger: Ledger) {
        let value = ledger.encode();
        match self.insist(async || self.swap(&self.ledger_key, expected, &value).await).await {
            Some(revision) => self.tell(Input::Ledger(Some((revision, ledger)))),
            None => drop(self.read_ledger().await),
        }
    }

    /// Another agent's doubt at the same moment serves as well.
    async fn doubt(&self) {
        let write = async || {
            let known = self.store.get(&self.doubt_key).await?.map(|entry| entry.revision);
            self.swap(&self.doubt_key, known, b"?").await
        };
        self.insist(write).await;
        self.tell(Input::Doubted);
    }

    async fn swap(
        &self,
        key: &str,
        expected: Option<Revision>,
        value: &[u8],
    ) -> Result<Option<Revision>, Error> {
        match self.store.compare_and_swap(key, expected, value).await {
            Err(Error::Conflict) => Ok(None),
            written => written.map(Some),
        }
    }
}
