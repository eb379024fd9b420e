//! Joins the protocol's runner to processes, sockets and the clock.

mod agent;
mod ending;
mod hangs;
mod remaining_workers;
mod signals;
mod strikes;

use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::Duration;

use reknit_base::console::Console;
use reknit_base::error::{Doing, Error};
use reknit_base::runtime::sleep_until;
use reknit_comm::Clock;
use reknit_events::Entry;
use reknit_events::EventLog;
use reknit_protocol::runner::{Input, Launch, Output, Runner};
use reknit_protocol::{
    Decision, Event, Exit, Fault, News, Notice, Outcome, Signal, Start, ToAgent, ToRunner,
    ToWorker, WorkerId,
};
use tokio::sync::mpsc;
use tokio::time::Instant;

use self::hangs::Watch;
use self::strikes::Holds;
use super::exit_classifier::{ExitClassifier, last_words};
use super::memory::Memories;
use super::output::Tail;
use super::process::Status;
use super::snapshots::Snapshots;
use super::stacks::{self, JobStacks};
use super::watch::Watched;
use super::workers::{Change, WorkerExit, Workers};
use super::{Job, Wake, Waker, agent_link, shims};

/// How long the traceback of a worker that has exited may take to come through its pipe.
const TRACEBACK_WAIT: Duration = Duration::from_millis(500);

pub struct Dispatcher {
    job: Rc<Job>,
    console: Console,
    log: EventLog,
    waker: Waker,
    clock: Clock,
    watch: Watch,
    holds: Holds,
    runner: Runner,
    workers: Workers,
    exit_classifier: ExitClassifier,
    memories: Memories,
    snapshots: Snapshots,
    /// The workers that were started and have not ended, each with its shim's connection.
    live: HashMap<WorkerId, Option<shims::Connection>>,
    framer: shims::Framer,
    attempt: Option<Start>,
    tunnels: agent_link::Tunnels,
    agent: Option<mpsc::UnboundedSender<ToAgent>>,
    /// When the job ends for want of an agent.
    agent_deadline: Option<Instant>,
    agent_was_lost: bool,
    /// The present agent is ready for news.
    is_introduced: bool,
    /// When to look whether workers wait for one that has finished, and the wait before that.
    next_look: Option<(Instant, Duration)>,
    /// The workers that were seen waiting to meet at the last look.
    waiting: Vec<u32>,
    /// The first fault since the job last made progress, and that worker's output.
    first_fault: Option<(Fault, Option<[Tail; 2]>)>,
    decision: Option<Decision>,
    /// Why the job ends, where no worker is to blame.
    complaint: Option<String>,
    /// The signal that asked this node to leave, and when it does so unbidden.
    drain: Option<(Signal, Instant)>,
    /// The agent has begun the drain, so the SIGTERM that follows is no second signal.
    expects_sigterm: bool,
    /// The leader has said that the job is over, on all nodes.
    job_has_ended: bool,
    /// The agent or the leader has turned this node away, which says nothing of the job.
    is_refused: bool,
    /// When the workers were signalled to stop.
    stopped: Option<Instant>,
    exit: Option<Outcome>,
}

impl Dispatcher {
    pub fn start(
        job: Rc<Job>,
        console: Console,
        waker: Waker,
    ) -> Result<(Self, agent_link::Done), Error> {
        let log = EventLog::open(job.config.events.as_ref(), job.name(), &console)?;
        let workers = Workers::new(Rc::clone(&job), console.clone(), waker.clone())?;
        shims::listen(&job.token, waker.clone()).doing("listen for workers")?;
        let (tunnels, done) =
            agent_link::start(&job, console.clone(), waker.clone()).doing("start the agent")?;
        let dispatcher = Self {
            console,
            log,
            waker,
            clock: Clock::default(),
            watch: Watch::new(job.config.hang_timeout),
            holds: Holds::default(),
            runner: Runner::new(job.node(), job.config.shutdown_timeout),
            workers,
            exit_classifier: ExitClassifier::new(job.seats),
            memories: Memories::default(),
            snapshots: Snapshots::default(),
            live: HashMap::new(),
            framer: shims::Framer::default(),
            attempt: None,
            tunnels,
            agent: None,
            agent_deadline: job
                .config
                .agent
                .as_ref()
                .map(|_| Instant::now() + job.config.agent_timeout),
            agent_was_lost: false,
            is_introduced: false,
            next_look: None,
            waiting: Vec::new(),
            first_fault: None,
            decision: None,
            complaint: None,
            drain: None,
            expects_sigterm: false,
            job_has_ended: false,
            is_refused: false,
            stopped: None,
            exit: None,
            job,
        };
        Ok((dispatcher, done))
    }

