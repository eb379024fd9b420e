//! The agent: it joins the protocol's agent to its runner, the store, other agents and the clock.

mod background;
mod finished;
mod ledger;
mod operators;
mod setup;

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use reknit_comm::Clock;
use reknit_policies::PolicyPlanner;
use reknit_protocol::agent::{Agent, Input, Output};
use reknit_protocol::{
    Event, FromAgent, Introduction, JobConfig, Ledger, News, NodeId, Order, Outcome, Overrides,
    Plan, Register, Revision, Timeouts, ToAgent, Tunnel,
};
use tokio::net::UnixStream;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use self::finished::Note;
use self::ledger::{LedgerClient, StoreNews};
use self::operators::Operators;
pub use self::setup::Defaults;
use self::setup::{Cluster, Ready};
use crate::health::Health;
use crate::health::cgroup::OomWatcher;
use crate::status_cache::{StatusCache, Ties};
use reknit_base::console::Console;
use reknit_base::error::Error;
use reknit_base::runtime::sleep_until;
use reknit_events::Entry;
use reknit_network::link;
use reknit_network::peers::LinkNews;

/// How long the agent stays after its runner has ended the job, so that the other nodes hear of it,
/// and how long its store then waits for them to leave.
const FAREWELL: Duration = Duration::from_secs(5);
const LAST_RECORD: Duration = Duration::from_secs(1);

/// Sockets of workers, each to be joined to another node.
pub type Tunnels = UnboundedReceiver<(Tunnel, OwnedFd)>;

pub struct Host<'a> {
    /// They change when the policy is reloaded.
    pub defaults: watch::Receiver<Defaults>,
    pub health: Rc<Health>,
    pub console: &'a Console,
    pub status_cache: Rc<StatusCache>,
    /// The agent is a process of its own.
    pub is_standalone: bool,
    /// That process outlives the job, and so does a store in it.
    pub stays: bool,
    /// Over the runner's control group, where the runner is a process of its own.
    pub oom_watcher: Option<OomWatcher>,
    /// Sees all that goes to the runner.
    pub tell: &'a mut dyn FnMut(&FromAgent),
}

/// Serves one runner until it hangs up, and an embedded store until the job ends.
pub async fn serve(
    stream: UnixStream,
    mut register: Register,
    mut tunnels: Tunnels,
    mut host: Host<'_>,
) {
    let (to_runner, mut from_runner, mut link_tasks) = converse(stream);
    let (news, own_news) = mpsc::unbounded_channel();
    let (defaults, overrides) = (host.defaults.borrow_and_update().clone(), register.overrides);
    let rendezvous = register.rendezvous.as_ref().or(defaults.rendezvous.as_ref());
    let job = rendezvous.map_or(&register.job, |rendezvous| &rendezvous.job).clone();
    host.status_cache.begin(job, register.node.clone(), register.plan.clone().map(Arc::new));
    register.is_supervised |= host.is_standalone;
    host.health.set_devices(None);
    let say = speaker(&host, &to_runner);
    let id = defaults.id_of(&register).filter(|_| register.is_supervised);
    let note = id.zip(defaults.node.state_dir.as_deref()).map(|(id, dir)| Note::of(id, dir));
    let has_succeeded = note.as_ref().zip(id).and_then(|(note, id)| note.read(id));
    let prepare = async {
        if let Some(line) = has_succeeded.filter(|_| register.plan.is_none()) {
            say(line);
            return Err(FromAgent::Order(Order::End(Outcome::Succeeded)));
        }
        let ready = setup::prepare(register, &defaults, &host.health, news.clone(), say);
        ready.await.map_err(|error| refusal(&error))
    };
    let ready = tokio::select! {
        ready = prepare => ready,
        // Before it is introduced, a runner speaks only to say that it has ended.
        _ = from_runner.recv() => return,
    };
    match ready {
        Ok(ready) => {
            Session::new(ready, (&defaults, overrides), host, to_runner, news, note)
                .run(&mut from_runner, &mut tunnels, own_news)
                .await
        }
        Err(end) => {
            host.status_cache.hear(&end);
            let _ = to_runner.send(end);
            drop(to_runner);
            while from_runner.recv().await.is_some() {}
        }
    }
    link_tasks.shutdown().await;
}

