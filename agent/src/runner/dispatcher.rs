//! Joins the protocol's runner to processes, sockets and the clock.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use reknit_protocol::runner::{Input, Output, Runner};
use reknit_protocol::{
    Action, Cause, Decision, Event, Exit, Fault, FromAgent, Notice, Order, Outcome, Register,
    Signal, ToAgent, ToRunner, ToWorker, WorkerId,
};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::agent_link::{self, News};
use super::inquest::Inquest;
use super::memory::Memories;
use super::output::Tail;
use super::process::Status;
use super::report::Report;
use super::stacks::{self, JobStacks};
use super::workers::{Change, Remains, Workers};
use super::{Job, Wake, Waker, shims, tree};
use crate::commands::sleep_until;
use crate::console::Console;
use crate::error::{Doing, Error, exit_code};
use crate::events::EventLog;

/// How long the traceback of a worker that has exited may take to come through its pipe.
const TRACEBACK_WAIT: Duration = Duration::from_millis(500);
/// How long the end of a job waits for the screen to take the workers' last output.
const OUTPUT_WAIT: Duration = Duration::from_secs(30);
/// How long after one worker has finished the others are first looked at. It doubles each time.
const FIRST_LOOK: Duration = Duration::from_secs(2);
const SLOWEST_LOOK: Duration = Duration::from_secs(15);

pub struct Dispatcher {
    job: Rc<Job>,
    console: Console,
    log: EventLog,
    waker: Waker,
    began: Instant,
    runner: Runner,
    workers: Workers,
    inquest: Inquest,
    memories: Memories,
    /// The workers that were started and have not ended, each with its shim's outbox.
    live: HashMap<WorkerId, Option<shims::Outbox>>,
    attempt: u32,
    agent: Option<mpsc::UnboundedSender<ToAgent>>,
    /// When the job ends for want of an agent.
    agent_deadline: Option<Instant>,
    agent_was_lost: bool,
    /// When to look whether workers wait for one that has finished, and the wait before that.
    next_look: Option<(Instant, Duration)>,
    /// The workers that were seen waiting to meet at the last look.
    waiting: Vec<u32>,
    /// The first fault since the job last made progress, and that worker's output.
    first_fault: Option<(Fault, Option<[Tail; 2]>)>,
    decision: Option<Decision>,
    /// Why the job ends, where no worker is to blame.
    complaint: Option<String>,
    /// When a signal asked for the job to stop.
    stopped: Option<Instant>,
    exit: Option<Outcome>,
}

impl Dispatcher {
    pub fn start(job: Rc<Job>, console: Console, waker: Waker) -> Result<Self, Error> {
        let log = EventLog::open(job.config.events.as_deref(), &job.name, &console)?;
        let workers = Workers::new(Rc::clone(&job), console.clone(), waker.clone())?;
        shims::listen(&job.token, waker.clone()).doing("listen for workers")?;
        match &job.config.agent {
            Some(socket) => agent_link::follow(socket.clone(), waker.clone()),
            None => agent_link::embed(waker.clone()).doing("start the agent")?,
        }
        Ok(Self {
            console,
            log,
            waker,
            began: Instant::now(),
            runner: Runner::new(job.node.clone(), job.config.shutdown_timeout),
            workers,
            inquest: Inquest::new(job.seats),
            memories: Memories::default(),
            live: HashMap::new(),
            attempt: 0,
            agent: None,
            agent_deadline: job
                .config
                .agent
                .as_ref()
                .map(|_| Instant::now() + job.config.agent_timeout),
            agent_was_lost: false,
            next_look: None,
            waiting: Vec::new(),
            first_fault: None,
            decision: None,
            complaint: None,
            stopped: None,
            exit: None,
            job,
        })
    }

    pub async fn run(mut self, mut wakes: mpsc::Receiver<Wake>) -> Result<u8, Error> {
        let started =
            json!({ "node": self.job.node, "seats": self.job.seats, "pid": std::process::id() });
        self.log.write("started", started);
        loop {
            let deadlines = [
                self.runner.deadline().map(|due| self.began + due),
                self.workers.deadline(),
                self.inquest.deadline(),
                self.agent_deadline,
                self.next_look.map(|(due, _)| due),
            ];
            tokio::select! {
                wake = wakes.recv() => match wake {
                    Some(Wake::KeeperDied) | None => {
                        return Err(Error::Failed("reknit run was killed, so its workers are ended too".into()));
                    }
                    Some(wake) => self.on_wake(wake),
                },
                () = sleep_until(deadlines.into_iter().flatten().min()) => self.on_tick(),
            }
            self.settle();
            if let Some(outcome) = self.exit.take() {
                if let (Some(stopped), None) = (self.stopped, &self.job.python) {
                    self.wait_for_wrapped(stopped, &mut wakes).await;
                }
                return Ok(self.finish(&outcome).await);
            }
        }
    }

