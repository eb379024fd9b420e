//! Keeps the workers' processes until they end.

mod starting;

use std::collections::{BTreeMap, VecDeque};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use reknit_base::console::Console;
use reknit_base::error::{Doing, Error};
use reknit_protocol::runner::Launch;
use reknit_protocol::{Holder, Signal, Start, StoreAddress, WorkerId};
use tokio::time::Instant;

use self::starting::Mode;
use super::logs::LogFolder;
use super::output::Tail;
use super::process::{self, Process, Status};
use super::stacks::Subject;
use super::store_address::StoreAddresss;
use super::{Job, Waker, environment, template};

/// How long new workers wait for a killed one to be gone. It may be stuck in a driver for good.
const DYING_WAIT: Duration = Duration::from_secs(30);

/// What is left of a worker that has ended.
#[derive(Clone)]
pub struct WorkerExit {
    pub holder: Holder,
    pub pid: Option<u32>,
    pub status: Status,
    /// The runner signalled it, so its end says nothing about it.
    pub signalled: bool,
    /// Standard output and standard error; none until it is asked to start.
    pub tails: Option<[Tail; 2]>,
}

pub enum Change {
    Started {
        launch: Launch,
        pid: u32,
        warm: bool,
        has_job: bool,
    },
    /// The holder of seat 0 is starting, and the others can meet it there.
    Hosting(WorkerId, StoreAddress),
    Ended(WorkerExit),
    /// The job cannot run, for this reason.
    Refused(String),
}

struct Worker {
    launch: Launch,
    /// None until it is started, or until the template has said what it forked.
    process: Option<Process>,
    tails: Option<[Tail; 2]>,
    signal: Option<Signal>,
    stack_turn: Arc<tokio::sync::Mutex<()>>,
}

impl Worker {
    fn ended(self, pid: Option<u32>, status: Status) -> Change {
        let (holder, signalled) = (self.launch.holder, self.signal.is_some());
        Change::Ended(WorkerExit { holder, pid, status, signalled, tails: self.tails })
    }
}

pub struct Workers {
    job: Rc<Job>,
    pub logs: LogFolder,
    console: Console,
    waker: Waker,
    mode: Mode,
    has_job: bool,
    workers: BTreeMap<WorkerId, Worker>,
    /// Killed and reported, but their memory, ports and devices are not free for a new one yet.
    dying: BTreeMap<WorkerId, Process>,
    /// Until when that holds new ones back.
    held_until: Option<Instant>,
    queued: VecDeque<WorkerId>,
    forking: Vec<(WorkerId, Instant)>,
    /// Of the newest worker that was started.
    attempt: Option<Start>,
    store_addresss: StoreAddresss,
    /// The network interface that leads to the other nodes.
    pub interface: Option<String>,
    changes: VecDeque<Change>,
}

impl Workers {
    pub fn new(job: Rc<Job>, console: Console, waker: Waker) -> Result<Self, Error> {
        if let Some(devices) =
            environment::visible_devices().filter(|_| job.config.virtual_local_rank)
            && devices.len() < job.seats as usize
        {
            let (seats, devices) = (job.seats, devices.len());
            return Err(Error::WrongCall(format!(
                "--virtual-local-rank: {seats} workers need more than {devices} visible devices"
            )));
        }
        let store_addresss =
            StoreAddresss::new(&job).map_err(|error| Error::WrongCall(error.to_string()))?;
        let scratch = job.scratch();
        std::fs::DirBuilder::new()
            .mode(0o700)
            .create(&scratch)
            .and_then(|()| template::write_sources(&scratch))
            .doing(format!("write to {} (TMPDIR chooses the place)", scratch.display()))?;
        let mut workers = Self {
            logs: LogFolder::create(&job, &console)?,
            job,
            console,
            waker,
            mode: Mode::Unknown,
            has_job: false,
            workers: BTreeMap::new(),
            dying: BTreeMap::new(),
            held_until: None,
            queued: VecDeque::new(),
            forking: Vec::new(),
            attempt: None,
            store_addresss,
            interface: None,
            changes: VecDeque::new(),
        };
        workers.start_template();
        Ok(workers)
    }

    pub fn poll(&mut self) -> Option<Change> {
        self.changes.pop_front()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.template_deadline().into_iter().chain(self.held_until).min()
    }