    pub async fn run(mut self, wakes: &mut mpsc::Receiver<Wake>) -> Result<u8, Error> {
        let (node, seats) = (self.job.node().clone(), self.job.seats);
        self.log.write(Entry::Started { node, seats, pid: std::process::id() });
        loop {
            let due = self.runner.deadline().unwrap_or(Duration::MAX).min(self.watch.deadline());
            let deadlines = [
                Some(Instant::now() + self.clock.nap(due)),
                self.workers.deadline(),
                self.exit_classifier.deadline(),
                self.agent_deadline,
                self.drain_deadline(),
                self.holds.deadline(),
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
                    self.wait_for_wrapped(stopped, wakes).await;
                }
                return Ok(self.finish(outcome).await);
            }
        }
    }

    fn handle(&mut self, input: Input) {
        self.runner.handle(input, self.clock.now());
        if matches!(self.runner.outcome(), Some(Outcome::Stopped(_))) {
            self.stopped.get_or_insert_with(Instant::now);
        }
    }

    fn on_wake(&mut self, wake: Wake) {
        match wake {
            Wake::Signal(Signal::TERM) if self.expects_sigterm => self.expects_sigterm = false,
            Wake::Echo(_) if self.drain.is_some() => {}
            Wake::Signal(signal) | Wake::Echo(signal) => self.on_signal(signal),
            Wake::KeeperDied => {}
            Wake::Child => self.workers.reap_orphans(),
            Wake::Tripped(worker) => self.workers.on_tripped(worker),
            Wake::Exited(worker) => self.workers.on_exited(worker),
            Wake::Drained(worker_exit) => self.examine(worker_exit),
            // A second client that claims to be the same worker is hung up on.
            Wake::Connected(worker, connection) => {
                if let Some(slot @ None) = self.live.get_mut(&worker) {
                    *slot = Some(connection);
                    self.handle(Input::Connected(worker));
                }
            }
            Wake::Message(worker, message) => self.on_message(worker, message),
            Wake::Agent(news) => self.on_agent(news),
            Wake::Template(news) => self.workers.on_template(news),
            Wake::Stacks { job, reply }
                if job.as_ref().is_none_or(|job| job == self.job.name()) =>
            {
                let (job, node, subjects) =
                    (self.job.name().to_owned(), self.job.node(), self.workers.subjects());
                tokio::spawn(async move {
                    reply.send(JobStacks { job, node, workers: stacks::take(subjects).await })
                });
            }
            Wake::Stacks { .. } => {}
            Wake::RemainingWorkers(workers) => self.on_remaining_workers(&workers),
            Wake::ProgressPage { worker, pid, outbox } => {
                let waker = self.waker.clone();
                let tripped = move || drop(waker.0.blocking_send(Wake::Tripped(worker)));
                let memory = self
                    .watch
                    .workers
                    .get_mut(&worker)
                    .and_then(|watched| watched.open_progress_page(pid, tripped).ok());
                let _ = outbox.send((self.framer.frame(&ToWorker::Memory(Ok(()))), memory));
            }
            Wake::Stack { worker, hang_verdict, frames } => {
                self.on_stack(worker, hang_verdict, frames)
            }
        }
    }

    fn on_message(&mut self, worker: WorkerId, message: ToRunner) {
        if matches!(message, ToRunner::Notice(Notice::Failed(_))) {
            self.tell_last_words(worker, self.workers.tails(worker));
        } else if message == ToRunner::Notice(Notice::HasJob) {
            (self.watch.has_job, self.watch.job_is_a_guess) = (true, false);
        }
        self.handle(Input::Message(worker, message));
    }

    fn tell_last_words(&mut self, worker: WorkerId, tails: Option<[Tail; 2]>) {
        if let Some(words) = tails.as_ref().map(last_words).filter(|words| !words.is_empty()) {
            self.handle(Input::Message(worker, ToRunner::Notice(Notice::LastWords(words))));
        }
    }

    fn on_tick(&mut self) {
        let now = Instant::now();
        self.check_agent(now);
        self.check_drain(now);
        self.beat_slowdowns(now);
        self.look_at_remaining_workers(now);
        self.look_at_workers();
        self.workers.on_tick();
        self.handle(Input::Tick);
    }

    fn tell_worker(
        &mut self,
        worker: WorkerId,
        message: ToWorker,
        fd: Option<std::os::fd::OwnedFd>,
    ) {
        if let Some(Some(connection)) = self.live.get(&worker) {
            let _ = connection.outbox.send((self.framer.frame(&message), fd));
        }
    }

    fn hand_over(&mut self, worker: WorkerId, fd: Result<std::os::fd::OwnedFd, String>) {
        match fd {
            Ok(fd) => self.tell_worker(worker, ToWorker::Memory(Ok(())), Some(fd)),
            Err(reason) => self.tell_worker(worker, ToWorker::Memory(Err(reason)), None),
        }
    }

    /// Passes work between the parts until none has any left.
    fn settle(&mut self) {
        loop {
            if let Some(output) = self.runner.poll() {
                self.carry_out(output);
            } else if let Some(change) = self.workers.poll() {
                self.on_change(change);
            } else if let Some((worker, exit)) = self.exit_classifier.poll() {
                if exit == Exit::Success {
                    self.expect_remaining_workers();
                } else {
                    self.tell_last_words(
                        worker,
                        self.exit_classifier
                            .case(worker)
                            .and_then(|case| case.worker_exit.tails.clone()),
                    );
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
                if self
                    .attempt
                    .replace(launch.start)
                    .is_some_and(|last| !last.is_same_attempt(launch.start))
                {
                    self.exit_classifier.reset();
                    self.next_look = None;
                }
                self.live.insert(launch.holder.worker, None);
                self.workers.launch(launch);
            }
            Output::Signal(worker, signal) => self.workers.signal(worker, signal),
            Output::Overdue => self.console.warn(
                "SIGKILL ends the workers that are left; if they were saving, give a longer --shutdown-timeout",
            ),
            Output::ToWorker(worker, message) => self.tell_worker(worker, message, None),
            Output::ToLeader(worker, notice) => self.tell_leader(News::Notice(worker, notice)),
            Output::GiveMemory { worker, epoch, name, members } => {
                let memory = self.memories.give(epoch, name, members);
                self.hand_over(worker, memory);
            }
            Output::GivePipe { worker, epoch, name } => {
                let end = self.memories.give_pipe(epoch, name);
                self.hand_over(worker, end);
            }
            Output::GiveSlot(worker, seat, slot) => {
                let memory = self.snapshots.give(seat, slot);
                self.hand_over(worker, memory);
            }
            Output::DropSnapshots => self.snapshots.clear(),
            Output::GiveTunnel(worker, tunnel) => {
                let end = UnixStream::pair().map(|(workers, agents)| {
                    let _ = self.tunnels.send((tunnel, agents.into()));
                    workers.into()
                });
                self.hand_over(worker, end.map_err(|error| error.to_string()));
            }
            Output::Examine(hang_verdict) => self.on_hang_verdict(hang_verdict),
            Output::Remark(remark) => self.log.tell(&Event::Remarked(remark)),
            Output::Saved => self.tell_leader(News::Saved),
            Output::Meet(store_address) => self.workers.meet(store_address),
            Output::DropMemory => self.memories.clear(),
            Output::Exit(outcome) => {
                if self.drain.is_some() {
                    self.tell_leader(News::Ended(outcome.clone()));
                }
                self.exit = Some(outcome);
            }
        }
    }

    fn on_change(&mut self, change: Change) {
        if let Change::Ended(worker_exit) = &change {
            self.check_for_a_job();
            let worker = worker_exit.holder.worker;
            if let Some(watched) = self.watch.workers.remove(&worker) {
                self.handle(Input::LastCommit(worker, watched.committed()));
            }
        }
        match change {
            Change::Started { launch: Launch { holder, joiner, .. }, pid, warm, has_job } => {
                let worker = holder.worker;
                self.watch.workers.insert(worker, Watched::new(pid, self.workers.tails(worker)));
                (self.watch.has_job, self.watch.job_is_a_guess) = (has_job, has_job && !joiner);
                self.log.tell(&Event::WorkerStarted { holder, pid, warm, joiner });
                for notice in has_job
                    .then_some(Notice::HasJob)
                    .into_iter()
                    .chain([Notice::Started { pid, warm }])
                {
                    self.handle(Input::Message(worker, ToRunner::Notice(notice)));
                }
            }
            Change::Hosting(worker, store_address) => {
                self.handle(Input::Message(
                    worker,
                    ToRunner::Notice(Notice::Hosting(store_address)),
                ));
            }
            Change::Refused(message) => self.end(Outcome::BadInput(message)),
            Change::Ended(worker_exit) => self.drain_worker(worker_exit),
        }
    }

    /// An exit may overtake what the worker has sent and written before it.
    fn drain_worker(&self, worker_exit: WorkerExit) {
        let connection = self.live.get(&worker_exit.holder.worker).and_then(Option::as_ref);
        let (messages, waker) = (connection.map(shims::Connection::drained), self.waker.clone());
        // Only an exit code or a crash has last words, so a kill never waits for its output.
        let has_last_words = !worker_exit.signalled
            && matches!(worker_exit.status, Status::Code(1..) | Status::Signal(Signal(4..=8 | 11)));
        tokio::spawn(async move {
            if let Some(messages) = messages {
                messages.await;
            }
            if let Some([_, stderr]) = worker_exit.tails.clone().filter(|_| has_last_words) {
                let _ = tokio::time::timeout(TRACEBACK_WAIT, stderr.ended()).await;
            }
            waker.wake(Wake::Drained(worker_exit)).await;
        });
    }

    fn examine(&mut self, worker_exit: WorkerExit) {
        self.live.remove(&worker_exit.holder.worker);
        self.exit_classifier
            .examine(worker_exit, !self.live.is_empty() || self.job.host().is_some());
    }
}
