//! Watches one worker from outside, and says when it stands still. The leader judges that.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::time::Duration;

use reknit_comm::{ProgressPageReader, StepTime, Tripwire, create_progress_page_memory};
use reknit_policies::Patience;
use reknit_protocol::{Call, Doing, Pace, Part, ProgressPage, StallReport};

use super::output::Tail;
use super::stacks::Frame;
use super::vitals::{self, Usage};

const SECOND: Duration = Duration::from_secs(1);
/// In a second of work it uses this much of a core, or moves this many bytes.
const BUSY_SHARE: f64 = 0.05;
const BUSY_BYTES: u64 = 256 << 10;
/// A second of work cancels this many idle ones. So a thread that logs now and then hides no deadlock.
const WORK_WEIGHT: u32 = 5;
/// How long the main thread sleeps before its stack is asked whom it waits for.
const ASLEEP: Duration = Duration::from_secs(2);
/// A pace is the median of at least this many steps, where there have been as many.
const PACE_STEPS: usize = 5;

/// Of the main thread of a worker whose collectives do not go through the shim.
#[derive(Clone, Copy, Default, PartialEq)]
enum Sleep {
    #[default]
    Unexplained,
    Asked,
    Own,
    InACollective {
        is_barrier: bool,
    },
}

/// What has come of the leader's hang verdicts, since it last moved.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub enum Examined {
    #[default]
    No,
    Warned,
    Underway,
    /// It is reported, or someone is debugging it.
    Settled,
}

/// All that starts over when it moves.
#[derive(Clone, Copy, Default)]
struct Stillness {
    time: Duration,
    idle: Duration,
    usage: Option<Usage>,
    /// Since `usage` was taken: the time, and the part of it in which it wanted a core.
    sampled: (Duration, Duration),
    sleeps: Option<u64>,
    asleep: Duration,
    sleep: Sleep,
    examined: Examined,
}

pub struct Watched {
    pub pid: u32,
    tails: Vec<Tail>,
    reader: Option<ProgressPageReader>,
    tripwire: Option<Tripwire>,
    progress_page: ProgressPage,
    /// The progress page's beats and the bytes of its output, at the last look.
    signs: (u64, u64),
    /// Counts its moves, and stands in for the beats in a stall report.
    pub moves: u64,
    still: Stillness,
    pub stopped: Option<Duration>,
    /// Since it was last told of, while the leader takes it to stand still.
    told: Option<Duration>,
    steps: VecDeque<StepTime>,
}

impl Watched {
    pub fn new(pid: u32, tails: Option<[Tail; 2]>) -> Self {
        let (tails, (progress_page, still, steps)) =
            (tails.into_iter().flatten().collect(), Default::default());
        Self {
            pid,
            tails,
            reader: None,
            tripwire: None,
            progress_page,
            signs: (0, 0),
            moves: 0,
            still,
            stopped: None,
            told: None,
            steps,
        }
    }

    /// Under a shell script the trainer is a child, so the first to ask gets it. No child takes it
    /// from the worker itself.
    pub fn open_progress_page(
        &mut self,
        asker: Option<i32>,
        tripped: impl FnOnce() + Send + 'static,
    ) -> Result<OwnedFd, String> {
        if self.reader.is_some() && asker != Some(self.pid as i32) {
            return Err("another process has it".into());
        }
        let memory = create_progress_page_memory().map_err(|error| error.to_string())?;
        let reader = ProgressPageReader::open(&memory).map_err(|error| error.to_string())?;
        (self.tripwire, self.reader) = (reader.watch_tripwire(tripped).ok(), Some(reader));
        Ok(memory)
    }

    pub fn examined(&mut self) -> &mut Examined {
        &mut self.still.examined
    }

    /// Whether it waits for others, of whom one may yet be blamed for that.
    pub fn is_waiting(&self, patience: &Patience) -> bool {
        let (time, most) = (self.still.time, patience.limits(&self.progress_page.part).idle);
        self.progress_page.doing != Doing::Working && !time.is_zero() && time < most
    }

    /// Also once the worker has ended.
    pub fn trains_without_job(&self) -> bool {
        self.reader
            .as_ref()
            .and_then(ProgressPageReader::progress_page)
            .is_some_and(|it| it.trains_without_job)
    }

    /// As in `ProgressPage`. A worker that was killed as it wrote there gives what was last seen.
    pub fn committed(&self) -> u64 {
        let newest = self.reader.as_ref().and_then(ProgressPageReader::progress_page);
        newest.map_or(self.progress_page.committed, |progress_page| progress_page.committed)
    }

    /// Whether its collectives are hidden, as Gloo's and NCCL's own are.
    fn is_opaque(&self) -> bool {
        self.progress_page.calls.as_ref().is_none_or(Vec::is_empty)
    }

    /// `passed` is the time since the last look.
    pub fn look(&mut self, passed: Duration, patience: &mut Patience) {
        let state = vitals::state(self.pid);
        self.stopped =
            (state == Some('T')).then(|| self.stopped.map_or(Duration::ZERO, |time| time + passed));
        self.told = self.told.map(|time| time + passed);
        // Output is the only sign of a script that gives no other.
        let output = self.tails.iter().map(Tail::total).sum::<u64>();
        let output = if self.is_opaque() && self.progress_page.part == Part::Unknown {
            output
        } else {
            self.signs.1
        };
        let signs = (self.reader.as_ref().map_or(0, ProgressPageReader::beats), output);
        if std::mem::replace(&mut self.signs, signs) != signs {
            let Stillness { time, examined, sleep, .. } = std::mem::take(&mut self.still);
            if self.progress_page.doing == Doing::Working
                && examined != Examined::Settled
                && !matches!(sleep, Sleep::InACollective { .. })
            {
                patience.learn_silence(&self.progress_page.part, time);
            }
            self.moves += 1;
        } else if state != Some('t')
            && self.stopped.is_none()
            && !self.tails.iter().any(Tail::is_held_up)
        {
            self.stand_still(passed, state == Some('R'));
        }
        if let Some(progress_page) = self
            .reader
            .as_ref()
            .filter(|r| r.beats() != self.progress_page.beats)
            .and_then(ProgressPageReader::progress_page)
        {
            self.progress_page = progress_page;
        }
    }

