//! The job's pace: how long a step takes, and which rank computes for longer than its peers.

use std::collections::BTreeMap;
use std::time::Duration;

use reknit_protocol::{Cause, Epoch, Holder, Pace, Plan, Time, WorkerId};

use crate::Rulebook;
use crate::layout::Layout;

/// How often the usual pace of each position is worked out anew. It takes a walk of all workers.
const COMPARE_EVERY: Duration = Duration::from_secs(1);
/// A straggler is slow in at least this many steps, by at least this much, and by a tenth of a step.
const MIN_STEPS: u32 = 10;
const MIN_EXCESS: Duration = Duration::from_millis(5);
/// One that stays slow is told of again after this many windows.
const REPEAT_AFTER: u32 = 10;

#[derive(Clone, Debug)]
struct Paced {
    position: u32,
    pace: Pace,
    /// Since when it has been slow without a break, and for how many steps.
    slow: Option<(Time, u32)>,
    told: Option<Time>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Paces {
    epoch: Epoch,
    workers: BTreeMap<WorkerId, Paced>,
    /// For each position with several workers, the median time for a step and for a shard.
    usual: BTreeMap<u32, (Duration, Duration)>,
    compared: Option<Time>,
    /// The latest step for each number of replicas, and the shards in a step.
    steps: BTreeMap<u32, Duration>,
    shards: u32,
}

fn per_shard(pace: &Pace) -> Duration {
    pace.computing / pace.share.max(1)
}

impl Paces {
    pub(crate) fn learn(
        &mut self,
        plan: &Plan,
        holder: &Holder,
        pace: Pace,
        book: &Rulebook,
        now: Time,
    ) -> Option<Cause> {
        if pace.epoch != plan.epoch {
            return None;
        }
        if std::mem::replace(&mut self.epoch, pace.epoch) != pace.epoch {
            (self.workers, self.usual, self.compared) = Default::default();
        }
        self.steps.insert(plan.replicas.len() as u32, pace.step);
        self.shards = pace.shards;
        let position = Layout::of(plan.start).position(holder.seat);
        let new = Paced { position, pace, slow: None, told: None };
        self.workers.entry(holder.worker).or_insert(new).pace = pace;
        if self.compared.is_none_or(|at| at + COMPARE_EVERY <= now) {
            self.compare(now);
        }
        let (&(usual, usual_shard), worker) =
            (self.usual.get(&position)?, self.workers.get_mut(&holder.worker)?);
        // Shares may differ by a shard, so it must be slow by both measures.
        let is_slow = pace.computing > usual.mul_f64(book.straggler_ratio)
            && per_shard(&pace) > usual_shard.mul_f64(book.straggler_ratio)
            && pace.computing >= usual + MIN_EXCESS.max(pace.step / 10);
        worker.slow = is_slow
            .then(|| worker.slow.map_or((now, 0), |(since, steps)| (since, steps + pace.steps)));
        let (since, steps) = worker.slow?;
        let is_news = worker.told.is_none_or(|at| at + book.straggler_window * REPEAT_AFTER <= now);
        (since + book.straggler_window <= now && steps >= MIN_STEPS && is_news).then(|| {
            worker.told = Some(now);
            Cause::Slow { computing: pace.computing, usual }
        })
    }

    /// Whether it has been told of, and is still slow.
    pub(crate) fn is_straggler(&self, worker: WorkerId) -> bool {
        self.workers.get(&worker).is_some_and(|paced| paced.slow.is_some() && paced.told.is_some())
    }

    fn compare(&mut self, now: Time) {
        let mut positions: BTreeMap<u32, Vec<&Pace>> = BTreeMap::new();
        self.workers.values().for_each(|w| positions.entry(w.position).or_default().push(&w.pace));
        // Of two middle ones the lower, so that of two workers the slow one is not the yardstick.
        let median = |mut times: Vec<Duration>| {
            let middle = (times.len() - 1) / 2;
            *times.select_nth_unstable(middle).1
        };
        let usual = |paces: &[&Pace]| {
            let of =
                |time: fn(&Pace) -> Duration| median(paces.iter().map(|pace| time(pace)).collect());
            (of(|pace| pace.computing), of(per_shard))
        };
        let several = positions.iter().filter(|(_, paces)| paces.len() > 1);
        self.usual = several.map(|(&position, paces)| (position, usual(paces))).collect();
        self.compared = Some(now);
    }

    /// How long a step takes with this many replicas. A size that has not run is worked out from
    /// the nearest that has, by the shards of the largest share.
    pub(crate) fn step_with(&self, replicas: u32) -> Option<Duration> {
        let (&known, &step) =
            self.steps.iter().min_by_key(|(known, _)| known.abs_diff(replicas))?;
        let share = |replicas: u32| f64::from(self.shards.max(1).div_ceil(replicas.max(1)));
        Some(step.mul_f64(share(replicas) / share(known))).filter(|step| !step.is_zero())
    }
}