pub fn refusal(error: &Error) -> FromAgent {
    FromAgent::Order(Order::End(match error {
        Error::WrongCall(_) | Error::Config(_) => Outcome::BadInput(error.to_string()),
        _ => Outcome::CannotGoOn(error.to_string()),
    }))
}

/// Says a line about the agent's own affairs, from any thread.
fn speaker(
    host: &Host<'_>,
    to_runner: &UnboundedSender<FromAgent>,
) -> impl Fn(String) + Clone + Send + Sync + use<> {
    let (console, to_runner) =
        (host.console.clone(), host.is_standalone.then(|| to_runner.downgrade()));
    move |line| {
        console.say(&line);
        if let Some(to_runner) = to_runner.as_ref().and_then(|weak| weak.upgrade()) {
            let _ = to_runner.send(FromAgent::Remark(line));
        }
    }
}

/// A runner that is slow to read must not hold up a heartbeat.
fn converse(
    stream: UnixStream,
) -> (UnboundedSender<FromAgent>, mpsc::Receiver<ToAgent>, JoinSet<()>) {
    let (mut reader, mut writer) = stream.into_split();
    let ((outbox, mut queue), (inbox, messages)) = (mpsc::unbounded_channel(), mpsc::channel(256));
    let mut tasks = JoinSet::new();
    tasks.spawn(async move {
        while let Some(message) = queue.recv().await
            && link::write(&mut writer, &message).await.is_ok()
        {}
    });
    tasks.spawn(async move {
        while let Ok(message) = link::read(&mut reader).await
            && inbox.send(message).await.is_ok()
        {}
    });
    (outbox, messages, tasks)
}

struct Session<'a> {
    host: Host<'a>,
    node: NodeId,
    agent: Agent<PolicyPlanner>,
    clock: Clock,
    /// The runner's, which outrank any policy that is read again.
    overrides: Overrides,
    job_config: JobConfig,
    timeouts: Timeouts,
    /// Where a supervised node notes that the job has succeeded.
    note: Option<Note>,
    ledger: LedgerClient,
    cluster: Option<Cluster>,
    to_runner: UnboundedSender<FromAgent>,
    operators: Operators,
    /// Each ends with its news, if it has any.
    background: JoinSet<Option<News>>,
    /// The newest plan that the store is known to hold, by which the next is judged.
    stored: (Option<Revision>, Option<Arc<Plan>>),
    has_plan: bool,
    /// The ledger says that the job is over.
    has_ended: bool,
    store_is_away: bool,
    is_rebooting: bool,
    is_draining: bool,
    runner_has_ended: bool,
    /// This node has had to give up, whatever the others do.
    has_quit: bool,
}

impl<'a> Session<'a> {
    fn new(
        Ready { settings, ledger, cluster }: Ready,
        (defaults, overrides): (&Defaults, Overrides),
        host: Host<'a>,
        to_runner: UnboundedSender<FromAgent>,
        news: UnboundedSender<News>,
        note: Option<Note>,
    ) -> Self {
        let (contact, plan) = (settings.profile.contact.clone(), settings.plan.clone());
        let among_nodes =
            cluster.as_ref().map(|cluster| (cluster.job.clone(), contact.address.host));
        let _ = to_runner.send(FromAgent::Introduction(Introduction {
            node: contact.node.clone(),
            among_nodes,
        }));
        let (job_config, timeouts) = (settings.profile.job_config, settings.timeouts);
        let planner = PolicyPlanner::new(job_config, defaults.node.rules.clone());
        host.health.tell(news);
        Self {
            host,
            node: contact.node,
            agent: Agent::new(planner, settings, Duration::ZERO),
            clock: Clock::default(),
            overrides,
            job_config,
            timeouts,
            note,
            ledger,
            cluster,
            to_runner,
            operators: Operators::default(),
            background: JoinSet::new(),
            has_plan: plan.is_some(),
            stored: (None, plan.map(Arc::new)),
            has_ended: false,
            store_is_away: false,
            is_rebooting: false,
            is_draining: false,
            runner_has_ended: false,
            has_quit: false,
        }
    }

