//! What is wrong with this node now, and what the leader has been told of it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use reknit_protocol::{HealthIssue, Need, News, Source};
use tokio::sync::mpsc::UnboundedSender;

use super::Device;

/// Of what does not bar the node, this much is told in this time, and the same thing only once.
const MAX_TOLD: usize = 16;
const WINDOW: Duration = Duration::from_secs(60);
/// Begins the key of what has happened and will not pass by itself.
pub(super) const LASTING: &str = "\0";

/// A source, and what its finding is about.
type Key = (Source, String);

#[derive(Clone, Default)]
pub(super) struct Chart(Arc<Mutex<Entries>>);

#[derive(Default)]
struct Entries {
    /// As they bear on the job, and as their sources have found them.
    conditions: BTreeMap<Key, HealthIssue>,
    findings: BTreeMap<Key, (HealthIssue, Option<Device>)>,
    devices_in_use: Option<Vec<String>>,
    told: VecDeque<(Instant, Need, String)>,
    listener: Option<UnboundedSender<News>>,
    is_closed: bool,
}

impl Chart {
    /// Something that a source sees once, such as an Xid.
    pub(super) fn happen(&self, health_issue: HealthIssue, device: Option<Device>) {
        let mut entries = self.entries();
        let key = (health_issue.source, format!("{LASTING}{device:?}"));
        if !health_issue.need.bars_the_node() {
            // Counts and addresses differ from one line of a storm to the next.
            let words = health_issue.message.replace(|c: char| c.is_ascii_hexdigit(), "");
            let topic =
                health_issue.xid.map_or(words, |xid| format!("{xid} {:?}", health_issue.pid));
            entries.mention(topic, health_issue);
        } else if entries.findings.get(&key).is_none_or(|(known, _)| known.need < health_issue.need)
        {
            entries.record(key, health_issue, device);
        }
    }

    /// The present state of one thing that a source looks at again and again.
    pub(super) fn note(&self, source: Source, about: &str, problem: Option<(Need, String)>) {
        self.note_device(source, about, None, problem);
    }

    pub(super) fn note_device(
        &self,
        source: Source,
        about: &str,
        device: Option<Device>,
        problem: Option<(Need, String)>,
    ) {
        let Some((need, message)) = problem else {
            return self.forget(source, |other| other == about);
        };
        self.entries().record(
            (source, about.into()),
            HealthIssue::new(source, need, &message),
            device,
        );
    }

    pub(super) fn set_devices(&self, names: Option<Vec<String>>) {
        let mut entries = self.entries();
        entries.devices_in_use = names;
        for (key, (health_issue, device)) in entries.findings.clone() {
            entries.record(key, health_issue, device);
        }
    }

    pub(super) fn forget(&self, source: Source, is_over: impl Fn(&str) -> bool) {
        let mut entries = self.entries();
        let was_barred = entries.bar().is_some();
        entries.conditions.retain(|(of, about), _| *of != source || !is_over(about));
        entries.findings.retain(|(of, about), _| *of != source || !is_over(about));
        entries.lift(was_barred);
    }

    pub(super) fn conditions(&self) -> BTreeMap<Key, HealthIssue> {
        self.entries().conditions.clone()
    }

    /// The worst of what keeps the node from training.
    pub(super) fn bar(&self) -> Option<HealthIssue> {
        self.entries().bar().cloned()
    }

    pub(super) fn tell(&self, listener: UnboundedSender<News>) {
        let mut entries = self.entries();
        entries.listener = Some(listener);
        let mild =
            entries.conditions.values().filter(|health_issue| !health_issue.need.bars_the_node());
        for health_issue in mild.take(MAX_TOLD).chain(entries.bar()) {
            entries.send(News::Unwell(health_issue.clone()));
        }
    }

    pub(super) fn is_open(&self) -> bool {
        !self.entries().is_closed
    }

