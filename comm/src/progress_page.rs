//! A worker's progress page in shared memory: where it is, whom it waits for, and how long its steps take.
//!
//! A change costs the worker a few stores, and no system call. The reader trusts none of it.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use reknit_protocol::{Epoch, ProgressPage, wire};
use twox_hash::XxHash3_64;

use crate::page::{Fields, HEAD_BYTES, MAX_KEYS, MAX_STEPS, Page};
use crate::tripwire::{self, Tripwire};

pub fn create_progress_page_memory() -> io::Result<OwnedFd> {
    crate::channel::sealed_memory(size_of::<Fields>())
}

/// From the start of one step to that of the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepTime {
    pub epoch: Epoch,
    pub whole: Duration,
    pub computing: Duration,
    pub share: u32,
    pub shards: u32,
}

#[derive(Debug)]
pub struct ProgressPageWriter {
    page: Arc<Page>,
    /// Its `beats` and `calls` are kept apart.
    head: ProgressPage,
    /// For each key, its place in the page and its calls in this epoch.
    keys: HashMap<u64, (usize, u64)>,
}

impl ProgressPageWriter {
    /// The most characters of a name, so that any head fits.
    pub const MAX_NAME: usize = 100;

    pub fn open(memory: impl AsFd) -> io::Result<Self> {
        let mut writer = Self {
            page: Page::open(memory)?.into(),
            head: ProgressPage::default(),
            keys: HashMap::new(),
        };
        writer.change(|_| {});
        Ok(writer)
    }

    /// Lets the reader know at once when this process begins to die.
    pub fn set_tripwire(&self) -> io::Result<()> {
        tripwire::set(Arc::clone(&self.page))
    }

    pub fn head(&self) -> &ProgressPage {
        &self.head
    }

    /// Any change counts as progress, even one that changes nothing.
    pub fn change(&mut self, change: impl FnOnce(&mut ProgressPage)) {
        change(&mut self.head);
        self.publish(|_| {});
    }

    /// Adds calls to a group, none to only make it known. Gives its key and its count.
    pub fn count(&mut self, group: &str, calls: u64) -> (u64, u64) {
        let key = XxHash3_64::oneshot(group.as_bytes());
        (key, self.count_by_key(key, calls))
    }

    pub fn count_by_key(&mut self, key: u64, calls: u64) -> u64 {
        let known = self.keys.len();
        let entry = self.keys.entry(key).or_insert((known, 0));
        entry.1 += calls;
        let ((place, count), keys) = (*entry, self.keys.len());
        self.page.write(|fields| {
            fields.keys.store(keys as u64, Relaxed);
            fields.calls.get(place).into_iter().for_each(|words| store(words, [key, count]));
        });
        count
    }

    /// Every group counts from nothing again.
    pub fn begin_epoch(&mut self, epoch: Epoch) {
        self.keys.values_mut().for_each(|(_, count)| *count = 0);
        (self.head.epoch, self.head.takes_from_any) = (epoch, false);
        let keys = self.keys.len();
        self.publish(|fields| {
            fields.calls.iter().take(keys).for_each(|[_, n]| n.store(0, Relaxed))
        });
    }

    pub fn record(&mut self, StepTime { epoch, whole, computing, share, shards }: StepTime) {
        let [whole, computing] = [whole, computing].map(|time| time.as_nanos() as u64);
        self.page.write(|fields| {
            let place = fields.steps.fetch_add(1, Relaxed) as usize % MAX_STEPS;
            let shares = u64::from(share) << 32 | u64::from(shards);
            store(&fields.ring[place], [epoch.0, whole, computing, shares]);
        });
    }

    fn publish(&mut self, also: impl FnOnce(&Fields)) {
        let mut bytes = [0; HEAD_BYTES];
        let length = wire::encode_into(&self.head, &mut bytes).unwrap_or(0);
        self.page.write(|fields| {
            let words = bytes.as_chunks().0.iter().take(length.div_ceil(8));
            store(&fields.head, words.copied().map(u64::from_le_bytes));
            also(fields);
        });
    }
}

fn store(place: &[AtomicU64], words: impl IntoIterator<Item = u64>) {
    place.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
}

