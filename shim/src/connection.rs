//! The worker's state machine, shared by the script's thread and the thread that hears the runner.
//!
//! The second thread never needs the GIL, so a halt is answered whatever the script is doing.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use pyo3::exceptions::{PyRuntimeError, PySystemExit};
use pyo3::prelude::*;
use reknit_comm::{Communicator, Error, Post};
use reknit_protocol::worker::Worker;
use reknit_protocol::{Epoch, Plan, Seat, ToRunner, ToWorker, Tunnel, Welcome, WorkerId};

use crate::{Starved, socket};

/// How often a wait lets Python run its signal handlers.
const SIGNAL_CHECK: Duration = Duration::from_millis(100);
/// How long a halt waits for an update whose collectives it would cut short.
const TO_END_AN_UPDATE: Duration = Duration::from_secs(1);

pub type Reply = Result<Option<OwnedFd>, String>;

struct Group {
    epoch: Epoch,
    seats: Vec<Seat>,
    communicator: Weak<dyn Waits>,
}

/// Something in which this worker waits for the other members of a group.
pub trait Waits: Send + Sync {
    fn abort(&self);
    fn depart(&self, rank: usize);
}

macro_rules! waits {
    ($($name:ty),*) => {$(
        impl Waits for $name {
            fn abort(&self) {
                self.abort();
            }

            fn depart(&self, rank: usize) {
                self.depart(rank);
            }
        }
    )*};
}
waits!(Communicator, Post);

pub struct State {
    pub worker: Worker,
    pub halted: Option<Epoch>,
    /// The job goes on without this worker, or the runner is gone.
    pub dismissed: bool,
    /// The runner has got a signal to stop.
    pub stopping: bool,
    /// An operator wants a checkpoint, and no ballot has said so yet.
    pub wants_checkpoint: bool,
    /// The newest epoch whose steps need not be held back.
    pub goes_on: Option<Epoch>,
    /// A drill wants a bit flipped.
    pub flips_a_bit: bool,
    /// The leader's word to a worker whose script has failed.
    pub saves_at_exit: Option<bool>,
    /// Where the job has kept its checkpoints so far.
    pub folder: Option<String>,
    groups: Vec<Group>,
    pub departed: BTreeSet<Seat>,
    /// Replies come in the order of the requests, so they are matched by number.
    asked: u64,
    answered: u64,
    replies: Vec<(u64, Reply)>,
}

pub struct Connection {
    stream: UnixStream,
    state: Mutex<State>,
    changed: Condvar,
}

pub fn interruption() -> PyErr {
    crate::Interrupted::new_err("a worker was lost, so this collective cannot complete")
}

pub fn dismissal() -> PyErr {
    PySystemExit::new_err(1)
}

impl Connection {
    /// Gives no welcome if the runner has no more use for this worker.
    pub fn open(name: &str, id: WorkerId) -> io::Result<Option<(Arc<Self>, Welcome)>> {
        let stream = socket::connect(name, id)?;
        let (ToWorker::Welcome(welcome), _) = socket::receive(&stream)? else { return Ok(None) };
        let plan =
            if let Welcome::Founder(plan) = &welcome { Some(Plan::clone(plan)) } else { None };
        let state = State {
            worker: Worker::new(id, plan),
            halted: None,
            dismissed: false,
            stopping: false,
            wants_checkpoint: false,
            goes_on: None,
            flips_a_bit: false,
            saves_at_exit: None,
            folder: None,
            groups: Vec::new(),
            departed: BTreeSet::new(),
            asked: 0,
            answered: 0,
            replies: Vec::new(),
        };
        let connection =
            Arc::new(Self { stream, state: Mutex::new(state), changed: Condvar::new() });
        let listener = Arc::clone(&connection);
        std::thread::Builder::new().name("reknit-link".into()).spawn(move || listener.listen())?;
        Ok(Some((connection, welcome)))
    }

