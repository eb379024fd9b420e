//! The agent's metrics. Every agent counts the whole job's events, and times its own workers.

use std::collections::HashMap;
use std::time::{SystemTime, UNIX_EPOCH};

use prometheus::core::Collector;
use prometheus::{CounterVec, GaugeVec, Histogram, HistogramOpts, Opts, Registry, TextEncoder};
use reknit_events::Entry;
use reknit_protocol::{Action, Cause, Phase};

use super::{Job, StatusCache};

const STALL_BUCKETS: [f64; 12] = [0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 30., 60., 300., 900.];
const NODE_CHANGES: [&str; 8] =
    ["lost", "leads", "seated", "drained", "quarantined", "barred", "given_up", "rebooted"];

/// They count for as long as the process lives, through any number of jobs.
pub struct Metrics {
    faults: CounterVec,
    warnings: CounterVec,
    decisions: CounterVec,
    nodes: CounterVec,
    checkpoints: CounterVec,
    phases: CounterVec,
    stalls: Histogram,
    pub undelivered: CounterVec,
}

/// Prometheus sees no increase in a series whose first value is 1, so each starts at 0.
fn counters(name: &str, help: &str, label: &str, values: &[&str]) -> CounterVec {
    let counters = CounterVec::new(Opts::new(name, help), &[label]).expect("a valid name");
    values.iter().for_each(|value| drop(counters.with_label_values(&[value])));
    counters
}

impl Default for Metrics {
    fn default() -> Self {
        let actions = [&Action::OF_RULES.map(Action::name)[..], &[Action::Redo.name()]].concat();
        let phases = Phase::ALL.map(Phase::name);
        let stalls = HistogramOpts::new("stall_seconds", "Waits for a recovery, or for joiners");
        Self {
            faults: counters(
                "faults_total",
                "Lost workers; a lost node counts once",
                "cause",
                &Cause::NAMES,
            ),
            warnings: counters(
                "warnings_total",
                "Symptoms that were left to run",
                "cause",
                &["hung", "slow", "unhealthy", "corrupt"],
            ),
            decisions: counters("decisions_total", "Answers to faults", "action", &actions),
            nodes: counters(
                "node_changes_total",
                "What has happened to nodes",
                "change",
                &NODE_CHANGES,
            ),
            checkpoints: counters(
                "checkpoints_total",
                "Checkpoints that were tried",
                "result",
                &["saved", "failed"],
            ),
            phases: counters(
                "stall_phase_seconds_total",
                "The time in stalls, by phase",
                "phase",
                &phases,
            ),
            stalls: Histogram::with_opts(stalls.buckets(STALL_BUCKETS.into()))
                .expect("a valid name"),
            undelivered: counters(
                "undelivered_total",
                "Events that could not be posted",
                "to",
                &["webhook", "kubernetes"],
            ),
        }
    }
}

impl Metrics {
    pub(super) fn count(&self, entry: &Entry) {
        let (counters, value) = match entry {
            Entry::Fault(fault) => (&self.faults, fault.culprit.cause.name.as_str()),
            Entry::Warning(warning) => (&self.warnings, warning.cause.name.as_str()),
            Entry::Decision { decision, .. } => (&self.decisions, decision.action.name()),
            Entry::CheckpointSaved { .. } => (&self.checkpoints, "saved"),
            Entry::CheckpointFailed { .. } => (&self.checkpoints, "failed"),
            Entry::NodeLost(_) => (&self.nodes, "lost"),
            Entry::NodeLeads(_) => (&self.nodes, "leads"),
            Entry::NodeSeated(_) => (&self.nodes, "seated"),
            Entry::NodeDrained(_) => (&self.nodes, "drained"),
            Entry::NodeQuarantined(_) => (&self.nodes, "quarantined"),
            Entry::NodeBarred(_) => (&self.nodes, "barred"),
            Entry::NodeGivenUp(_) => (&self.nodes, "given_up"),
            Entry::NodeRebooted(_) => (&self.nodes, "rebooted"),
            Entry::Recovered(stall) | Entry::Grown(stall) => {
                for (phase, time) in &stall.phases_ms {
                    self.phases.with_label_values(&[phase.name()]).inc_by(time / 1000.0);
                }
                return self.stalls.observe(stall.stall_ms / 1000.0);
            }
            _ => return,
        };
        counters.with_label_values(&[value]).inc();
    }
}

