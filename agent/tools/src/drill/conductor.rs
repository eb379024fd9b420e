//! Runs a drill: each fault in its turn, and the waits for the job to settle.

use std::rc::Rc;
use std::time::{Duration, Instant};

use reknit_base::error::Error;
use reknit_config::{Blow, DrillConfig, FaultKind, Size, Target};
use reknit_events::Entry;
use reknit_node::operator::Operator;
use reknit_protocol::{Activity, ClusterStatus, NodeId, NodeState, Seat, SeatState, Span};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::aim::{Cocked, Shot};
use super::verdict::{Moment, Verdict};
use super::witnesses::Witnesses;

const LOOK_EVERY: Duration = Duration::from_millis(200);
/// How long a script without steps must run undisturbed to count as settled.
const CALM: Duration = Duration::from_secs(3);
const UNDOING: Duration = Duration::from_secs(3);
const WITNESSES: usize = 3;

/// Why a drill goes no further.
type Halt = String;

pub struct Conductor<'a> {
    config: &'a DrillConfig,
    operator: Rc<Operator>,
    show: &'a dyn Fn(&str),
    rng: fastrand::Rng,
    began: Instant,
    witnesses: Option<Witnesses>,
    held: Vec<(Shot, Instant, UnixStream)>,
    /// The newest; none while no leader answers.
    cluster_status: Option<ClusterStatus>,
    /// Since the last fault was undone: when, and how often the step has changed.
    calm: (Instant, u32),
    step: Option<u64>,
    /// How many seats were kept for absent nodes before the drill. Those are not waited for.
    away_before: usize,
    verdict: Verdict,
}

impl<'a> Conductor<'a> {
    pub async fn new(config: &'a DrillConfig, show: &'a dyn Fn(&str)) -> Result<Self, Error> {
        let operator = Rc::new(Operator::find(config.job.as_deref()).await?);
        let seed = config.scenario.seed.unwrap_or_else(|| fastrand::u32(..));
        let verdict = Verdict::new(&config.scenario, operator.job(), seed);
        let (rng, began) = (fastrand::Rng::with_seed(seed.into()), Instant::now());
        let (held, calm) = (Vec::new(), (began, 0));
        let mut conductor = Self {
            config,
            operator,
            show,
            rng,
            began,
            witnesses: None,
            held,
            cluster_status: None,
            calm,
            step: None,
            away_before: usize::MAX,
            verdict,
        };
        conductor.look().await.map_err(Error::Failed)?;
        if conductor.whole(None).is_none() {
            show("waiting for the job to settle");
            conductor
                .until("settle", |it| it.whole(None).is_some())
                .await
                .map_err(Error::Failed)?;
        }
        Ok(conductor)
    }

    /// Each fault as it would hit the job as that is now, and whether any would end the job.
    pub async fn preview(&mut self) -> Result<(Value, bool), Error> {
        let (mut rng, mut faults, mut ends) = (self.rng.clone(), Vec::new(), false);
        let (cluster_status, scenario) =
            (self.cluster_status.clone().expect("the job has settled"), &self.config.scenario);
        let is_random = |blow: &Blow| {
            matches!(blow.target, Target::RandomRank | Target::RandomNode)
                || blow.kinds.len() > 1
                || blow.every.is_some()
        };
        let seed = scenario
            .faults
            .iter()
            .any(is_random)
            .then(|| format!(", with seed {}", self.verdict.seed));
        (self.show)(&format!(
            "drill {} on job {}{}",
            scenario.name,
            self.operator.job(),
            seed.unwrap_or_default()
        ));
        for (blow, _) in repeats(&scenario.faults) {
            pause(blow, &mut rng);
            let shot = Shot::aim(blow, &cluster_status, &mut rng)?;
            if shot.kind == FaultKind::Reboot && self.operator.nodes == [shot.node.clone()] {
                return Err(Error::WrongCall(format!(
                    "a reboot of node {} would end this command; run it on another node",
                    shot.node
                )));
            }
            let busy = || {
                Error::Failed(format!(
                    "the leader or node {} does not answer; try again",
                    shot.node
                ))
            };
            let Cocked { effect, ends_the_job, .. } =
                shot.cock(&self.operator, &cluster_status, &[]).await?.ok_or_else(busy)?;
            let warning = if ends_the_job { "this would end the job" } else { "likely effect" };
            (self.show)(&format!("  {}", shot.title));
            (self.show)(&format!("    {warning}: {effect}"));
            ends |= ends_the_job;
            faults.push(json!({
                "fault": shot.kind.name(), "node": shot.node, "seats": shot.seats, "text": shot.title,
                "effect": effect, "ends_the_job": ends_the_job,
            }));
        }
        let (name, job, seed) = (&scenario.name, self.operator.job(), self.verdict.seed);
        Ok((
            json!({ "version": 1, "name": name, "job": job, "seed": seed, "dry_run": true, "faults": faults }),
            ends,
        ))
    }