    fn handle(&mut self, input: Input) {
        self.runner.handle(input, self.began.elapsed());
    }

    fn on_wake(&mut self, wake: Wake) {
        match wake {
            Wake::Signal(signal) if self.runner.outcome().is_none() => {
                let grace = self.job.config.shutdown_timeout;
                self.console.say(format!(
                    "got {signal}; passing it on, and the workers have {grace:?} to end"
                ));
                self.stopped = Some(Instant::now());
                self.end(Outcome::Stopped(signal));
            }
            // A second Ctrl-C means now. A scheduler's second signal is the workers' to handle.
            Wake::Signal(signal) => {
                let signal = if signal.0 == nix::libc::SIGINT { Signal::KILL } else { signal };
                self.live.keys().for_each(|&worker| self.workers.signal(worker, signal));
            }
            Wake::KeeperDied => {}
            Wake::Child => self.workers.reap_orphans(),
            Wake::Exited(worker) => self.workers.on_exited(worker),
            Wake::Drained(remains) => self.examine(remains),
            // Dropping the outbox hangs up on a second client that claims to be the same worker.
            Wake::Connected(worker, outbox) => {
                if let Some(slot @ None) = self.live.get_mut(&worker) {
                    *slot = Some(outbox);
                    self.handle(Input::Connected(worker));
                }
            }
            Wake::Message(worker, message) => self.handle(Input::Message(worker, message)),
            Wake::Agent(news) => self.on_agent(news),
            Wake::Template(news) => self.workers.on_template(news),
            Wake::Stacks { job, reply } if job.as_ref().is_none_or(|job| *job == self.job.name) => {
                let (job, node, subjects) =
                    (self.job.name.clone(), self.job.node.clone(), self.workers.subjects());
                tokio::spawn(async move {
                    reply.send(JobStacks { job, node, workers: stacks::take(subjects).await })
                });
            }
            Wake::Stacks { .. } => {}
            Wake::Lingerers(workers) => self.on_lingerers(&workers),
        }
    }

    fn on_tick(&mut self) {
        let now = Instant::now();
        if self.agent_deadline.take_if(|deadline| *deadline <= now).is_some() {
            let config = &self.job.config;
            let socket = config.agent.clone().unwrap_or_default();
            self.complain(format!(
                "no agent has answered at {} for {:?}; start `reknit agent` there, or raise --agent-timeout",
                socket.display(),
                config.agent_timeout
            ));
        }
        if let Some((_, wait)) = self.next_look.take_if(|(due, _)| *due <= now) {
            self.next_look = Some((now + wait, (wait * 2).min(SLOWEST_LOOK)));
            let (subjects, waker) = (self.workers.subjects(), self.waker.clone());
            tokio::spawn(
                async move { waker.wake(Wake::Lingerers(stacks::take(subjects).await)).await },
            );
        }
        self.workers.on_tick();
        self.handle(Input::Tick);
    }

    /// Ranks may finish far apart. But one that is still trying to meet the others, after one of
    /// them has exited, would wait out PyTorch's half hour.
    fn on_lingerers(&mut self, workers: &[stacks::WorkerStacks]) {
        let is_meeting = |frame: &stacks::Frame| {
            frame.function == "init_process_group" && frame.file.ends_with("distributed_c10d.py")
        };
        let waiting =
            workers.iter().filter(|w| w.threads.iter().flatten().take(1).flatten().any(is_meeting));
        let before =
            std::mem::replace(&mut self.waiting, waiting.map(|worker| worker.pid).collect());
        let stuck = self
            .waiting
            .iter()
            .find(|pid| before.contains(pid))
            .and_then(|&pid| self.workers.find(pid));
        if let Some(worker) = stuck {
            self.handle(Input::Message(worker, ToRunner::Notice(Notice::Failed(Cause::Abandoned))));
        }
    }

