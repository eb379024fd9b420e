//! What an agent has seen of its job, for all who look: operators, HTTP, webhooks and Kubernetes.
//!
//! The agent's session writes here and never waits for a reader.

mod metrics;
mod status;

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use reknit_protocol::{
    Action, Event, Fault, FromAgent, News, NodeId, Notice, Order, Outcome, Pace, Plan, Progress,
    Reply, Request, WorkerId,
};
use serde::{Deserialize, Serialize};
use tokio::sync::{broadcast, mpsc, oneshot, watch};

pub use self::metrics::Metrics;
pub use self::status::Status;
use reknit_events::{Entry, Identities, Record};
use reknit_network::peers::Trust;

/// How many events are kept for `reknit events`, and how many bytes of them.
const MAX_RECENT: (usize, usize) = (1000, 8 << 20);
/// How long the leader may take over a reply.
const REPLY_WAIT: Duration = Duration::from_secs(3);

/// One event, for people and as it would stand in the log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Told {
    /// Equal on all nodes.
    pub id: u64,
    /// When it was handed out.
    pub age: Duration,
    /// Its name in the log.
    pub kind: String,
    pub line: Option<String>,
    pub json: String,
}

impl Told {
    pub fn record(&self) -> Record {
        serde_json::from_str(&self.json).unwrap_or_default()
    }

    pub fn entry(&self) -> Entry {
        self.record().entry
    }
}

/// What others want of the agent's session.
pub enum Petition {
    Ask(Request, oneshot::Sender<Reply>),
    ToRunner(FromAgent),
    ToLeader(News),
    /// A drill's health issue is over. Any real one still counts.
    Reexamine,
}

/// The way to the session, and what a drill must know of it.
#[derive(Clone)]
pub struct Reach {
    pub petitions: mpsc::UnboundedSender<Petition>,
    /// For a job of several nodes. The number counts the partitions that drills are holding.
    pub network: Option<(Trust, watch::Sender<u32>)>,
    pub is_standalone: bool,
    pub hosts_store: bool,
    pub can_reboot: bool,
    pub refuses_drills: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Ties {
    pub leads: bool,
    pub has_leader: bool,
    pub store_is_away: bool,
}

pub struct Job {
    pub name: String,
    pub node: NodeId,
    pub plan: Option<Arc<Plan>>,
    pub ties: Ties,
    began: SystemTime,
    /// None until the agent has found the store.
    pub reach: Option<Reach>,
    paces: BTreeMap<WorkerId, (Instant, Pace)>,
    recent: VecDeque<(Instant, Rc<Told>)>,
    recent_bytes: usize,
    feed: broadcast::Sender<Rc<Told>>,
    identities: Identities,
    /// The first since the job last made progress.
    first_fault: Option<Fault>,
    was_stopped: bool,
    progress: Option<Progress>,
    /// The newest checkpoint's step, and when this node heard that it was saved or resumed from.
    checkpoint: Option<(u64, Instant)>,
    /// How it has ended for this node.
    outcome: Option<Outcome>,
}

/// Hears each event with its record, and must not block.
type Listener = Box<dyn Fn(&Job, &Told, &Record)>;

/// While one is held, the agent has something left to send.
pub type Unsent = watch::Receiver<()>;

#[derive(Default)]
pub struct StatusCache {
    job: RefCell<Option<Job>>,
    listeners: RefCell<Vec<Listener>>,
    /// Why this node is to leave any job.
    leaving: RefCell<Option<String>>,
    /// The newest job that has succeeded or was stopped, and when.
    finished: RefCell<Option<(String, SystemTime)>>,
    pub unsent: watch::Sender<()>,
    pub metrics: Metrics,
}

impl StatusCache {
    pub fn listen(&self, listener: impl Fn(&Job, &Told, &Record) + 'static) {
        self.listeners.borrow_mut().push(Box::new(listener));
    }

    pub fn with<T>(&self, look: impl FnOnce(&Job) -> T) -> Option<T> {
        self.job.borrow().as_ref().map(look)
    }

    pub fn reach(&self) -> Option<Reach> {
        self.with(|job| job.reach.clone())?
    }

    fn change(&self, change: impl FnOnce(&mut Job)) {
        self.job.borrow_mut().as_mut().map(change);
    }

    pub fn begin(&self, name: String, node: NodeId, plan: Option<Arc<Plan>>) {
        self.job.replace(Some(Job {
            name,
            node,
            plan,
            ties: Ties::default(),
            began: SystemTime::now(),
            reach: None,
            paces: BTreeMap::new(),
            recent: VecDeque::new(),
            recent_bytes: 0,
            feed: broadcast::Sender::new(MAX_RECENT.0),
            identities: Identities::default(),
            first_fault: None,
            was_stopped: false,
            progress: None,
            checkpoint: None,
            outcome: None,
        }));
    }

    pub fn attach(&self, node: NodeId, reach: Reach) {
        self.change(|job| (job.node, job.reach) = (node, Some(reach)));
        self.leaving.take().into_iter().for_each(|reason| self.leave(reason));
    }

    /// Has the runner drain this node, now or once there is one.
    pub fn leave(&self, reason: String) {
        if let Some(reach) = self.reach() {
            let _ = reach.petitions.send(Petition::ToRunner(FromAgent::Leave(reason.clone())));
        }
        self.leaving.replace(Some(reason));
    }

    pub fn set_ties(&self, ties: Ties) {
        self.change(|job| job.ties = ties);
    }