    pub fn on_tick(&mut self) {
        if self.template_deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            self.on_template(template::TemplateMessage::Gone);
        }
        if self.held_until.take_if(|until| *until <= Instant::now()).is_some() {
            self.console.say("a killed worker is still not gone, so new ones start beside it");
            self.start_queued();
        }
    }

    pub fn launch(&mut self, launch: Launch) {
        self.queued.push_back(launch.holder.worker);
        self.workers.insert(
            launch.holder.worker,
            Worker { launch, process: None, tails: None, signal: None, stack_turn: Arc::default() },
        );
        self.start_queued();
    }

    pub fn meet(&mut self, store_address: StoreAddress) {
        self.store_addresss.learn(store_address);
        self.start_queued();
    }

    pub fn signal(&mut self, id: WorkerId, signal: Signal) {
        let Some(worker) = self.workers.get_mut(&id) else { return };
        worker.signal = Some(signal);
        if let Some(process) = &worker.process {
            process.signal(signal);
        } else if self.queued.contains(&id) {
            self.queued.retain(|&queued| queued != id);
            self.on_exited(id);
        }
    }

    /// As `signal`, but as if someone else had sent it.
    pub fn strike(&self, id: WorkerId, signal: rustix::process::Signal) {
        let process = self.workers.get(&id).and_then(|worker| worker.process.as_ref());
        process.into_iter().for_each(|process| process.send(signal));
    }

    /// Tells of a kill without waiting for the process to be gone.
    pub fn on_tripped(&mut self, id: WorkerId) {
        let is_killed = |_: &WorkerId, worker: &mut Worker| {
            worker.signal.is_none()
                && worker.process.as_ref().is_some_and(Process::is_killed)
                && worker.tails.iter().flatten().all(Tail::is_up_to_date)
        };
        let killed = self.workers.extract_if(id..=id, is_killed).next();
        let Some((_, mut worker)) = killed else { return };
        let Some(process) = worker.process.take() else { return };
        self.changes.push_back(worker.ended(Some(process.id()), Status::Signal(Signal::KILL)));
        process.signal(Signal::KILL);
        self.dying.insert(id, process);
        self.held_until = Some(Instant::now() + DYING_WAIT);
    }

    pub fn on_exited(&mut self, id: WorkerId) {
        if let Some(process) = self.dying.remove(&id) {
            process.reap();
            self.held_until.take_if(|_| self.dying.is_empty());
            let _ = std::fs::remove_dir_all(self.scratch(id));
            self.reap_orphans();
            return self.start_queued();
        }
        let Some(mut worker) = self.workers.remove(&id) else { return };
        let (process, signal) = (worker.process.take(), worker.signal);
        let pid = process.as_ref().map(Process::id);
        // What it left in its group, such as loader processes, goes with it. But the trainer under
        // a shell script has the same grace as the shell, which dies of the signal at once.
        if signal.is_none() || self.job.python.is_some() {
            process.iter().for_each(|process| process.signal(Signal::KILL));
        }
        let status = process.map_or(Status::Signal(signal.unwrap_or(Signal::KILL)), Process::reap);
        let _ = std::fs::remove_dir_all(self.scratch(id));
        self.changes.push_back(worker.ended(pid, status));
        self.reap_orphans();
    }

    pub fn reap_orphans(&self) {
        // While a fork is under way, an unknown child may be the new worker.
        if self.forking.is_empty() {
            process::reap_orphans(|pid| {
                let living = self.workers.values().flat_map(|worker| &worker.process);
                living.chain(self.dying.values()).any(|process| process.pid == pid)
            });
        }
    }

    pub fn subjects(&self) -> Vec<Subject> {
        self.workers.keys().filter_map(|&id| self.subject(id)).collect()
    }

    pub fn subject(&self, id: WorkerId) -> Option<Subject> {
        let worker = self.workers.get(&id)?;
        let (process, turn) = (worker.process.as_ref()?, Arc::clone(&worker.stack_turn));
        let (seat, file) = (worker.launch.holder.seat, self.scratch(id).join("stack"));
        Some(Subject {
            seat,
            pid: process.id(),
            pidfd: process.pidfd.clone(),
            file,
            turn,
            may_wake: false,
        })
    }

    pub fn find(&self, pid: u32) -> Option<WorkerId> {
        let has_pid =
            |worker: &Worker| worker.process.as_ref().is_some_and(|process| process.id() == pid);
        self.workers.iter().find_map(|(&id, worker)| has_pid(worker).then_some(id))
    }

    /// The output so far of a worker that has not ended.
    pub fn tails(&self, id: WorkerId) -> Option<[Tail; 2]> {
        self.workers.get(&id)?.tails.clone()
    }

    fn scratch(&self, id: WorkerId) -> PathBuf {
        self.job.scratch().join(id.to_string())
    }
}