    fn stand_still(&mut self, passed: Duration, wants_a_core: bool) {
        let (is_opaque, still) = (self.is_opaque(), &mut self.still);
        still.time += passed;
        still.sampled.0 += passed;
        still.sampled.1 += if wants_a_core { passed } else { Duration::ZERO };
        if still.sampled.0 < SECOND {
            return;
        }
        let ((time, runnable), usage) =
            (std::mem::take(&mut still.sampled), vitals::usage(self.pid));
        let Some(before) = still.usage.replace(usage) else { return };
        let has_worked = usage.processor.saturating_sub(before.processor)
            >= time.mul_f64(BUSY_SHARE)
            || usage.bytes.saturating_sub(before.bytes) >= BUSY_BYTES
            || runnable > time / 2;
        still.idle = if has_worked {
            still.idle.saturating_sub(time * WORK_WEIGHT)
        } else {
            still.idle + time
        };
        if is_opaque && still.sleep != Sleep::Asked {
            let sleeps = vitals::sleeps(self.pid);
            if std::mem::replace(&mut still.sleeps, sleeps) == sleeps && runnable.is_zero() {
                still.asleep += time;
            } else {
                (still.asleep, still.sleep) = Default::default();
            }
        }
    }

    /// Whether its stack should be taken now, for `learn_stack`.
    pub fn wants_stack(&mut self) -> bool {
        if self.still.sleep != Sleep::Unexplained || self.still.asleep < ASLEEP {
            return false;
        }
        self.still.sleep =
            if vitals::waits_in_a_futex(self.pid) { Sleep::Asked } else { Sleep::Own };
        self.still.sleep == Sleep::Asked
    }

    pub fn learn_stack(&mut self, frames: &[Frame]) {
        // The signal has woken it.
        self.still.sleeps = vitals::sleeps(self.pid);
        if self.still.sleep == Sleep::Asked {
            self.still.sleep = sleep_of(frames);
        }
    }

    /// What the leader should hear now: that it stands still, or with an inner none that it does not.
    pub fn news(&mut self, patience: &Patience, has_job: bool) -> Option<Option<Box<StallReport>>> {
        let is_set_up = has_job && self.progress_page.part == Part::Unknown && !self.is_opaque();
        let part = if is_set_up { Part::SetUp } else { self.progress_page.part.clone() };
        let (Stillness { time, mut idle, asleep, sleep, .. }, limits) =
            (self.still, patience.limits(&part).at_least(self.progress_page.granted));
        // A script that computes and says nothing is the rule, and no news.
        let is_news =
            if self.is_opaque() { !idle.is_zero() || time >= limits.idle } else { time >= SECOND };
        if !is_news && self.stopped.is_none() {
            return self.told.take().map(|_| None);
        }
        if self.told.is_some_and(|time| time < SECOND)
            && self.stopped.is_none_or(|time| time > SECOND)
        {
            return None;
        }
        self.told = Some(Duration::ZERO);
        let mut progress_page =
            ProgressPage { beats: self.moves, part, ..self.progress_page.clone() };
        if let Sleep::InACollective { is_barrier } = sleep {
            progress_page.last_call =
                is_barrier.then(|| Call { kind: "barrier".into(), ..Call::default() });
            (progress_page.doing, idle) = (Doing::Blocked, asleep);
        }
        Some(Some(Box::new(StallReport {
            progress_page,
            still: time,
            idle,
            stopped: self.stopped,
            limits,
        })))
    }

    /// None if no step has ended since the last call.
    pub fn pace(&mut self) -> Option<Pace> {
        let (count, new) = self.reader.as_mut()?.new_steps();
        let (&StepTime { epoch, share, shards, .. }, keep) =
            (new.last()?, new.len().max(PACE_STEPS));
        self.steps.extend(new);
        self.steps.retain(|step| step.epoch == epoch);
        self.steps.drain(..self.steps.len().saturating_sub(keep));
        let median = |time: fn(&StepTime) -> Duration| {
            let mut times: Vec<_> = self.steps.iter().map(time).collect();
            *times.select_nth_unstable((self.steps.len() - 1) / 2).1
        };
        let (step, computing) = (median(|step| step.whole), median(|step| step.computing));
        let (at, steps) = (self.progress_page.step, count.min(1 << 20) as u32);
        Some(Pace { epoch, at, end: self.progress_page.end, steps, step, computing, share, shards })
    }
}

/// DDP waits for its gradients at the end of the backward pass.
fn sleep_of(frames: &[Frame]) -> Sleep {
    let places = ["/torch/distributed/", "/torch/nn/parallel/", "/torch/autograd/"];
    let last = frames.last().filter(|frame| places.iter().any(|place| frame.file.contains(place)));
    match last.filter(|_| frames.iter().all(|frame| frame.function != "init_process_group")) {
        Some(Frame { function, .. }) => Sleep::InACollective {
            is_barrier: function.ends_with("barrier") || function == "destroy_process_group",
        },
        None => Sleep::Own,
    }
}
