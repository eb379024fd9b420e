//! The agent's part of the native plane: it carries each group's bytes between nodes.
//!
//! Each tunnel is a connection of its own, named by run, epoch and group, so bytes of one epoch
//! cannot reach another. It runs on its own thread, where it cannot delay a heartbeat.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use reknit_base::error::Doing;
use reknit_base::runtime;
use reknit_protocol::{Address, Contact, Epoch, News, PairTest, Plan, RunId, Tunnel};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::JoinSet;

use super::trust::Secured;
use super::tunnel::{Opening, Options, answer, dial, relay};
use crate::link;

/// The most tunnels that wait for their other end.
const MAX_WAITING: usize = 65_536;

enum Command {
    Plan(Arc<Plan>),
    Open(Tunnel, OwnedFd),
    Test(PairTest, OwnedFd),
}

/// Dropping it closes every tunnel.
pub struct Plane(UnboundedSender<Command>);

enum End {
    Worker(OwnedFd),
    Peer(Secured),
}

struct Exchange {
    options: Options,
    plan: Option<Arc<Plan>>,
    waiting: HashMap<(Option<RunId>, Tunnel), End>,
    relays: BTreeMap<Epoch, JoinSet<()>>,
    test: JoinSet<()>,
}

impl Plane {
    pub fn start(listener: std::net::TcpListener, options: Options) -> io::Result<Self> {
        super::allow_bursts(&listener);
        let (sender, commands) = mpsc::unbounded_channel();
        runtime::on_a_thread("plane", move || async move {
            let listener = super::adopt(listener).doing("listen")?;
            Exchange::new(options).run(listener, commands).await;
            Ok(())
        })?;
        Ok(Self(sender))
    }

    pub fn follow(&self, plan: Arc<Plan>) {
        let _ = self.0.send(Command::Plan(plan));
    }

    pub fn open(&self, tunnel: Tunnel, socket: OwnedFd) {
        let _ = self.0.send(Command::Open(tunnel, socket));
    }

    /// The test takes the way that tensors take. It ends the one before.
    pub fn open_for_test(&self, test: PairTest, socket: OwnedFd) {
        let _ = self.0.send(Command::Test(test, socket));
    }
}

impl Exchange {
    fn new(options: Options) -> Self {
        let (waiting, relays) = (HashMap::new(), BTreeMap::new());
        Self { options, plan: None, waiting, relays, test: JoinSet::new() }
    }

    async fn run(
        mut self,
        listener: tokio::net::TcpListener,
        mut commands: UnboundedReceiver<Command>,
    ) {
        let mut arriving = JoinSet::new();
        loop {
            tokio::select! {
                command = commands.recv() => match command {
                    Some(Command::Plan(plan)) => self.follow(plan),
                    Some(Command::Open(tunnel, socket)) => self.open(tunnel, socket),
                    Some(Command::Test(test, socket)) => self.open_for_test(test, socket),
                    None => return,
                },
                stream = super::accept(&listener) => drop(arriving.spawn(answer(stream, self.options.clone()))),
                Some(arrived) = arriving.join_next() => {
                    if let Ok(Ok((Opening { run, tunnel, .. }, stream))) = arrived {
                        self.pair(run, tunnel, End::Peer(stream));
                    }
                }
            }
        }
    }

    fn follow(&mut self, plan: Arc<Plan>) {
        let (run, oldest) = (plan.start.run, plan.oldest_epoch_in_use());
        let is_same_run = self.plan.replace(plan).is_some_and(|before| before.start.run == run);
        self.waiting.retain(|(theirs, tunnel), _| {
            theirs.is_none_or(|theirs| theirs == run && tunnel.epoch >= oldest)
        });
        self.relays.retain(|epoch, _| is_same_run && *epoch >= oldest);
    }

    fn open(&mut self, tunnel: Tunnel, socket: OwnedFd) {
        let Some(plan) = &self.plan else { return };
        self.connect(Some(plan.start.run), plan.contact(&tunnel.peer).cloned(), tunnel, socket);
    }

