//! The links between the leader's agent and the others.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use reknit_protocol::agent::{FIRST_GUEST, Input};
use reknit_protocol::{Address, LinkId, PeerMessage, wire};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::{Pipe, Service, Trust};
use crate::link;

/// How long a link that is hung up may take over what is still to be sent.
const LAST_WORDS: Duration = Duration::from_secs(2);

pub enum LinkNews {
    Input(Input),
    /// The leader and this agent can never talk, for this reason.
    Hopeless(String),
    Operator(Pipe),
}

/// Dropping it hangs up.
struct Handle {
    outbox: mpsc::UnboundedSender<PeerMessage>,
    _hold: oneshot::Sender<()>,
}

pub struct Links {
    trust: Trust,
    listener: TcpListener,
    guests: u64,
    open: HashMap<LinkId, Handle>,
    tasks: JoinSet<()>,
    news: (mpsc::Sender<LinkNews>, mpsc::Receiver<LinkNews>),
}

impl Links {
    pub fn new(listener: std::net::TcpListener, trust: Trust) -> io::Result<Self> {
        let (listener, news) = (super::adopt(listener)?, mpsc::channel(256));
        Ok(Self { trust, listener, guests: 0, open: HashMap::new(), tasks: JoinSet::new(), news })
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

    pub fn send(&self, link: LinkId, message: PeerMessage) {
        if let Some(handle) = self.open.get(&link) {
            let _ = handle.outbox.send(message);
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
        open: impl Future<Output = Result<Pipe, link::Error>> + 'static,
        opened: Input,
    ) {
        let ((outbox, queue), (_hold, held)) = (mpsc::unbounded_channel(), oneshot::channel());
        self.open.insert(link, Handle { outbox, _hold });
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
        self.tasks.spawn_local(async move {
            tokio::select! {
                () = work => {}
                () = async { drop(held.await); tokio::time::sleep(LAST_WORDS).await } => {}
            }
        });
    }
}

/// Reads on after it has hung up, since closing with unread bytes would drop the last ones sent.
async fn converse(
    link: LinkId,
    pipe: Pipe,
    mut queue: mpsc::UnboundedReceiver<PeerMessage>,
    news: &mpsc::Sender<LinkNews>,
) {
    let (mut reader, mut writer) = tokio::io::split(pipe);
    let write = async {
        let mut messages = Vec::new();
        while queue.recv_many(&mut messages, usize::MAX).await > 0
            && let Ok(frames) =
                messages.drain(..).map(|it| wire::frame(&it)).collect::<Result<Vec<_>, _>>()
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
