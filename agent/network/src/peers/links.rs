//! The links between the leader's agent and the others. Their reads and writes run on threads of
//! their own, since a halt goes to every node at once.

use std::collections::HashMap;
use std::io;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use reknit_protocol::agent::{FIRST_GUEST, Input, LINK_THREADS};
use reknit_protocol::{Address, LinkId, PeerMessage, wire};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::{Pipe, Service, Trust};
use crate::link;

/// How long a link that is hung up may take over what is still to be sent.
const LAST_WORDS: Duration = Duration::from_secs(2);
/// It holds a node's usual messages, so that each takes one system call.
const READ_BUFFER: usize = 1 << 10;

pub enum LinkNews {
    Input(Input),
    /// The leader and this agent can never talk, for this reason.
    Hopeless(String),
    Operator(Pipe),
}

/// Dropping it hangs up.
struct Handle {
    outbox: mpsc::UnboundedSender<Vec<PeerMessage>>,
    unsent: Vec<PeerMessage>,
    _hold: oneshot::Sender<()>,
}

impl Handle {
    fn flush(&mut self) {
        if !self.unsent.is_empty() {
            let _ = self.outbox.send(std::mem::take(&mut self.unsent));
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.flush();
    }
}

pub struct Links {
    trust: Trust,
    listener: TcpListener,
    guests: u64,
    open: HashMap<LinkId, Handle>,
    unflushed: Vec<LinkId>,
    threads: Vec<runtime::Handle>,
    tasks: JoinSet<()>,
    news: (mpsc::Sender<LinkNews>, mpsc::Receiver<LinkNews>),
}

impl Links {
    pub fn new(listener: std::net::TcpListener, trust: Trust) -> io::Result<Self> {
        Ok(Self {
            trust,
            listener: super::adopt(listener)?,
            guests: 0,
            open: HashMap::new(),
            unflushed: Vec::new(),
            threads: threads()?,
            tasks: JoinSet::new(),
            news: mpsc::channel(256),
        })
    }

    /// May be cancelled at any time.
    pub async fn next(&mut self) -> LinkNews {
        while self.tasks.try_join_next().is_some() {}
        loop {
            tokio::select! {
                Some(news) = self.news.1.recv() => {
                    if let LinkNews::Input(Input::Closed { link, .. }) = &news {
                        self.open.remove(link);
                    }
                    return news;
                }
                stream = super::accept(&self.listener) => {
                    self.guests += 1;
                    let (link, trust) = (LinkId(FIRST_GUEST.0 + self.guests), self.trust.clone());
                    let news = self.news.0.clone();
                    let open = async move {
                        // The link's own thread takes the socket over.
                        let stream = TcpStream::from_std(stream.into_std()?)?;
                        let (stream, is_operator) = trust.welcome_any(stream, Service::Agent).await?;
                        if !is_operator {
                            return Ok(stream.into_pipe());
                        }
                        let _ = news.send(LinkNews::Operator(stream.into_pipe())).await;
                        Err(io::Error::other("it is no link").into())
                    };
                    self.start(link, open, Input::Accepted(link));
                }
            }
        }
    }

    pub fn dial(&mut self, link: LinkId, address: Address) {
        let trust = self.trust.clone();
        let open = async move { Ok(trust.connect(&address, Service::Agent).await?.into_pipe()) };
        self.start(link, open, Input::Connected(link));
    }

    /// The message waits for `flush`, so that all for one link go out in one write.
    pub fn send(&mut self, link: LinkId, message: PeerMessage) {
        if let Some(handle) = self.open.get_mut(&link) {
            self.unflushed.extend(handle.unsent.is_empty().then_some(link));
            handle.unsent.push(message);
        }
    }

    pub fn flush(&mut self) {
        for link in self.unflushed.drain(..) {
            self.open.get_mut(&link).into_iter().for_each(Handle::flush);
        }
    }

    pub fn hang_up(&mut self, link: LinkId) {
        self.open.remove(&link);
    }

    /// Hangs up on all, and waits until they have had their last messages.
    pub async fn close(self) {
        let Self { tasks, open, news, listener, .. } = self;
        drop((open, news, listener));
        tasks.join_all().await;
    }

    fn start(
        &mut self,
        link: LinkId,
        open: impl Future<Output = Result<Pipe, link::Error>> + Send + 'static,
        opened: Input,
    ) {
        let ((outbox, queue), (_hold, held)) = (mpsc::unbounded_channel(), oneshot::channel());
        self.open.insert(link, Handle { outbox, unsent: Vec::new(), _hold });
        let news = self.news.0.clone();
        let work = async move {
            let refused = match open.await {
                Ok(pipe) => {
                    let _ = news.send(LinkNews::Input(opened)).await;
                    converse(link, pipe, queue, &news).await;
                    false
                }
                Err(link::Error::Io(error)) => error.kind() == io::ErrorKind::ConnectionRefused,
                // Another program has the old leader's port.
                Err(link::Error::Wire(wire::Error::NotReknit)) => true,
                Err(error) => {
                    if link < FIRST_GUEST {
                        let _ = news.send(LinkNews::Hopeless(error.to_string())).await;
                    }
                    false
                }
            };
            let _ = news.send(LinkNews::Input(Input::Closed { link, refused })).await;
        };
        let until_hung_up = async move {
            tokio::select! {
                () = work => {}
                () = async { drop(held.await); tokio::time::sleep(LAST_WORDS).await } => {}
            }
        };
        self.tasks.spawn_on(until_hung_up, &self.threads[link.0 as usize % self.threads.len()]);
    }
}

/// They last as long as the process, since an operator's connection may outlive the job.
fn threads() -> io::Result<Vec<runtime::Handle>> {
    static THREADS: Mutex<Vec<runtime::Handle>> = Mutex::new(Vec::new());
    let mut threads = THREADS.lock().unwrap_or_else(PoisonError::into_inner);
    while threads.len() < std::thread::available_parallelism()?.get().min(LINK_THREADS) {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let run = move || runtime.block_on(std::future::pending::<()>());
        std::thread::Builder::new().name("links".into()).spawn(run)?;
        threads.push(handle);
    }
    Ok(threads.clone())
}

/// Reads on after it has hung up, since closing with unread bytes would drop the last ones sent.
async fn converse(
    link: LinkId,
    pipe: Pipe,
    mut queue: mpsc::UnboundedReceiver<Vec<PeerMessage>>,
    news: &mpsc::Sender<LinkNews>,
) {
    let (reader, mut writer) = tokio::io::split(pipe);
    let mut reader = BufReader::with_capacity(READ_BUFFER, reader);
    let write = async {
        let mut messages = Vec::new();
        while queue.recv_many(&mut messages, usize::MAX).await > 0
            && let Ok(frames) = messages
                .drain(..)
                .flatten()
                .map(|it| wire::frame(&it))
                .collect::<Result<Vec<_>, _>>()
            && writer.write_all(&frames.concat()).await.is_ok()
            && writer.flush().await.is_ok()
        {}
        let _ = writer.shutdown().await;
        std::future::pending().await
    };
    let read = async {
        while let Ok(message) = link::read(&mut reader).await {
            let _ = news.send(LinkNews::Input(Input::Message(link, message))).await;
        }
    };
    tokio::select! {
        () = write => {}
        () = read => {}
    }
}