fn load<const N: usize>(place: &[AtomicU64; N]) -> [u64; N] {
    place.each_ref().map(|word| word.load(Relaxed))
}

#[derive(Debug)]
pub struct ProgressPageReader {
    page: Arc<Page>,
    steps_read: u64,
}

impl ProgressPageReader {
    pub fn open(memory: impl AsFd) -> io::Result<Self> {
        Ok(Self { page: Page::open(memory)?.into(), steps_read: 0 })
    }

    pub fn watch_tripwire(&self, tripped: impl FnOnce() + Send + 'static) -> io::Result<Tripwire> {
        Tripwire::watch(Arc::clone(&self.page), tripped)
    }

    pub fn beats(&self) -> u64 {
        self.page.beats()
    }

    /// None while it is being written, and if it is malformed.
    pub fn progress_page(&self) -> Option<ProgressPage> {
        let (beats, (head, calls)) = self.page.read(|fields| {
            let calls = fields.calls.get(..(fields.keys.load(Relaxed) as usize).min(MAX_KEYS + 1));
            let calls = calls.map(|calls| calls.iter().map(|words| load(words).into()).collect());
            (load(&fields.head).map(u64::to_le_bytes), calls)
        })?;
        Some(ProgressPage { beats, calls, ..wire::decode(head.as_flattened()).ok()? })
    }

    /// How many steps have ended since the last call, and the latest of them.
    pub fn new_steps(&mut self) -> (u64, Vec<StepTime>) {
        let seen =
            self.page.read(|fields| (fields.steps.load(Relaxed), fields.ring.each_ref().map(load)));
        let Some((_, (steps, ring))) = seen else { return (0, Vec::new()) };
        let new = steps.saturating_sub(std::mem::replace(&mut self.steps_read, steps));
        let step = |number: u64| {
            let [epoch, whole, computing, shares] = ring[number as usize % MAX_STEPS];
            let [whole, computing] = [whole, computing].map(Duration::from_nanos);
            let (share, shards) = ((shares >> 32) as u32, shares as u32);
            StepTime { epoch: Epoch(epoch), whole, computing, share, shards }
        };
        (new, (steps - new.min(MAX_STEPS as u64)..steps).map(step).collect())
    }
}

#[cfg(test)]
mod tests {
    use reknit_protocol::{Call, Part};

    use super::*;

    fn ends() -> (ProgressPageWriter, ProgressPageReader) {
        let memory = create_progress_page_memory().unwrap();
        (ProgressPageWriter::open(&memory).unwrap(), ProgressPageReader::open(&memory).unwrap())
    }

    #[test]
    fn the_longest_names_fit_and_an_epoch_keeps_the_groups_but_not_their_counts() {
        let (mut writer, reader) = ends();
        let name = "\u{1f600}".repeat(ProgressPageWriter::MAX_NAME);
        let (key, number) = writer.count(&name, 1);
        let call = Call {
            kind: "reduce_scatter".into(),
            group: name.clone(),
            key,
            number,
            ..Call::default()
        };
        writer
            .change(|head| (head.part, head.last_call) = (Part::Section(name), Some(call.clone())));
        let progress_page = reader.progress_page().unwrap();
        assert_eq!(
            (progress_page.last_call, progress_page.calls),
            (Some(call), Some(vec![(key, 1)]))
        );
        writer.begin_epoch(Epoch(1));
        assert_eq!(reader.progress_page().unwrap().calls, Some(vec![(key, 0)]));
        for group in 0..MAX_KEYS {
            writer.count(&group.to_string(), 0);
        }
        assert_eq!(reader.progress_page().unwrap().calls, None);
    }

    #[test]
    fn a_reader_never_sees_half_a_change() {
        let (mut writer, reader) = ends();
        let part = |step: u64| Part::Phase(step.to_string().repeat(step as usize % 9));
        let writing = std::thread::spawn(move || {
            (0..200_000).for_each(|step| {
                writer.change(|head| (head.step, head.part) = (Some(step), part(step)))
            });
        });
        while !writing.is_finished() {
            if let Some(ProgressPage { step: Some(step), part: seen, .. }) = reader.progress_page()
            {
                assert_eq!(seen, part(step));
            }
        }
        assert_eq!(reader.progress_page().unwrap().step, Some(199_999));
    }
}