    fn on_agent(&mut self, news: News) {
        match news {
            News::Up(outbox) => {
                // The notices that wait to be sent are all part of the standing.
                self.settle();
                let Job { name, node, seats, config, .. } = &*self.job;
                let standing = self.runner.hand_over();
                let register = Register {
                    job: name.clone(),
                    node: node.clone(),
                    seats: *seats,
                    wishes: config.wishes,
                    standing,
                };
                if self.runner.outcome().is_none() {
                    let _ = outbox.send(ToAgent::Register(Box::new(register)));
                }
                (self.agent, self.agent_deadline) = (Some(outbox), None);
                if std::mem::take(&mut self.agent_was_lost) {
                    self.console.say("the agent is back");
                    self.log.write("agent_back", json!({}));
                }
            }
            News::Down => {
                self.agent = None;
                if self.runner.outcome().is_none() {
                    let timeout = self.job.config.agent_timeout;
                    self.console.say(format!(
                        "the agent is gone; the workers go on, and it has {timeout:?} to return"
                    ));
                    self.log.write("agent_lost", json!({}));
                    (self.agent_deadline, self.agent_was_lost) =
                        (Some(Instant::now() + timeout), true);
                }
            }
            News::Hopeless(problem) if self.agent_was_lost && self.job.config.agent.is_some() => {
                // A right agent may yet replace this one, so the workers get their full time.
                if self.complaint.replace(problem.clone()).is_none() {
                    self.console.say(problem);
                }
            }
            News::Hopeless(problem) if self.job.config.agent.is_some() => {
                self.end(Outcome::BadInput(problem))
            }
            News::Hopeless(problem) => self.complain(problem),
            News::Message(FromAgent::Refused(reason)) => {
                self.end(Outcome::BadInput(format!("the agent refuses: {reason}")))
            }
            News::Message(FromAgent::Plan(plan)) => self.handle(Input::Plan(plan)),
            News::Message(FromAgent::Order(order)) => self.handle(Input::Order(order)),
            News::Message(FromAgent::Event(event)) => self.on_event(event),
        }
    }

    fn on_event(&mut self, event: Event) {
        self.log.tell(&event);
        match event {
            Event::Fault { fault, .. } if self.first_fault.is_none() => {
                let worker = fault.holder.worker;
                let tails = self.inquest.case(worker).and_then(|case| case.remains.tails.clone());
                self.first_fault = Some((fault, tails.or_else(|| self.workers.tails(worker))));
            }
            Event::Decision { decision, .. } if decision.action == Action::Stop => {
                self.decision = Some(decision)
            }
            Event::Decision { decision, .. } if decision.action == Action::Restart => {
                self.first_fault = None
            }
            Event::Recovered { .. } | Event::Joined { .. } | Event::LoopClosed => {
                self.first_fault = None
            }
            _ => {}
        }
    }

    /// Ends the job on the runner's own account.
    fn end(&mut self, outcome: Outcome) {
        self.tell_agent(ToAgent::Ended(outcome.clone()));
        self.handle(Input::Order(Order::End(outcome)));
    }

    fn complain(&mut self, complaint: String) {
        if self.runner.outcome().is_none() {
            self.complaint = Some(complaint);
            self.end(Outcome::Failed);
        }
    }

    fn tell_agent(&self, message: ToAgent) {
        if let Some(agent) = &self.agent {
            let _ = agent.send(message);
        }
    }

    fn tell_worker(&self, worker: WorkerId, message: ToWorker, fd: Option<std::os::fd::OwnedFd>) {
        if let Some(Some(outbox)) = self.live.get(&worker) {
            let _ = outbox.send((message, fd));
        }
    }

    /// Passes work between the parts until none has any left.
    fn settle(&mut self) {
        loop {
            if let Some(output) = self.runner.poll() {
                self.carry_out(output);
            } else if let Some(change) = self.workers.poll() {
                self.on_change(change);
            } else if let Some((worker, exit)) = self.inquest.poll() {
                if exit == Exit::Success && self.next_look.is_none() {
                    self.next_look = Some((Instant::now() + FIRST_LOOK, FIRST_LOOK));
                }
                self.handle(Input::Exited(worker, exit));
            } else if self.agent.is_none()
                && self.runner.outcome().is_none()
                && self.runner.has_finished()
            {
                self.end(Outcome::Succeeded);
            } else {
                return;
            }
        }
    }