    /// Works on the state, and then sends what the state machine has to say.
    pub fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = work(&mut state);
        self.send_notices(&mut state);
        result
    }

    /// Waits until `ready` gives a value.
    pub fn wait<T: Send>(
        &self,
        py: Python<'_>,
        mut ready: impl FnMut(&mut State) -> Option<T> + Send,
    ) -> PyResult<T> {
        loop {
            let found = py.detach(|| {
                let mut state = self.lock();
                loop {
                    let value = ready(&mut state);
                    self.send_notices(&mut state);
                    if value.is_some() || state.dismissed {
                        return Some(value);
                    }
                    let waited = self.changed.wait_timeout(state, SIGNAL_CHECK);
                    let (woken, waited) = waited.unwrap_or_else(PoisonError::into_inner);
                    if waited.timed_out() {
                        return None;
                    }
                    state = woken;
                }
            });
            match found {
                Some(value) => return value.ok_or_else(dismissal),
                None => py.check_signals()?,
            }
        }
    }

    /// Whether `holds` comes true within `timeout`. It needs no GIL, so any thread may wait in it.
    pub fn holds_within(&self, timeout: Duration, holds: impl Fn(&State) -> bool) -> bool {
        let waited = self.changed.wait_timeout_while(self.lock(), timeout, |state| !holds(state));
        holds(&waited.unwrap_or_else(PoisonError::into_inner).0)
    }

    pub fn set_updating(&self, is_updating: bool) {
        self.with(|state| state.worker.set_updating(is_updating));
        self.changed.notify_all();
    }

    /// A runner that is gone is noticed by the listening thread.
    pub fn tell(&self, message: &ToRunner) {
        self.with(|_| drop(socket::send(&self.stream, message)));
    }

    pub fn ask(&self, py: Python<'_>, request: &ToRunner) -> PyResult<Reply> {
        let ticket = self.request(request);
        self.wait(py, |state| state.take_reply(ticket))
    }

    /// Opens a tunnel in the middle of a collective, on whichever thread runs that.
    pub fn dial(&self, tunnel: Tunnel) -> Result<OwnedFd, Error> {
        let (epoch, ticket) = (tunnel.epoch, self.request(&ToRunner::Tunnel(tunnel)));
        let waited =
            self.changed.wait_while(self.lock(), |it| it.answered < ticket && !it.dismissed);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        let problem = match state.take_reply(ticket) {
            Some(Ok(Some(socket))) => return Ok(socket),
            _ if state.is_over(epoch) => return Err(Error::Aborted),
            Some(Err(reason)) => reason,
            _ => "this worker has no free file descriptor".into(),
        };
        Err(Error::NoSocket(problem))
    }

    fn request(&self, request: &ToRunner) -> u64 {
        self.with(|state| {
            let _ = socket::send(&self.stream, request);
            state.asked += 1;
            state.asked
        })
    }

    pub fn ask_for_fd(
        &self,
        py: Python<'_>,
        epoch: Epoch,
        request: &ToRunner,
    ) -> PyResult<OwnedFd> {
        match self.ask(py, request)? {
            Ok(Some(fd)) => Ok(fd),
            _ if self.lock().is_over(epoch) => Err(interruption()),
            Ok(None) => Err(PyRuntimeError::new_err("this worker has no free file descriptor")),
            Err(reason) => Err(Starved::new_err(format!("a group cannot be made: {reason}"))),
        }
    }

    /// From now on the communicator is aborted with its epoch, and told of members that leave.
    pub fn enrol(&self, epoch: Epoch, seats: Vec<Seat>, communicator: Weak<dyn Waits>) {
        self.with(|state| {
            state.groups.retain(|group| group.communicator.strong_count() > 0);
            state.groups.push(Group { epoch, seats, communicator });
            state.end_waits();
        });
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn send_notices(&self, state: &mut State) {
        while let Some(notice) = state.worker.poll() {
            let _ = socket::send(&self.stream, &ToRunner::Notice(notice));
        }
    }

    fn listen(&self) {
        loop {
            let received = socket::receive(&self.stream);
            let open = received.is_ok();
            let (message, fd) = received.unwrap_or((ToWorker::Dismiss, None));
            if matches!(message, ToWorker::Halt(_)) {
                self.holds_within(TO_END_AN_UPDATE, |state| !state.worker.is_updating());
            }
            self.with(|state| state.handle(message, fd));
            self.changed.notify_all();
            if !open {
                return;
            }
        }
    }
}

impl State {
    /// Whether nothing more can succeed in `epoch`.
    pub fn is_over(&self, epoch: Epoch) -> bool {
        self.dismissed || Some(epoch) <= self.halted
    }

    fn handle(&mut self, message: ToWorker, fd: Option<OwnedFd>) {
        match message {
            ToWorker::Plan(plan) => self.worker.handle_plan(Arc::unwrap_or_clone(plan)),
            ToWorker::Halt(epoch) => {
                self.halted = self.halted.max(Some(epoch));
                self.worker.handle_halt(epoch);
            }
            ToWorker::SetAside(epoch) => {
                self.halted = self.halted.max(Some(epoch));
                self.worker.handle_set_aside();
            }
            ToWorker::Save(told) => {
                self.halted = self.halted.max(Some(self.worker.newest_epoch()));
                self.worker.handle_save(told);
            }
            ToWorker::SaveSnapshot(id) => {
                self.halted = self.halted.max(Some(self.worker.newest_epoch()));
                self.worker.handle_save_snapshot(id);
            }
            ToWorker::Exit { saves } => self.saves_at_exit = Some(saves),
            ToWorker::Folder(folder) => self.folder = Some(folder),
            ToWorker::Checkpoint => self.wants_checkpoint = true,
            ToWorker::GoOn(epoch) => self.goes_on = self.goes_on.max(Some(epoch)),
            ToWorker::FlipABit => self.flips_a_bit = true,
            ToWorker::Stopping => self.stopping = true,
            ToWorker::Departed(seats) => self.departed.extend(seats),
            ToWorker::Release => self.worker.handle_release(),
            ToWorker::Dismiss => self.dismissed = true,
            ToWorker::Done => self.answer(Ok(None)),
            ToWorker::Memory(result) => self.answer(result.map(|()| fd)),
            ToWorker::Welcome(_) => {}
        }
        self.end_waits();
    }

    fn take_reply(&mut self, ticket: u64) -> Option<Reply> {
        let at = self.replies.iter().position(|(number, _)| *number == ticket)?;
        Some(self.replies.swap_remove(at).1)
    }

    fn answer(&mut self, reply: Reply) {
        self.answered += 1;
        self.replies.push((self.answered, reply));
    }

    fn end_waits(&self) {
        for Group { epoch, seats, communicator } in &self.groups {
            let Some(communicator) = communicator.upgrade() else { continue };
            if self.is_over(*epoch) {
                communicator.abort();
            }
            let gone = seats.iter().enumerate().filter(|(_, seat)| self.departed.contains(seat));
            gone.for_each(|(rank, _)| communicator.depart(rank));
        }
    }
}
