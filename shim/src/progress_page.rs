//! The worker's progress page as Python sees it: the parts of its script, its calls, and its waits.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use reknit_comm::{ProgressPageWriter, StepTime, create_progress_page_memory};
use reknit_protocol::{Awaits, Call, Doing, Epoch, Part, Seat, WorkerId};

use crate::socket;

/// A call that was counted, and may be waited for.
#[pyclass(frozen, module = "reknit._native")]
pub struct Ticket(Call);

/// Its lock is taken only with the GIL, so no fork finds it held.
#[pyclass(frozen, module = "reknit._native")]
pub struct ProgressPage(Mutex<State>);

struct State {
    writer: ProgressPageWriter,
    /// A thread in the background may wait for as long as it likes.
    script: ThreadId,
    /// Where it is but for its labels, which are innermost last, each with its time-out.
    part: Part,
    labels: Vec<(Part, Duration)>,
    /// How many waits are open, and since when.
    waits: (u32, Instant),
    step: Option<Step>,
    /// The next step may compile.
    is_first: bool,
}

struct Step {
    began: Instant,
    waited: Duration,
    share: u32,
    shards: u32,
}

fn clipped(name: &str) -> String {
    name.chars().take(ProgressPageWriter::MAX_NAME).collect()
}

impl State {
    fn move_to(&mut self, part: Part) {
        self.part = part;
        self.show_part();
    }

    fn show_part(&mut self) {
        let labels = || self.labels.iter().map(|(label, _)| label);
        let section = labels().rfind(|label| matches!(label, Part::Section(_)));
        let part = section.or(labels().next_back()).unwrap_or(&self.part).clone();
        let granted = self.labels.iter().map(|&(_, time)| time).max().unwrap_or_default();
        self.writer.change(|head| (head.part, head.granted) = (part, granted));
    }

    fn begin_wait(&mut self, call: Option<(&Call, u64)>, in_backward: bool) -> bool {
        if !in_backward && self.script != std::thread::current().id() {
            return false;
        }
        self.waits.0 += 1;
        if self.waits.0 == 1 {
            self.waits.1 = Instant::now();
            self.writer.change(|head| {
                head.doing = if call.is_some() { Doing::Calling } else { Doing::Attending };
                let Some((call, number)) = call else { return };
                // Repeating a call then needs no allocation.
                head.last_call.take_if(|last| {
                    last.number = call.number;
                    last != call
                });
                head.last_call.get_or_insert_with(|| call.clone()).number = number;
            });
        }
        true
    }

    /// Ends the last step's time. That of a first one says nothing of the others.
    fn begin_step(&mut self, index: u64, share: u32, shards: u32) -> bool {
        let (now, is_first) = (Instant::now(), std::mem::take(&mut self.is_first));
        if let Some(Step { began, waited, share, shards }) = self.step.take() {
            let (epoch, whole) = (self.writer.head().epoch, now - began);
            self.writer.record(StepTime {
                epoch,
                whole,
                computing: whole.saturating_sub(waited),
                share,
                shards,
            });
        }
        self.step =
            (!is_first).then_some(Step { began: now, waited: Duration::ZERO, share, shards });
        self.writer.change(|head| head.step = Some(index));
        is_first
    }
}

#[pymethods]
impl ProgressPage {
    /// Without a runner, or for a process that is not the worker itself, nobody sees it.
    #[new]
    fn new(py: Python<'_>, runner: Option<(String, u64)>) -> PyResult<Self> {
        let ask = |(name, worker): (String, u64)| {
            socket::ask_for_progress_page(&name, WorkerId(worker)).ok()?
        };
        let memory =
            py.detach(|| runner.and_then(ask)).map_or_else(create_progress_page_memory, Ok)?;
        Ok(Self(Mutex::new(State {
            writer: ProgressPageWriter::open(memory)?,
            script: std::thread::current().id(),
            part: Part::Unknown,
            labels: Vec::new(),
            waits: (0, Instant::now()),
            step: None,
            is_first: true,
        })))
    }

    /// Without one, a kill is only noticed later.
    fn set_tripwire(&self) {
        let _ = self.state().writer.set_tripwire();
    }

    /// In a script without a Job, each of these ends a step.
    fn beat(&self) {
        let mut state = self.state();
        if matches!(state.part, Part::Unknown | Part::Heartbeat) {
            let index = state.writer.head().step.map_or(0, |last| last + 1);
            state.begin_step(index, 1, 0);
            state.part = Part::Heartbeat;
        }
        state.show_part();
    }