    pub(super) fn close(&self) {
        self.entries().is_closed = true;
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Entries {
    fn record(&mut self, key: Key, mut health_issue: HealthIssue, device: Option<Device>) {
        self.findings.insert(key.clone(), (health_issue.clone(), device));
        if let Some((device, in_use)) = device.zip(self.devices_in_use.as_ref())
            && health_issue.need.bars_the_node()
            && !in_use.iter().any(|name| device.may_be(name))
        {
            health_issue.need = Need::Look;
            health_issue.message += "; no worker uses that device";
        }
        match self.conditions.insert(key.clone(), health_issue.clone()) {
            Some(known) if known.need == health_issue.need => {}
            _ if health_issue.need.bars_the_node() => self.send(News::Unwell(health_issue)),
            known => {
                self.lift(known.is_some_and(|known| known.need.bars_the_node()));
                self.mention(format!("{key:?}"), health_issue);
            }
        }
    }

    fn bar(&self) -> Option<&HealthIssue> {
        self.conditions
            .values()
            .filter(|health_issue| health_issue.need.bars_the_node())
            .max_by_key(|a| a.need)
    }

    fn lift(&self, was_barred: bool) {
        if was_barred && self.bar().is_none() {
            self.send(News::Well);
        }
    }

    fn mention(&mut self, topic: String, health_issue: HealthIssue) {
        while self.told.pop_front_if(|(at, ..)| at.elapsed() > WINDOW).is_some() {}
        // A flood of warnings must not hide a worker that has to be replaced.
        let alike = || self.told.iter().filter(|(_, need, _)| *need == health_issue.need);
        if alike().count() < MAX_TOLD && alike().all(|(.., told)| *told != topic) {
            self.told.push_back((Instant::now(), health_issue.need, topic));
            self.send(News::Unwell(health_issue));
        }
    }

    fn send(&self, news: News) {
        if let Some(listener) = &self.listener {
            let _ = listener.send(news);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::health::xid;

    fn heard(work: impl Fn(&Chart)) -> Vec<Option<Need>> {
        let (chart, (listener, mut news)) =
            (Chart::default(), tokio::sync::mpsc::unbounded_channel());
        chart.tell(listener);
        work(&chart);
        let need = |news| {
            if let News::Unwell(health_issue) = news { Some(health_issue.need) } else { None }
        };
        std::iter::from_fn(|| news.try_recv().ok()).map(need).collect()
    }

    #[test]
    fn a_node_is_well_only_once_all_that_barred_it_has_passed() {
        let news = heard(|chart| {
            for about in ["a", "a", "b"] {
                chart.note(Source::Probe, about, Some((Need::Quarantine, "it fails".into())));
            }
            chart.note(Source::Probe, "a", None);
            assert!(chart.bar().is_some());
            chart.note(Source::Probe, "b", None);
        });
        assert_eq!(news, [Some(Need::Quarantine), Some(Need::Quarantine), None]);
    }

    #[test]
    fn a_bad_device_bars_the_node_only_once_a_worker_uses_it() {
        let news = heard(|chart| {
            chart.set_devices(Some(vec!["nvidia0".into()]));
            let lost = xid::health_issue(Source::KernelLog, 79, None, "").unwrap();
            chart.happen(lost, Some(Device::gpu(Some(1))));
            assert!(chart.bar().is_none());
            chart.set_devices(Some(vec!["nvidia0".into(), "nvidia1".into()]));
        });
        assert_eq!(news, [Some(Need::Look), Some(Need::Reboot)]);
    }

    #[test]
    fn a_storm_is_cut_short_and_hides_nothing_worse() {
        let news = heard(|chart| {
            let storm =
                (0..1000).map(|pid| (74, pid)).chain([(31, 7), (31, 7), (48, 7), (79, 7), (48, 8)]);
            storm.for_each(|(code, pid)| {
                chart.happen(
                    xid::health_issue(Source::KernelLog, code, Some(pid), "").unwrap(),
                    None,
                )
            });
        });
        assert_eq!(news[..MAX_TOLD], [Some(Need::Look); MAX_TOLD]);
        assert_eq!(news[MAX_TOLD..], [Need::NewProcess, Need::Reset, Need::Reboot].map(Some));
    }
}
