//! Looks at every worker a few times a second, and examines those that the leader blames.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use reknit_policies::{HangTimeout, Patience};
use reknit_protocol::runner::Input;
use reknit_protocol::{Cause, HangKind, HangVerdict, Notice, Pace, Time, ToRunner, WorkerId};
use tokio::time::Instant;

use super::Dispatcher;
use crate::runner::stacks::{self, Frame, Subject};
use crate::runner::watch::{Examined, Watched};
use crate::runner::{Wake, vitals};

const LOOK_EVERY: Duration = Duration::from_millis(100);
const PACE_EVERY: Duration = Duration::from_secs(2);
/// After a gap this long the runner takes itself to have been suspended, and gives the workers
/// that long to be resumed too.
const SUSPENSION: Duration = Duration::from_secs(1);
const RESUMING: Duration = Duration::from_secs(5);
const MAX_FRAMES: usize = 64;
const DEBUGGERS: [&str; 5] = ["/bdb.py", "/pdb.py", "/ipdb/", "/pudb/", "/_pydevd_bundle/"];

pub(super) struct Watch {
    pub(super) workers: BTreeMap<WorkerId, Watched>,
    pub(super) has_job: bool,
    /// Only the script's text says so.
    pub(super) job_is_a_guess: bool,
    /// The device files that any worker has held open. None until one was started.
    pub(super) devices: Option<BTreeSet<String>>,
    is_off: bool,
    patience: Patience,
    looked: (Time, Instant),
    paced: Time,
    resumed: Time,
}

impl Watch {
    pub(super) fn new(timeout: HangTimeout) -> Self {
        Self {
            workers: BTreeMap::new(),
            has_job: false,
            job_is_a_guess: false,
            devices: None,
            is_off: timeout == HangTimeout::Off,
            patience: Patience::new(if let HangTimeout::Given(time) = timeout {
                Some(time)
            } else {
                None
            }),
            looked: (Time::ZERO, Instant::now()),
            paced: Time::ZERO,
            resumed: Time::ZERO,
        }
    }

    pub(super) fn deadline(&self) -> Time {
        self.looked.0 + LOOK_EVERY
    }
}

impl Dispatcher {
    pub(super) fn look_at_workers(&mut self) {
        let (now, watch) = (self.clock.now(), &mut self.watch);
        if now < watch.deadline() {
            return;
        }
        let (then, instant) = std::mem::replace(&mut watch.looked, (now, Instant::now()));
        if instant.elapsed() > SUSPENSION {
            watch.resumed = now + RESUMING;
        }
        let is_paced = watch.paced + PACE_EVERY <= now;
        watch.paced = if is_paced { now } else { watch.paced };
        let (mut inputs, mut asleep) = (Vec::new(), Vec::new());
        for (&worker, watched) in &mut watch.workers {
            watched.look(now - then, &mut watch.patience);
            watched.stopped =
                watched.stopped.map(|time| time.min(now.saturating_sub(watch.resumed)));
            watched.stopped.take_if(|_| self.holds.only_slows(worker));
            let pace = is_paced.then(|| watched.pace()).flatten();
            // Heartbeats have no shards, and say nothing of the time that is spent in waiting.
            match pace {
                Some(Pace { shards: 0, step, .. }) => watch.patience.learn_beat(step),
                Some(Pace { step, .. }) => watch.patience.learn_step(step),
                None => {}
            }
            let pace = pace.filter(|pace| pace.shards > 0).map(Notice::Pace);
            let sighted =
                (!watch.is_off).then(|| watched.news(&watch.patience, watch.has_job)).flatten();
            let notices = pace.into_iter().chain(sighted.map(Notice::Sighted));
            inputs.extend(notices.map(|notice| Input::Message(worker, ToRunner::Notice(notice))));
            let is_excused = !watch.is_off && watched.is_waiting(&watch.patience);
            inputs.extend(is_excused.then_some(Input::Waiting(worker)));
            asleep.extend((!watch.is_off && watched.wants_stack()).then_some(worker));
        }
        inputs.into_iter().for_each(|input| self.handle(input));
        asleep.into_iter().for_each(|worker| self.take_stack(worker, None));
        self.check_for_a_job();
        if is_paced || self.watch.devices.is_none() {
            self.look_at_devices();
        }
    }