    fn carry_out(&mut self, output: Output) {
        match output {
            Output::Launch(launch) => {
                if std::mem::replace(&mut self.attempt, launch.attempt) != launch.attempt {
                    self.inquest.reset();
                    self.next_look = None;
                }
                self.live.insert(launch.holder.worker, None);
                self.workers.launch(launch);
            }
            Output::Signal(worker, signal) => self.workers.signal(worker, signal),
            Output::ToWorker(worker, message) => self.tell_worker(worker, message, None),
            Output::ToLeader(worker, notice) => self.tell_agent(ToAgent::Notice(worker, notice)),
            Output::GiveMemory { worker, epoch, name, members } => {
                match self.memories.give(epoch, name, members) {
                    Ok(memory) => self.tell_worker(worker, ToWorker::Memory(Ok(())), Some(memory)),
                    Err(reason) => self.tell_worker(worker, ToWorker::Memory(Err(reason)), None),
                }
            }
            Output::DropMemory => self.memories.clear(),
            Output::Exit(outcome) => self.exit = Some(outcome),
        }
    }

    fn on_change(&mut self, change: Change) {
        match change {
            Change::Started { worker, pid, warm, has_job } => {
                for notice in has_job
                    .then_some(Notice::HasJob)
                    .into_iter()
                    .chain([Notice::Started { pid, warm }])
                {
                    self.handle(Input::Message(worker, ToRunner::Notice(notice)));
                }
            }
            Change::Refused(message) => self.end(Outcome::BadInput(message)),
            // Only an exit code calls for a traceback, so a kill is never kept waiting.
            Change::Ended(
                remains @ Remains { status: Status::Code(1..), signalled: false, .. },
            ) => {
                let waker = self.waker.clone();
                tokio::spawn(async move {
                    if let Some([_, stderr]) = remains.tails.clone() {
                        let _ = tokio::time::timeout(TRACEBACK_WAIT, stderr.ended()).await;
                    }
                    waker.wake(Wake::Drained(remains)).await;
                });
            }
            Change::Ended(remains) => self.examine(remains),
        }
    }

    fn examine(&mut self, remains: Remains) {
        self.live.remove(&remains.holder.worker);
        self.inquest.examine(remains, !self.live.is_empty());
    }

    async fn output_ended(&self) {
        let tails = self.inquest.cases().flat_map(|case| case.remains.tails.clone()).flatten();
        tails.map(Tail::ended).collect::<tokio::task::JoinSet<()>>().join_all().await;
    }

    /// Gives the rest of the grace period to trainers whose shell script has died of the signal.
    async fn wait_for_wrapped(&self, stopped: Instant, wakes: &mut mpsc::Receiver<Wake>) {
        let impatient = async {
            while !matches!(
                wakes.recv().await,
                None | Some(Wake::KeeperDied | Wake::Signal(Signal(nix::libc::SIGINT)))
            ) {}
        };
        tokio::select! {
            () = self.output_ended() => {}
            () = tokio::time::sleep_until(stopped + self.job.config.shutdown_timeout) => {}
            () = impatient => {}
        }
    }

    /// Has the last word, after all of the workers' output.
    async fn finish(mut self, outcome: &Outcome) -> u8 {
        tree::kill_all(&[], tree::IN_PASSING);
        let _ = tokio::time::timeout(OUTPUT_WAIT, self.output_ended()).await;

        let blamed = self
            .first_fault
            .take()
            .filter(|_| *outcome == Outcome::Failed && self.decision.is_some());
        let root = blamed.as_ref().map(|(first, _)| self.inquest.root_cause(first));
        self.log.ended(outcome, root.as_ref());
        if let (Some(root), Some((_, tails))) = (&root, blamed) {
            let tails = self
                .inquest
                .case(root.holder.worker)
                .map_or(tails, |case| case.remains.tails.clone());
            let (decision, logs) = (self.decision.as_ref(), self.workers.logs.kept());
            self.console
                .write(Report { root, tails, decision, inquest: &self.inquest, logs }.render());
        }
        match (outcome, &self.complaint) {
            (Outcome::BadInput(message), _) => self.console.write(format!("error: {message}")),
            (Outcome::Failed, Some(message)) if root.is_none() => {
                self.console.write(format!("error: {message}"))
            }
            (Outcome::Stopped(signal), _) => {
                self.console.say(format!("the job was stopped by {signal}"))
            }
            _ => {}
        }
        exit_code(outcome)
    }
}
