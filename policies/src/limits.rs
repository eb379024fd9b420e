//! How long a worker may stand still in each part of its script, learned as the job runs.

use std::collections::BTreeMap;
use std::time::Duration;

use reknit_protocol::{Limits, Part};

const SECOND: Duration = Duration::from_secs(1);
/// The least, for a worker that is idle in the loop.
const FLOOR: Duration = SECOND.saturating_mul(30);
/// The least in a part that the script has labelled, or that is long by its nature.
const LONG_FLOOR: Duration = SECOND.saturating_mul(300);
/// In a part that no worker of the node has been seen to finish.
const FIRST: Duration = SECOND.saturating_mul(600);
/// A worker that uses the processor gets this many times as long: it may compile or evaluate.
const BUSY: u32 = 10;
/// The limit is at least this many times the longest silence that has ended by itself.
const MARGIN: u32 = 5;
/// And this many steps. Evaluations and checkpoints come between steps, often with no label.
const STEPS_IN_A_STEP: u32 = 20;
const STEPS_BETWEEN: u32 = 150;
/// The most parts that are remembered. A script may make a new name in each step.
const MAX_PARTS: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HangTimeout {
    #[default]
    Learned,
    Given(Duration),
    /// No worker is ever taken to hang.
    Off,
}

#[derive(Clone, Debug, Default)]
pub struct Patience {
    given: Option<Duration>,
    longest: BTreeMap<Part, Duration>,
    step: Option<Duration>,
    /// The usual time between heartbeats. Those of a Job's set-up say nothing of its steps.
    beat: Option<Duration>,
}

/// A drop is followed slowly, since short steps may come in runs.
fn follow(usual: &mut Option<Duration>, time: Duration) {
    *usual = Some(usual.map_or(time, |known| time.max(known.mul_f64(0.9))));
}

impl Patience {
    pub fn new(given: Option<Duration>) -> Self {
        Self { given, ..Self::default() }
    }

    /// A worker has moved again, after this long in `part`.
    pub fn learn_silence(&mut self, part: &Part, time: Duration) {
        if let Some(longest) = self.longest.get_mut(part) {
            *longest = time.max(*longest);
        } else if self.longest.len() < MAX_PARTS {
            self.longest.insert(part.clone(), time);
        }
    }

    pub fn learn_step(&mut self, time: Duration) {
        follow(&mut self.step, time);
    }

    pub fn learn_beat(&mut self, time: Duration) {
        follow(&mut self.beat, time);
    }

    pub fn limits(&self, part: &Part) -> Limits {
        let seen = self.longest.get(part).map(|longest| longest.saturating_mul(MARGIN));
        let step = if *part == Part::Heartbeat { self.beat } else { self.step };
        let in_loop = |steps: u32| match step {
            Some(step) => FLOOR.max(step.saturating_mul(steps)),
            None => FIRST,
        };
        let least = match part {
            Part::Step => in_loop(STEPS_IN_A_STEP),
            Part::BetweenSteps | Part::Heartbeat | Part::FirstStep => in_loop(STEPS_BETWEEN),
            Part::Phase(_) | Part::Section(_) if seen.is_some() => {
                in_loop(STEPS_BETWEEN).max(LONG_FLOOR)
            }
            _ => in_loop(STEPS_BETWEEN).max(FIRST),
        };
        let idle = least.max(seen.unwrap_or_default());
        let busy = idle.saturating_mul(BUSY);
        let is_in_loop =
            matches!(part, Part::Step | Part::BetweenSteps | Part::Heartbeat | Part::FirstStep);
        // Ending a job in which nobody is known to wait may cost all of its state, so that takes longer.
        let alone = is_in_loop.then_some(busy);
        let warn = if *part == Part::Unknown { FLOOR } else { idle };
        let are_learned = self.given.is_none();
        let learned = Limits { idle, busy, alone, warn, are_given: false, are_learned };
        let Some(given) = self.given else { return learned };
        let all = Limits {
            idle: given,
            busy: given,
            alone: Some(given),
            warn: given,
            are_given: true,
            are_learned,
        };
        match part {
            Part::Step | Part::BetweenSteps | Part::Heartbeat => all,
            // With no sign of progress to go by, only a worker that others wait for can be too busy.
            Part::Unknown => Limits { are_given: false, ..all },
            // The label says that it is long, and the section has a time-out of its own.
            Part::Section(_) => Limits {
                idle: idle.max(given),
                busy: busy.max(given),
                warn: idle.max(given),
                ..learned
            },
            _ => Limits { busy: busy.max(given), are_given: false, ..all },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(patience: &Patience, part: Part) -> (u64, u64) {
        let limits = patience.limits(&part);
        (limits.idle.as_secs(), limits.busy.as_secs())
    }

    #[test]
    fn limits_start_generous_and_follow_what_each_part_takes() {
        let (mut patience, eval) = (Patience::default(), Part::Section("eval".into()));
        patience.learn_beat(Duration::from_millis(1));
        assert_eq!(seconds(&patience, Part::Heartbeat), (30, 300));
        assert_eq!(seconds(&patience, Part::FirstStep), (600, 6000));
        patience.learn_step(Duration::from_millis(50));
        assert_eq!(seconds(&patience, Part::Step), (30, 300));
        assert_eq!(seconds(&patience, eval.clone()), (600, 6000));
        patience.learn_silence(&eval, SECOND * 2);
        assert_eq!(seconds(&patience, eval.clone()), (300, 3000));
        patience.learn_silence(&eval, SECOND * 200);
        assert_eq!(seconds(&patience, eval), (1000, 10_000));
        assert_eq!(seconds(&patience, Part::Step), (30, 300));
    }

    #[test]
    fn a_pause_of_a_hundred_steps_is_within_every_limit_between_steps() {
        for step in [1, 100, 5000].map(Duration::from_millis) {
            let mut patience = Patience::default();
            patience.learn_step(step);
            assert!(patience.limits(&Part::BetweenSteps).idle > step * 100);
            assert!(patience.limits(&Part::Step).busy > step * 100);
        }
    }

    #[test]
    fn a_given_time_out_holds_in_steps_and_spares_a_label_and_a_busy_set_up() {
        let mut patience = Patience::new(Some(SECOND * 5));
        patience.learn_step(SECOND * 2);
        assert_eq!(seconds(&patience, Part::Step), (5, 5));
        assert_eq!(seconds(&patience, Part::SetUp), (5, 6000));
        assert_eq!(seconds(&patience, Part::Section("eval".into())), (600, 6000));
    }
}