    /// May be cancelled at any time, and `conclude` must follow.
    pub async fn run(&mut self) -> Result<(), Halt> {
        self.until("settle", |it| it.whole(None).is_some()).await?;
        let cluster_status = self.cluster_status.as_ref().expect("the job has settled");
        let mut nodes: Vec<NodeId> =
            cluster_status.members().filter_map(|member| member.node.clone()).collect();
        nodes.dedup();
        nodes.truncate(WITNESSES);
        self.verdict.size_before = cluster_status.ranks();
        self.away_before = seats(cluster_status, SeatState::Away);
        self.verdict.has_steps = cluster_status.activity == Activity::Training;
        self.witnesses =
            Some(Witnesses::call(&self.operator, nodes).await.map_err(|error| error.to_string())?);
        self.began = Instant::now();
        let config = self.config;
        for (number, (blow, is_repeat)) in repeats(&config.scenario.faults).enumerate() {
            let pause = pause(blow, &mut self.rng).map(|pause| Instant::now() + pause);
            match if is_repeat { pause } else { blow.at.map(|at| self.began + at) } {
                Some(due) => {
                    while Instant::now() < due {
                        tokio::time::sleep(LOOK_EVERY.min(due - Instant::now())).await;
                        self.look().await?;
                    }
                }
                None if number > 0 => self.until("settle", |it| it.has_settled(None)).await?,
                None => {}
            }
            self.strike(blow).await?;
        }
        let size = config.scenario.expect.final_size;
        let size =
            size.map(
                |size| if let Size::Ranks(ranks) = size { ranks } else { self.verdict.size_before },
            );
        self.until("settle", |it| it.has_settled(size)).await?;
        self.verdict.has_settled = true;
        Ok(())
    }

    /// A fault that the job could not survive just now waits until it has settled.
    async fn strike(&mut self, blow: &Blow) -> Result<(), Halt> {
        let (rng, mut is_last_try) = (self.rng.clone(), false);
        loop {
            self.until("answer", |it| it.cluster_status.as_ref().is_some_and(|it| it.ranks() > 0))
                .await?;
            let cluster_status = self.cluster_status.as_ref().expect("it has answered");
            let held = self
                .held
                .iter()
                .map(|(shot, ..)| shot)
                .filter(|shot| !matches!(shot.kind, FaultKind::Slow | FaultKind::BitFlip));
            let doomed: Vec<Seat> = held.flat_map(|shot| shot.seats.clone()).collect();
            self.rng = rng.clone();
            let aimed = async {
                let shot = Shot::aim(blow, cluster_status, &mut self.rng)?;
                Ok::<_, Error>((shot.cock(&self.operator, cluster_status, &doomed).await?, shot))
            };
            let problem = match aimed.await {
                Ok((Some(cocked), shot)) if !cocked.ends_the_job || self.config.is_forced => {
                    self.note(
                        Instant::now(),
                        "drill",
                        format!("drill: {}", shot.title),
                        Value::Null,
                    );
                    let stream = cocked.fire().await.map_err(|error| error.to_string())?;
                    let is_over = matches!(shot.kind, FaultKind::Kill | FaultKind::AgentCrash);
                    let end = Instant::now()
                        + if is_over { Duration::ZERO } else { shot.injection.lasts };
                    self.held.push((shot, end, stream));
                    return Ok(());
                }
                Ok((Some(cocked), shot)) => {
                    format!("to {} would now end the job: {}", shot.title, cocked.effect)
                }
                Ok((None, shot)) => format!("the leader or node {} does not answer", shot.node),
                Err(error) => error.to_string(),
            };
            if std::mem::replace(&mut is_last_try, true) {
                return Err(problem);
            }
            self.until("settle", |it| it.has_settled(None)).await?;
        }
    }

