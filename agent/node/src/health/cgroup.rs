//! The kernel's counts of what it has done to this process's control group.

use std::cell::Cell;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use reknit_protocol::{HealthIssue, Need, Source};
use tokio::task::JoinSet;

use super::Shift;

const LOOK_EVERY: Duration = Duration::from_secs(2);
const OOM_KILL: &str = "oom_kill";

pub struct Counter {
    file: PathBuf,
    key: &'static str,
    seen: u64,
}

impl Counter {
    /// Kills for lack of memory: in this control group if it can, and otherwise on the machine.
    pub fn of_oom_kills() -> Self {
        let mut counter = Self::of_own_group().unwrap_or(Self {
            file: "/proc/vmstat".into(),
            key: OOM_KILL,
            seen: 0,
        });
        counter.reset();
        counter
    }

    fn of_own_group() -> Option<Self> {
        Self::in_group("memory", ["memory.oom_control", "memory.events"], OOM_KILL)
    }

    /// The file has one name in version 1 of control groups, and another in version 2.
    fn in_group(controller: &str, [old, new]: [&str; 2], key: &'static str) -> Option<Self> {
        let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
        let files =
            groups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
                [_, name, path] if name == controller => {
                    Some((format!("/sys/fs/cgroup/{name}"), path, old))
                }
                ["0", "", path] => Some(("/sys/fs/cgroup".into(), path, new)),
                _ => None,
            });
        // In a container the group is mounted as the root.
        let mut files = files.flat_map(|(mount, path, file)| {
            [format!("{mount}{path}/{file}"), format!("{mount}/{file}")]
        });
        files.find_map(|file| {
            let counter = Self { file: file.into(), key, seen: 0 };
            Some(Self { seen: counter.read()?, ..counter })
        })
    }

    /// Whether there is one that nothing has been put down to yet.
    pub fn claim(&mut self) -> bool {
        let unclaimed = self.read().is_some_and(|count| count > self.seen);
        self.seen += u64::from(unclaimed);
        unclaimed
    }

    /// Forgets those so far.
    pub fn reset(&mut self) {
        self.seen = self.read().unwrap_or(self.seen);
    }

    fn read(&self) -> Option<u64> {
        count_in(&std::fs::read_to_string(&self.file).ok()?, self.key)
    }
}

fn count_in(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.trim().parse().ok())
}

/// The file for an agent's `OomWatcher`. An agent in another container could not find it by name.
pub fn oom_count() -> Option<File> {
    File::open(Counter::of_own_group()?.file).ok()
}

/// Watches another process's control group, to say why that process has gone.
pub struct OomWatcher {
    file: Rc<File>,
    /// The count at the look before the last.
    earlier: Rc<Cell<Option<u64>>>,
    _task: JoinSet<()>,
}

impl OomWatcher {
    pub fn begin(oom_count: OwnedFd) -> Self {
        let file = Rc::new(File::from(oom_count));
        let (earlier, mut _task) = (Rc::new(Cell::new(Self::kills(&file))), JoinSet::new());
        let (watched, noted) = (Rc::clone(&file), Rc::clone(&earlier));
        _task.spawn_local(async move {
            loop {
                let last = Self::kills(&watched);
                tokio::time::sleep(LOOK_EVERY * 2).await;
                noted.set(last);
            }
        });
        Self { file, earlier, _task }
    }

    fn kills(file: &File) -> Option<u64> {
        let mut bytes = [0; 1024];
        let length = file.read_at(&mut bytes, 0).ok()?;
        count_in(&String::from_utf8_lossy(&bytes[..length]), OOM_KILL)
    }

    pub fn has_just_killed(&self) -> bool {
        Self::kills(&self.file).zip(self.earlier.get()).is_some_and(|(now, earlier)| now > earlier)
    }
}

pub(super) fn watch(shift: &mut Shift) -> Result<(), String> {
    let counters = [
        (Counter::of_own_group(), "has killed a process for lack of memory"),
        (
            Counter::in_group("memory", ["memory.events"; 2], "high"),
            "has held processes back at memory.high",
        ),
        (
            Counter::in_group("pids", ["pids.events"; 2], "max"),
            "has refused a process or a thread at pids.max",
        ),
    ];
    let mut counters: Vec<_> =
        counters.into_iter().filter_map(|(counter, what)| Some((counter?, what))).collect();
    if counters.is_empty() {
        return Err("this process is in no control group with events".into());
    }
    shift.repeat(LOOK_EVERY, |chart| {
        for (counter, what) in &mut counters {
            if counter.claim() {
                counter.reset();
                chart.happen(
                    HealthIssue::new(
                        Source::Cgroup,
                        Need::Look,
                        &format!("in its control group, the kernel {what}"),
                    ),
                    None,
                );
            }
        }
    })
}