    fn begin_job(&self) {
        let mut state = self.state();
        (state.step, state.is_first) = (None, true);
        state.writer.change(|head| head.trains_without_job = false);
        state.move_to(Part::SetUp);
    }

    fn train_without_job(&self) {
        self.state().writer.change(|head| head.trains_without_job = true);
    }

    fn begin_step(&self, index: u64, share: u32, shards: u32) {
        let mut state = self.state();
        state.script = std::thread::current().id();
        let is_first = state.begin_step(index, share, shards);
        state.move_to(if is_first { Part::FirstStep } else { Part::Step });
    }

    fn end_step(&self) {
        self.state().move_to(Part::BetweenSteps);
    }

    fn commit_step(&self, index: u64) {
        let mut state = self.state();
        state.writer.change(|head| head.committed = index.saturating_add(1));
        state.move_to(Part::BetweenSteps);
    }

    fn begin_loop(&self, end: Option<u64>) {
        self.state().writer.change(|head| head.end = end);
    }

    fn end_loop(&self) {
        self.state().move_to(Part::AfterLoop);
    }

    fn begin_epoch(&self, epoch: u64) {
        let mut state = self.state();
        (state.step, state.is_first) = (None, true);
        state.writer.begin_epoch(Epoch(epoch));
    }

    #[pyo3(signature = (name, is_section, timeout=None))]
    fn enter(&self, name: &str, is_section: bool, timeout: Option<Duration>) {
        let mut state = self.state();
        let label = if is_section { Part::Section } else { Part::Phase }(clipped(name));
        state.labels.push((label, timeout.unwrap_or_default()));
        state.show_part();
    }

    fn leave(&self) {
        let mut state = self.state();
        state.labels.pop();
        state.show_part();
    }

    /// Says that this worker is a member, and so may be the one that the group waits for.
    fn join(&self, group: &str) {
        self.state().writer.count(group, 0);
    }

    /// Counts a call. A send or a receive names its `peer`, unless it is from any rank.
    fn call(
        &self,
        kind: &str,
        group: &str,
        peer: Option<u32>,
        timeout: Option<Duration>,
        is_delegated: bool,
    ) -> Ticket {
        let awaits = match peer {
            Some(seat) => Awaits::Peer(Seat(seat)),
            None if kind == "recv" => Awaits::Any,
            None => Awaits::All,
        };
        let mut state = self.state();
        let (key, number) = state.writer.count(group, u64::from(awaits != Awaits::Any));
        let (kind, group) = (kind.to_owned(), clipped(group));
        let call = Call { kind, group, key, number, awaits, timeout, is_delegated };
        state.writer.change(|head| {
            head.last_call = Some(call.clone());
            head.takes_from_any |= awaits == Awaits::Any;
        });
        Ticket(call)
    }

    /// With no ticket, it waits for the leader or for state. Gives whether `end_wait` must follow.
    fn begin_wait(&self, ticket: Option<&Ticket>, in_backward: bool) -> bool {
        self.state().begin_wait(ticket.map(|Ticket(call)| (call, call.number)), in_backward)
    }

    /// From any thread: the device's stream stands at this call, whatever the host is doing.
    fn show_stream(&self, ticket: Option<&Ticket>) {
        let mut state = self.state();
        let call = ticket.map(|Ticket(call)| call);
        let (head, doing) = (state.writer.head(), call.map_or(Doing::Working, |_| Doing::Calling));
        let is_shown = head.doing == doing && (call.is_none() || head.last_call.as_ref() == call);
        if state.waits.0 == 0 && !is_shown {
            state.writer.change(|head| {
                head.doing = doing;
                head.last_call = call.cloned().or(head.last_call.take());
            });
        }
    }

    pub fn end_wait(&self) {
        let mut state = self.state();
        state.waits.0 = state.waits.0.saturating_sub(1);
        if let (0, since) = state.waits {
            state.step.iter_mut().for_each(|step| step.waited += since.elapsed());
            state.writer.change(|head| head.doing = Doing::Working);
        }
    }
}

impl ProgressPage {
    /// For `call_and_wait`, which numbers it anew each time.
    pub fn blank_ticket(&self, kind: &str, group: &str, timeout: Duration) -> Ticket {
        let (key, _) = self.state().writer.count(group, 0);
        let (kind, group) = (kind.to_owned(), clipped(group));
        Ticket(Call { kind, group, key, timeout: Some(timeout), ..Call::default() })
    }

    /// As `call` and then `begin_wait`.
    pub fn call_and_wait(&self, Ticket(call): &Ticket, in_backward: bool) -> bool {
        let mut state = self.state();
        let number = state.writer.count_by_key(call.key, 1);
        state.begin_wait(Some((call, number)), in_backward)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