    async fn until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) -> Result<(), Halt> {
        let timeout = self.config.scenario.timeout;
        let deadline =
            self.held.iter().map(|(_, end, _)| *end).fold(Instant::now(), Ord::max) + timeout;
        loop {
            self.look().await?;
            if holds(self) {
                return Ok(());
            } else if Instant::now() > deadline {
                let state = self
                    .cluster_status
                    .as_ref()
                    .map_or("without a leader", |it| it.activity.name());
                let nodes =
                    self.cluster_status.iter().flat_map(|cluster_status| &cluster_status.nodes);
                let absent = nodes
                    .filter(|it| !matches!(it.state, NodeState::Seated | NodeState::Spare))
                    .take(3);
                let absent: String = absent
                    .map(|it| format!(", and node {} is {}", it.node, it.state.name()))
                    .collect();
                return Err(format!(
                    "the job did not {what} within {}; it is {state}{absent}",
                    Span(timeout)
                ));
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    async fn look(&mut self) -> Result<(), Halt> {
        self.cluster_status =
            self.operator.status().await.ok().and_then(|status| status.cluster_status);
        let step = self.cluster_status.as_ref().and_then(ClusterStatus::step);
        if step.is_some() && std::mem::replace(&mut self.step, step) != step {
            self.calm.1 += 1;
        }
        while let Some((at, told)) = self.witnesses.as_mut().and_then(Witnesses::poll) {
            let record = told.record();
            let (is_notice, seat) = match &record.entry {
                Entry::Fault(fault) => (true, Some(fault.culprit.seat)),
                Entry::Warning(warning) => (true, warning.seat),
                _ => (false, None),
            };
            for (shot, end, _) in
                self.held.iter_mut().filter(|(shot, ..)| shot.ends_early && is_notice)
            {
                let is_its = record.entry.node() == Some(&shot.node);
                if seat.map_or(is_its, |seat| shot.seats.contains(&seat)) {
                    (*end, shot.ends_early) = (at, false);
                }
            }
            self.verdict.learn(&record.entry, self.step);
            if is_notice || matches!(record.entry, Entry::Decision { .. }) {
                self.calm = (Instant::now(), 0);
            }
            told.line
                .into_iter()
                .for_each(|line| self.note(at, &told.kind, line, record.to_json()));
        }
        let is_missed = |(shot, end, _): &(Shot, Instant, _)| {
            shot.kind == FaultKind::BitFlip && shot.ends_early && *end <= Instant::now()
        };
        if self.held.iter().any(is_missed) {
            return Err("the flipped bit was not found".into());
        }
        self.undo(Some(Instant::now())).await;
        self.verdict.size_after = self
            .cluster_status
            .as_ref()
            .map(ClusterStatus::ranks)
            .filter(|_| !self.verdict.has_ended);
        if self.verdict.has_ended { Err("the job has ended".into()) } else { Ok(()) }
    }

    /// Those that are due by then, or all.
    async fn undo(&mut self, by: Option<Instant>) {
        let due = self.held.extract_if(.., |(_, end, _)| by.is_none_or(|by| *end <= by));
        for (shot, _, mut stream) in due.collect::<Vec<_>>() {
            // The agent closes its side once it has undone the fault.
            let _ = stream.shutdown().await;
            let _ = tokio::time::timeout(UNDOING, stream.read_u8()).await;
            self.calm = (Instant::now(), 0);
            let line = match shot.kind {
                FaultKind::Partition => format!("drill: node {} is linked again", shot.node),
                FaultKind::Slow => "drill: the slowdown is over".into(),
                FaultKind::Freeze if by.is_none() => "drill: the freeze is over".into(),
                _ => continue,
            };
            self.note(Instant::now(), "drill", line, Value::Null);
        }
    }

    /// The cluster status of a job that trains, and waits for no seat or has the size that is `wanted`.
    fn whole(&self, wanted: Option<u32>) -> Option<&ClusterStatus> {
        self.cluster_status.as_ref().filter(|cluster_status| {
            matches!(cluster_status.activity, Activity::Training | Activity::Running)
                && seats(cluster_status, SeatState::Joining) == 0
                && (seats(cluster_status, SeatState::Away) <= self.away_before
                    || wanted == Some(cluster_status.ranks()))
        })
    }

    /// The first new step that workers tell of may have been taken before the fault.
    fn has_settled(&self, wanted: Option<u32>) -> bool {
        let goes_on = |cluster_status: &ClusterStatus| match cluster_status.activity {
            Activity::Running => self.calm.0.elapsed() >= CALM,
            _ => self.calm.1 >= 2,
        };
        self.held.is_empty() && self.whole(wanted).is_some_and(goes_on)
    }

    fn note(&mut self, at: Instant, kind: &str, text: String, record: Value) {
        let entry = Moment {
            at: at.saturating_duration_since(self.began),
            kind: kind.into(),
            text,
            record,
        };
        (self.show)(&entry.to_string());
        self.verdict.timeline.push(entry);
    }

    pub async fn conclude(mut self, halt: Option<Halt>) -> Verdict {
        self.undo(None).await;
        self.verdict.timeline.sort_by_key(|entry| entry.at);
        Verdict { halt, took: self.began.elapsed(), ..self.verdict }
    }
}

fn seats(cluster_status: &ClusterStatus, state: SeatState) -> usize {
    cluster_status.seats.iter().filter(|seat| seat.state == state).count()
}

/// Each fault, and whether it repeats the one before.
fn repeats(faults: &[Blow]) -> impl Iterator<Item = (&Blow, bool)> {
    faults.iter().flat_map(|blow| (0..blow.times).map(move |time| (blow, time > 0)))
}

fn pause(blow: &Blow, rng: &mut fastrand::Rng) -> Option<Duration> {
    blow.every
        .as_ref()
        .map(|range| *range.start() + (*range.end() - *range.start()).mul_f64(rng.f64()))
}