    pub fn hear_runner(&self, news: &News) {
        match news {
            &News::Notice(worker, Notice::Pace(pace)) => self.change(|job| {
                job.paces.insert(worker, (Instant::now(), pace));
            }),
            News::Ended(outcome) => self.change(|job| job.outcome = Some(outcome.clone())),
            News::OutOfMemory => self.change(|job| {
                let problem = "the runner was killed by the kernel for lack of memory";
                job.outcome = Some(Outcome::CannotGoOn(problem.into()));
            }),
            _ => {}
        }
    }

    /// For all that goes to the runner.
    pub fn hear(&self, message: &FromAgent) {
        if let FromAgent::Event(Event::Ended(Outcome::Stopped(_)))
        | FromAgent::Order(Order::End(Outcome::Succeeded)) = message
        {
            self.finished.replace(self.with(|job| (job.name.clone(), SystemTime::now())));
        }
        match message {
            FromAgent::Plan(plan) => self.tell(&Event::Plan(Arc::clone(plan))),
            FromAgent::Event(event) => self.tell(event),
            FromAgent::Order(Order::End(outcome)) => {
                self.change(|job| _ = job.outcome.get_or_insert_with(|| outcome.clone()))
            }
            FromAgent::Refused(reason) => {
                self.change(|job| job.outcome = Some(Outcome::BadInput(reason.clone())))
            }
            _ => {}
        }
    }

    fn tell(&self, event: &Event) {
        self.change(|job| {
            job.learn(event);
            let (entry, line) = match (event, Entry::of(event)) {
                (_, Some(entry)) => (entry, reknit_events::line(event)),
                (Event::Ended(outcome), None) => {
                    let (root, progress) = (job.root_cause(outcome), job.progress.as_ref());
                    (
                        Entry::of_end(outcome, root, job.was_stopped, progress),
                        Some(job.last_word(outcome)),
                    )
                }
                _ => return,
            };
            let record = Record::now(&job.name, entry);
            let json = record.to_json();
            let id = job.identities.of(&record, &json);
            let (kind, json) =
                (json["event"].as_str().unwrap_or_default().into(), json.to_string());
            let told = Rc::new(Told { id, age: Duration::ZERO, kind, line, json });
            self.metrics.count(&record.entry);
            self.listeners.borrow().iter().for_each(|listener| listener(job, &told, &record));
            job.remember(told);
        });
    }

    /// Gives how the job has ended for this node, if anyone has said, and that in words.
    pub fn end(&self) -> (Option<Outcome>, String) {
        let job = self.job.take();
        let told = job.and_then(|job| Some((job.last_word(job.outcome.as_ref()?), job.outcome)));
        let (words, outcome) = told.unwrap_or(("the runner has gone without a word".into(), None));
        (outcome, words)
    }

    pub fn has_finished(&self) -> bool {
        self.finished.borrow().is_some()
    }

    /// None if no leader answers.
    pub async fn ask(&self, request: Request) -> Option<Reply> {
        let (reply, answer) = oneshot::channel();
        self.reach()?.petitions.send(Petition::Ask(request, reply)).ok()?;
        tokio::time::timeout(REPLY_WAIT, answer).await.ok()?.ok()
    }

    /// The events so far, and those to come.
    pub fn follow(&self) -> Option<(Vec<Told>, broadcast::Receiver<Rc<Told>>)> {
        self.with(|job| (job.recent().collect(), job.feed.subscribe()))
    }
}

impl Job {
    fn recent(&self) -> impl DoubleEndedIterator<Item = Told> {
        self.recent.iter().map(|(at, told)| Told { age: at.elapsed(), ..Told::clone(told) })
    }

    fn learn(&mut self, event: &Event) {
        match event {
            Event::Plan(plan) => {
                self.paces.retain(|&worker, _| plan.holder(worker).is_some());
                self.plan = Some(Arc::clone(plan));
            }
            Event::Fault { fault, .. } if self.first_fault.is_none() => {
                self.first_fault = Some(fault.clone())
            }
            Event::Decision { decision, .. } if decision.action == Action::Restart => {
                self.first_fault = None
            }
            Event::Recovered { .. } | Event::Joined { .. } | Event::LoopClosed => {
                self.first_fault = None
            }
            Event::Progress(progress) => {
                let known = self.checkpoint.filter(|&(step, _)| Some(step) == progress.on_disk());
                self.checkpoint = known.or(progress.on_disk().map(|step| (step, Instant::now())));
                self.progress = Some(progress.clone());
            }
            Event::StopAsked(_) => self.was_stopped = true,
            _ => {}
        }
    }

    fn remember(&mut self, told: Rc<Told>) {
        let _ = self.feed.send(Rc::clone(&told));
        while (self.recent.len() >= MAX_RECENT.0 || self.recent_bytes > MAX_RECENT.1)
            && let Some((_, oldest)) = self.recent.pop_front()
        {
            self.recent_bytes -= oldest.json.len();
        }
        self.recent_bytes += told.json.len();
        self.recent.push_back((Instant::now(), told));
    }

    fn root_cause(&self, outcome: &Outcome) -> Option<&Fault> {
        self.first_fault.as_ref().filter(|_| *outcome == Outcome::Failed)
    }

    fn last_word(&self, outcome: &Outcome) -> String {
        match (outcome, self.root_cause(outcome)) {
            (Outcome::Succeeded, _) => "the job has succeeded".into(),
            (Outcome::Failed, Some(root)) => {
                format!("the job has failed: {} {}", reknit_events::who(root), root.cause)
            }
            (Outcome::Failed, None) => "the job has failed".into(),
            (Outcome::BadInput(why) | Outcome::CannotGoOn(why), _) => {
                format!("the job cannot go on here: {why}")
            }
            (Outcome::Stopped(_), _) if self.was_stopped => "the job was stopped on request".into(),
            (Outcome::Stopped(signal), _) => {
                format!("the job was stopped on this node by {signal}")
            }
        }
    }
}