impl StatusCache {
    /// In Prometheus' text format.
    pub fn scrape(&self) -> prometheus::Result<String> {
        let names = |job: &Job| {
            [("job_name".into(), job.name.clone()), ("node_name".into(), job.node.to_string())]
        };
        let registry =
            Registry::new_custom(Some("reknit".into()), self.with(names).map(HashMap::from))?;
        let Metrics {
            faults,
            warnings,
            decisions,
            nodes,
            checkpoints,
            phases,
            stalls,
            undelivered,
        } = &self.metrics;
        let counters = [faults, warnings, decisions, nodes, checkpoints, phases, undelivered];
        let collectors = counters.map(|counters| Box::new(counters.clone()) as Box<dyn Collector>);
        collectors.into_iter().try_for_each(|collector| registry.register(collector))?;
        registry.register(Box::new(stalls.clone()))?;
        let has_job = f64::from(u8::from(self.with(|_| ()).is_some()));
        let version = [(env!("CARGO_PKG_VERSION").to_owned(), 1.0)];
        gauges(&registry, ("build_info", "The release"), &["version"], version)?;
        gauge(&registry, ("has_job", "1 while the agent serves a job"), Some(has_job))?;
        // With a job, the registry itself gives every metric its name.
        if let Some((name, at)) = self.finished.borrow().clone() {
            let about = ("job_finish_time_seconds", "When the job succeeded or was stopped");
            match self.with(|job| job.name == name) {
                None => gauges(&registry, about, &["job_name"], [(name, seconds(at))])?,
                Some(is_same) => gauge(&registry, about, is_same.then(|| seconds(at)))?,
            }
        }
        self.with(|job| gauges_of(job, &registry)).transpose()?;
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}

fn seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

fn gauges(
    registry: &Registry,
    (name, help): (&str, &str),
    label: &[&str],
    values: impl IntoIterator<Item = (String, f64)>,
) -> prometheus::Result<()> {
    let gauges = GaugeVec::new(Opts::new(name, help), label)?;
    for (labelled, value) in values {
        gauges.with_label_values(&[labelled][..label.len()]).set(value);
    }
    registry.register(Box::new(gauges))
}

fn gauge(registry: &Registry, about: (&str, &str), value: Option<f64>) -> prometheus::Result<()> {
    gauges(registry, about, &[], value.map(|value| (String::new(), value)))
}

fn gauges_of(job: &Job, registry: &Registry) -> prometheus::Result<()> {
    let (flag, plan) = (|is: bool| Some(f64::from(u8::from(is))), job.plan.as_deref());
    let newest = job.paces.values().max_by_key(|(at, _)| *at);
    let all = [
        ("job_start_time_seconds", "When this agent took the job up", Some(seconds(job.began))),
        ("leads", "1 on the leader's node", flag(job.ties.leads)),
        ("has_leader", "1 while this node hears a leader", flag(job.ties.has_leader)),
        (
            "store_away",
            "1 while the store does not answer",
            flag(job.ties.store_is_away || job.reach.is_none()),
        ),
        ("epoch", "The number of the newest plan", plan.map(|it| it.epoch.0 as f64)),
        ("ranks", "The job's present size", plan.map(|it| it.members.len() as f64)),
        ("seats", "The job's full size", plan.map(|it| it.start.seats.into())),
        (
            "restarts",
            "How much of --max-restarts is spent",
            plan.map(|it| it.start.restarts.into()),
        ),
        ("holding", "1 while no step may begin", plan.and_then(|it| flag(it.hold))),
        (
            "step",
            "The step that this node's workers are in",
            newest.and_then(|(_, pace)| Some(pace.at? as f64)),
        ),
        (
            "step_age_seconds",
            "Since they last told of a step",
            newest.map(|(at, _)| at.elapsed().as_secs_f64()),
        ),
    ];
    all.into_iter().try_for_each(|(name, help, value)| gauge(registry, (name, help), value))?;
    let seated = || {
        let seat = |worker| Some(plan?.holder(worker)?.seat.to_string());
        job.paces.iter().filter_map(move |(&worker, (_, pace))| Some((seat(worker)?, pace)))
    };
    let steps = seated().map(|(seat, pace)| (seat, pace.step.as_secs_f64()));
    gauges(registry, ("step_seconds", "The median of a worker's latest steps"), &["seat"], steps)?;
    let computing = seated().map(|(seat, pace)| (seat, pace.computing.as_secs_f64()));
    gauges(
        registry,
        ("computing_seconds", "The part of that in which it waits for nobody"),
        &["seat"],
        computing,
    )
}