    fn look_at_devices(&mut self) {
        let Watch { workers, devices, .. } = &mut self.watch;
        let known = devices.as_ref().map(BTreeSet::len);
        for watched in workers.values() {
            devices.get_or_insert_default().extend(vitals::devices(watched.pid));
        }
        if devices.as_ref().map(BTreeSet::len) != known {
            self.tell_devices();
        }
    }

    /// That the script names `reknit.Job` is only a hint, until it makes one.
    pub(super) fn check_for_a_job(&mut self) {
        let mut workers = self.watch.workers.iter().filter(|_| self.watch.job_is_a_guess);
        if let Some((&worker, _)) = workers.find(|(_, watched)| watched.trains_without_job()) {
            (self.watch.has_job, self.watch.job_is_a_guess) = (false, false);
            self.handle(Input::Message(worker, ToRunner::Notice(Notice::HasNoJob)));
        }
    }

    pub(super) fn on_hang_verdict(&mut self, hang_verdict: HangVerdict) {
        let Some(watched) = self.watch.workers.get_mut(&hang_verdict.worker) else { return };
        watched.look(Duration::ZERO, &mut self.watch.patience);
        let holds = match hang_verdict.hang.kind {
            HangKind::Frozen => watched.stopped.is_some(),
            _ => watched.moves == hang_verdict.beats,
        };
        let most = if hang_verdict.is_fatal { Examined::Warned } else { Examined::No };
        if !holds || *watched.examined() > most {
            return;
        }
        *watched.examined() = Examined::Underway;
        // A worker that may be healthy must not be woken by the signal that asks for its stack.
        if hang_verdict.is_fatal
            || watched.stopped.is_none() && !vitals::waits_for_a_signal(watched.pid)
        {
            self.take_stack(hang_verdict.worker, Some(Box::new(hang_verdict)));
        } else {
            self.on_stack(hang_verdict.worker, Some(Box::new(hang_verdict)), Some(Vec::new()));
        }
    }

    fn take_stack(&self, worker: WorkerId, hang_verdict: Option<Box<HangVerdict>>) {
        let Some(subject) = self.workers.subject(worker) else { return };
        let may_wake = hang_verdict
            .as_ref()
            .is_some_and(|hang_verdict| hang_verdict.hang.kind == HangKind::Frozen);
        let waker = self.waker.clone();
        tokio::spawn(async move {
            let stacks = stacks::take(vec![Subject { may_wake, ..subject }]).await;
            let frames = stacks.into_iter().flat_map(|worker| worker.threads).flatten().next();
            waker.wake(Wake::Stack { worker, hang_verdict, frames }).await;
        });
    }

    pub(super) fn on_stack(
        &mut self,
        worker: WorkerId,
        hang_verdict: Option<Box<HangVerdict>>,
        frames: Option<Vec<Frame>>,
    ) {
        let Some(watched) = self.watch.workers.get_mut(&worker) else { return };
        let (has_answered, frames) = (frames.is_some(), frames.unwrap_or_default());
        watched.learn_stack(&frames);
        let Some(HangVerdict { beats, mut hang, is_fatal, .. }) =
            hang_verdict.map(|hang_verdict| *hang_verdict)
        else {
            return;
        };
        let is_debugged =
            frames.iter().any(|frame| DEBUGGERS.iter().any(|name| frame.file.contains(name)));
        // If it has moved since, the signal has woken it, and the hang verdict stands.
        if watched.moves == beats {
            *watched.examined() =
                if is_fatal || is_debugged { Examined::Settled } else { Examined::Warned };
        }
        if is_debugged && hang.kind != HangKind::Frozen {
            return;
        }
        if !has_answered && vitals::state(watched.pid) == Some('D') {
            hang.kind = HangKind::Frozen;
        }
        hang.stack = frames[frames.len().saturating_sub(MAX_FRAMES)..]
            .iter()
            .map(Frame::to_string)
            .collect();
        let cause = Cause::Hung(Box::new(hang));
        self.on_message(
            worker,
            ToRunner::Notice(if is_fatal { Notice::Failed(cause) } else { Notice::Stalled(cause) }),
        );
    }
}
