//! The node's health: its sources, the operator's probes, and the node check.
//!
//! Each source has a thread, since any of them may block on the very hardware that it asks about.
//! All of them write to one chart, and the chart tells the leader.

pub mod cgroup;
mod chart;
mod check;
mod device;
mod infiniband;
pub mod kernel_log;
mod nvml;
mod probe;
mod shell;
pub mod sums;
mod system;
pub mod xid;

use std::cell::RefCell;
use std::time::Duration;

use reknit_config::{HealthConfig, Probe};
use reknit_events::Entry;
use reknit_protocol::NodeId;
use reknit_protocol::{HealthIssue, News, Source};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use self::chart::Chart;
pub use self::check::{Depth, Verdict};
pub use self::device::Device;
use self::probe::Prober;
pub use self::system::available_memory;
use reknit_base::error::{Doing, Error};

/// How long a source may take over its first look.
const FIRST_LOOK: Duration = Duration::from_secs(10);

/// Lets a source's thread say that it has had its first look, and tells it when to end.
struct Shift {
    chart: Chart,
    opened: Option<oneshot::Sender<Result<(), String>>>,
}

impl Shift {
    /// Runs `look` with this pause between, until the chart is closed.
    fn repeat(&mut self, pause: Duration, mut look: impl FnMut(&Chart)) -> Result<(), String> {
        while self.chart.is_open() {
            look(&self.chart);
            self.opened.take().map(|opened| opened.send(Ok(())));
            std::thread::sleep(pause);
        }
        Ok(())
    }
}

pub struct Health {
    chart: Chart,
    /// Each built-in source, and why it is absent if it is.
    sources: Vec<(Source, Result<(), String>)>,
    probers: RefCell<(Vec<Prober>, JoinSet<()>)>,
}

impl Health {
    pub async fn start(config: &HealthConfig) -> Result<Self, Error> {
        let mut health =
            Self { chart: Chart::default(), sources: Vec::new(), probers: RefCell::default() };
        let log = kernel_log::Log::open(&config.kernel_log)?;
        // The log says which process an Xid has hit, and NVML does not.
        let has_log = log.is_ok();
        let (limits, sysfs) = (config.clone(), config.sysfs.clone());
        let begun = [
            health.begin(Source::System, move |shift| system::watch(shift, &limits)),
            health.begin(Source::KernelLog, move |shift| log?.watch(shift)),
            health.begin(Source::Cgroup, cgroup::watch),
            health.begin(Source::Nvml, move |shift| nvml::watch(shift, !has_log)),
            health.begin(Source::InfiniBand, move |shift| infiniband::watch(shift, &sysfs)),
        ];
        for begun in begun {
            let (source, opened) = begun?;
            let opened = tokio::time::timeout(FIRST_LOOK, opened).await.ok().and_then(Result::ok);
            health
                .sources
                .push((source, opened.unwrap_or_else(|| Err("it does not answer".into()))));
        }
        health.set_probes(&config.probes)?;
        Ok(health)
    }

    fn begin(
        &self,
        source: Source,
        watch: impl FnOnce(&mut Shift) -> Result<(), String> + Send + 'static,
    ) -> Result<(Source, oneshot::Receiver<Result<(), String>>), Error> {
        let (opened, answer) = oneshot::channel();
        let mut shift = Shift { chart: self.chart.clone(), opened: Some(opened) };
        let work = move || {
            let result = watch(&mut shift);
            shift.opened.map(|opened| opened.send(result));
        };
        std::thread::Builder::new()
            .name(source.name().into())
            .spawn(work)
            .doing("start a thread")?;
        Ok((source, answer))
    }

    /// Nothing changes if any of them cannot be used.
    pub fn set_probes(&self, probes: &[Probe]) -> Result<(), Error> {
        let probers = probe::prepare(probes, &self.chart)?;
        self.chart.forget(Source::Probe, |name| probes.iter().all(|probe| probe.name != name));
        let mut tasks = JoinSet::new();
        for prober in &probers {
            tasks.spawn_local(prober.clone().watch());
        }
        self.probers.replace((probers, tasks));
        Ok(())
    }

    /// From now on `listener` hears of each change, after what is wrong already.
    pub fn tell(&self, listener: UnboundedSender<News>) {
        self.chart.tell(listener);
    }

    /// The device files that the job's workers here use. Until that is known, they may use any.
    pub fn set_devices(&self, names: Option<Vec<String>>) {
        self.chart.set_devices(names);
    }

    /// The worst of what keeps the node from training.
    pub fn bar(&self) -> Option<HealthIssue> {
        self.chart.bar()
    }

    pub fn sources(&self, node: NodeId) -> Entry {
        let present = self.sources.iter().filter(|(_, state)| state.is_ok());
        Entry::HealthSources {
            present: present.map(|(source, _)| source.name().into()).collect(),
            absent: self.absent().map(|(source, why)| (source.into(), why.clone())).collect(),
            probes: self.probers.borrow().0.iter().map(|prober| prober.name().into()).collect(),
            node,
        }
    }

    pub fn absent(&self) -> impl Iterator<Item = (&'static str, &String)> {
        self.sources
            .iter()
            .filter_map(|(source, state)| Some((source.name(), state.as_ref().err()?)))
    }
}

impl Drop for Health {
    fn drop(&mut self) {
        self.chart.close();
    }
}

/// Finds what the config's reader cannot, such as a malformed URL.
pub fn check_probes(probes: &[Probe]) -> Result<(), Error> {
    probe::prepare(probes, &Chart::default()).map(drop)
}