    fn open_for_test(&mut self, PairTest { round, peer, .. }: PairTest, socket: OwnedFd) {
        let tunnel = Tunnel { epoch: Epoch(round), group: String::new(), peer: peer.node.clone() };
        self.test = JoinSet::new();
        self.waiting.retain(|(run, other), _| run.is_some() || other.epoch == tunnel.epoch);
        self.connect(None, Some(peer), tunnel, socket);
    }

    /// Of two nodes, the one with the lower name connects.
    fn connect(
        &mut self,
        run: Option<RunId>,
        contact: Option<Contact>,
        tunnel: Tunnel,
        socket: OwnedFd,
    ) {
        if tunnel.peer < self.options.node {
            return self.pair(run, tunnel, End::Worker(socket));
        }
        let Some(contact) = contact else { return };
        let address = Address { port: contact.data_port, ..contact.address };
        let dialled = dial(address, run, tunnel.clone(), self.options.clone());
        self.relay(run, tunnel, socket, dialled);
    }

    fn pair(&mut self, run: Option<RunId>, tunnel: Tunnel, end: End) {
        let is_over = |plan: &Arc<Plan>| {
            Some(plan.start.run) == run && tunnel.epoch < plan.oldest_epoch_in_use()
        };
        if self.plan.as_ref().is_some_and(is_over) {
            return;
        }
        match (self.waiting.remove(&(run, tunnel.clone())), end) {
            (Some(End::Worker(socket)), End::Peer(stream))
            | (Some(End::Peer(stream)), End::Worker(socket)) => {
                self.relay(run, tunnel, socket, async { Ok(stream) });
            }
            (_, end) if self.waiting.len() < MAX_WAITING => {
                drop(self.waiting.insert((run, tunnel), end))
            }
            _ => {}
        }
    }

    fn relay(
        &mut self,
        run: Option<RunId>,
        tunnel: Tunnel,
        socket: OwnedFd,
        peer: impl Future<Output = Result<Secured, link::Error>> + 'static,
    ) {
        let (cuts, options) = (self.options.cuts.clone(), self.options.clone());
        let tasks = if run.is_some() {
            self.relays.entry(tunnel.epoch).or_default()
        } else {
            &mut self.test
        };
        // A healthy job may open tunnels in every step, and never leave its epoch.
        while tasks.try_join_next().is_some() {}
        tasks.spawn_local(async move {
            if async { Ok::<_, link::Error>(relay(socket, peer.await?, options).await?) }
                .await
                .is_err()
                && run.is_some()
            {
                let _ = cuts.send(News::Cut(tunnel.epoch, tunnel.peer));
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    use reknit_protocol::NodeId;

    use super::*;
    use crate::peers::Trust;

    #[tokio::test]
    async fn tunnels_that_have_ended_are_forgotten_within_their_epoch() {
        let (node, (cuts, mut cut)) = (NodeId::new("a"), mpsc::unbounded_channel());
        let tunnel = Tunnel { epoch: Epoch(0), group: String::new(), peer: node.clone() };
        let (trust, partitions) = (Trust::none(), tokio::sync::watch::channel(0).1);
        let patience = tokio::sync::watch::channel(Duration::ZERO).1;
        let mut exchange =
            Exchange::new(Options { node, trust, encrypt: None, patience, cuts, partitions });
        let open_and_end = async {
            for _ in 0..10 {
                let socket = UnixStream::pair().unwrap().0.into();
                let refused = async { Err(io::Error::other("refused").into()) };
                exchange.relay(Some(RunId(1)), tunnel.clone(), socket, refused);
                cut.recv().await.unwrap();
            }
        };
        tokio::task::LocalSet::new().run_until(open_and_end).await;
        assert_eq!(exchange.relays[&Epoch(0)].len(), 1);
    }
}