    async fn run(
        mut self,
        from_runner: &mut mpsc::Receiver<ToAgent>,
        tunnels: &mut Tunnels,
        mut own_news: UnboundedReceiver<News>,
    ) {
        self.record(&self.host.health.sources(self.node.clone()));
        // What the check has found must be part of the first hello.
        while let Ok(news) = own_news.try_recv() {
            self.handle(Input::News(news));
        }
        let (mut has_runner, mut leaves_at) = (true, None);
        let (mut petitions, mut partitions) = self.open_to_operators();
        // Workers that were told to stop may need their tunnels to save, so the runner goes first.
        while has_runner || !self.is_over() {
            self.cluster.iter_mut().for_each(|cluster| cluster.links.flush());
            let due = self.agent.deadline().filter(|_| !self.has_quit).unwrap_or(Duration::MAX);
            let nap = self.clock.nap(due);
            let links = async {
                match &mut self.cluster {
                    Some(cluster) => cluster.links.next().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                message = from_runner.recv(), if has_runner => match message {
                    Some(message) => self.on_runner(message),
                    None => (has_runner, leaves_at) = (false, self.on_runner_left()),
                },
                news = links => match news {
                    LinkNews::Input(input) => self.on_network(input),
                    LinkNews::Operator(pipe) => self.on_operator(pipe),
                    LinkNews::Hopeless(problem) => self.refuse(format!("this node cannot join its leader: {problem}")),
                },
                Some(news) = self.ledger.news.recv(), if !self.operators.is_cut_off() => self.on_store(news),
                Some(news) = own_news.recv() => self.handle(Input::News(news)),
                Some(petition) = petitions.recv() => self.on_petition(petition),
                Ok(()) = partitions.changed() => {
                    let count = *partitions.borrow_and_update();
                    self.on_partitions(count);
                }
                Ok(()) = self.host.defaults.changed() => self.adopt_policy(),
                Some((tunnel, socket)) = tunnels.recv() => {
                    if let Some(cluster) = &self.cluster {
                        cluster.plane.open(tunnel, socket);
                    }
                }
                Some(ended) = self.background.join_next() => {
                    if let Ok(Some(news)) = ended {
                        self.is_rebooting &= !matches!(news, News::RebootFailed(_));
                        self.handle(Input::News(news));
                    }
                }
                () = tokio::time::sleep(nap) => {
                    if due <= self.clock.now() {
                        self.handle(Input::Tick);
                    }
                }
                () = sleep_until(leaves_at) => break,
            }
        }
        self.cluster.iter_mut().for_each(|cluster| cluster.links.flush());
        if self.agent.outcome().is_some() && self.must_serve() {
            let _ = tokio::time::timeout(LAST_RECORD, self.await_record_of_the_end()).await;
        }
        self.close().await;
    }

    /// The leader's word of the end may have overtaken the store's.
    async fn await_record_of_the_end(&mut self) {
        while !self.has_ended
            && let Some(news) = self.ledger.news.recv().await
        {
            self.on_store(news);
        }
    }

    fn is_over(&self) -> bool {
        self.agent.outcome().is_some() || self.has_quit && (self.has_ended || !self.must_serve())
    }

    /// Whether the other nodes' store would end with this process.
    fn must_serve(&self) -> bool {
        let hosts = self.cluster.as_ref().is_some_and(|cluster| cluster.server.is_some());
        hosts && self.has_plan && !self.host.stays && !self.is_rebooting
    }

    fn say(&self, line: String) {
        speaker(&self.host, &self.to_runner)(line);
    }

    fn record(&mut self, entry: &Entry) {
        self.tell_runner(FromAgent::Record(serde_json::json!(entry).to_string()));
    }

    fn adopt_policy(&mut self) {
        let defaults = self.host.defaults.borrow_and_update().clone();
        let JobConfig { on_failure, during_reboot, max_restarts, .. } =
            self.overrides.or(defaults.overrides).job_config();
        self.job_config = JobConfig { on_failure, during_reboot, max_restarts, ..self.job_config };
        let planner = PolicyPlanner::new(self.job_config, defaults.node.rules.clone());
        self.agent.adopt_policy(&planner, self.job_config, defaults.checksum());
        self.record(&Entry::PolicyReloaded {
            leads: self.agent.is_leading(),
            node: self.node.clone(),
        });
    }

    fn on_runner(&mut self, message: ToAgent) {
        match message {
            ToAgent::NodeSnapshot(node_snapshot) => self.handle(Input::NodeSnapshot(node_snapshot)),
            ToAgent::News(news) => {
                self.host.status_cache.hear_runner(&news);
                self.is_draining |= matches!(news, News::Drain(_));
                self.runner_has_ended |= matches!(news, News::Ended(_));
                self.handle(Input::News(news));
            }
            ToAgent::Devices(names) => self.host.health.set_devices(Some(names)),
            ToAgent::Register(_) | ToAgent::Tunnel(_) | ToAgent::OomCount => {}
        }
    }

    /// When to leave even if the job has not ended.
    fn on_runner_left(&mut self) -> Option<Instant> {
        let is_unforeseen = !self.runner_has_ended && !self.is_over();
        let is_out_of_memory = is_unforeseen
            && self.host.oom_watcher.as_ref().is_some_and(OomWatcher::has_just_killed);
        if is_out_of_memory {
            self.on_runner(ToAgent::News(News::OutOfMemory));
        }
        self.handle(Input::RunnerLeft);
        if is_out_of_memory && self.agent.is_leading() {
            // A successor would not know the cause.
            return Some(Instant::now() + LAST_RECORD);
        }
        if self.must_serve() && (self.is_draining || self.has_quit) && !self.is_over() {
            self.say(
                "this node serves the store until the job ends; another signal ends it now".into(),
            );
            return None;
        }
        let has_news = self.runner_has_ended && !self.is_draining && self.has_plan;
        Some(Instant::now() + if has_news { FAREWELL } else { Duration::ZERO })
    }

    fn on_store(&mut self, news: StoreNews) {
        let name = self.cluster.as_ref().map_or("the store", |cluster| &cluster.store_name);
        match news {
            StoreNews::Input(input) => {
                if let Input::Ledger(Some((revision, ledger))) = &input
                    && Some(*revision) > self.stored.0
                {
                    self.stored = (Some(*revision), ledger.plans.last().cloned());
                    self.has_ended = ledger.ended.is_some();
                }
                self.handle(input);
            }
            _ if self.is_over() => {}
            StoreNews::Vanished => self.say(format!(
                "{name} has lost its record of this job, so no fault can be answered; start it again with the data that it had"
            )),
            StoreNews::Health(Err(reknit_store::Error::Refused(problem))) if !self.has_plan => {
                self.refuse(format!("this node cannot use {name}: {problem}"));
            }
            StoreNews::Health(Err(problem)) if !self.store_is_away => {
                let so = if self.has_plan {
                    "no fault is answered until it returns, so if its host had seats, training stands still"
                } else {
                    "this node waits for it; check --rdzv-backend, the endpoint, and for etcd http or https"
                };
                self.say(format!("{name} is away ({problem}); {so}"));
                self.store_is_away = true;
            }
            StoreNews::Health(Ok(())) if self.store_is_away => {
                self.say(format!("{name} is back"));
                self.store_is_away = false;
            }
            StoreNews::Health(_) => {}
        }
        self.post_ties();
    }

    fn post_ties(&self) {
        // The one that has led until the end still speaks for the job.
        if self.agent.outcome().is_none() {
            let (leads, has_leader) = (
                self.agent.is_leading() && !self.has_quit,
                self.agent.has_leader() && !self.has_quit,
            );
            self.host.status_cache.set_ties(Ties {
                leads,
                has_leader,
                store_is_away: self.store_is_away,
            });
        }
    }

    /// A wrong setting ends a node that is starting. One that trains waits for it to be put right.
    fn refuse(&mut self, problem: String) {
        if !self.has_plan {
            self.quit(&Error::WrongCall(problem));
        }
    }

    fn quit(&mut self, error: &Error) {
        if !std::mem::replace(&mut self.has_quit, true) {
            self.host.status_cache.hear(&refusal(error));
            let _ = self.to_runner.send(refusal(error));
        }
    }

    fn handle(&mut self, input: Input) {
        if !self.has_quit {
            self.agent.handle(input, self.clock.now());
        }
        self.post_ties();
        self.ledger.follow(self.has_quit || self.agent.follows_the_ledger());
        if let Some(Cluster { patience, .. }) = &self.cluster {
            let new = setup::tunnel_patience(&self.timeouts, self.agent.is_patient());
            patience.send_if_modified(|old| std::mem::replace(old, new) != new);
        }
        while let Some(output) = self.agent.poll() {
            self.operators.pass(output).into_iter().for_each(|output| self.carry_out(output));
        }
    }

    fn carry_out(&mut self, output: Output) {
        match (output, &mut self.cluster) {
            (Output::Write { expected, ledger }, _) => self.write(expected, ledger),
            (Output::Doubt, _) => self.ledger.doubt(),
            (Output::Read, _) => self.ledger.read(),
            (Output::ToRunner(FromAgent::Reply(number, reply)), _) => {
                self.operators.on_reply(number, reply)
            }
            (Output::ToRunner(message), _) => self.tell_runner(message),
            (Output::Dial(link, address), Some(cluster)) => cluster.links.dial(link, address),
            (Output::Send(link, message), Some(cluster)) => cluster.links.send(link, message),
            (Output::HangUp(link), Some(cluster)) => cluster.links.hang_up(link),
            (Output::Reboot(run, block), _) => self.reboot(run, block),
            (Output::Check, _) => self.check(),
            (Output::Pair(test), _) => self.test_with_peer(test),
            _ => {}
        }
    }

    /// A new plan is written only if it is a sound child of the one that the store holds.
    fn write(&mut self, expected: Option<Revision>, ledger: Ledger) {
        let parent = self.stored.1.as_deref();
        if let Some(plan) = ledger.plan().filter(|plan| Some(plan.id()) != parent.map(Plan::id)) {
            if let Err(flaw) = reknit_policies::check(parent, plan) {
                return self.quit(&Error::Failed(format!(
                    "the planner drew up a plan that must not be used: {flaw}"
                )));
            }
            tracing::debug!(epoch = plan.epoch.0, phase = "plan", "storing");
        }
        self.ledger.write(expected, ledger);
    }

    fn tell_runner(&mut self, message: FromAgent) {
        if message == FromAgent::Event(Event::Ended(Outcome::Succeeded))
            && let Some(Err(problem)) = self.note.take().as_ref().map(Note::write)
        {
            self.say(format!("this node cannot note that the job has succeeded: {problem}"));
        }
        (self.host.tell)(&message);
        self.host.status_cache.hear(&message);
        if let FromAgent::Plan(plan) = &message {
            let is_first = !std::mem::replace(&mut self.has_plan, true);
            if let Some(Cluster { plane, rebooter, .. }) = &self.cluster {
                plane.follow(Arc::clone(plan));
                rebooter.iter().filter(|_| is_first).for_each(|rebooter| rebooter.forget());
            }
        }
        let _ = self.to_runner.send(message);
    }

    async fn close(self) {
        let Self { ledger, cluster, host, has_plan, has_ended, .. } = self;
        drop(ledger);
        let Some(Cluster { links, server, rebooter, .. }) = cluster else { return };
        links.close().await;
        if has_ended && !has_plan {
            rebooter.iter().for_each(|rebooter| rebooter.forget());
        }
        if let Some(mut server) = server.filter(|_| has_ended && !host.stays)
            && tokio::time::timeout(FAREWELL, server.deserted()).await.is_ok()
        {
            let _ = std::fs::remove_file(&server.journal);
        }
    }
}
