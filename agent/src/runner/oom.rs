//! Tells a kill for lack of memory from any other SIGKILL, by the kernel's count of such kills.

use std::path::PathBuf;

pub struct OomCounter {
    source: PathBuf,
    seen: u64,
}

impl OomCounter {
    /// Counts for this process's control group if it can, and otherwise for the whole machine.
    pub fn new() -> Self {
        let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let files =
            groups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
                [_, "memory", path] => Some(("/sys/fs/cgroup/memory", path, "memory.oom_control")),
                ["0", "", path] => Some(("/sys/fs/cgroup", path, "memory.events")),
                _ => None,
            });
        // In a container the group is mounted as the root.
        let files = files.flat_map(|(mount, path, file)| {
            [format!("{mount}{path}/{file}"), format!("{mount}/{file}")]
        });
        let mut sources = files.map(|source| Self { source: source.into(), seen: 0 });
        let counter = sources.find(|counter| counter.read().is_some());
        let mut counter = counter.unwrap_or(Self { source: "/proc/vmstat".into(), seen: 0 });
        counter.seen = counter.read().unwrap_or(0);
        counter
    }

    /// Whether there is a kill for memory that no death has been put down to yet.
    pub fn claim(&mut self) -> bool {
        let unclaimed = self.read().is_some_and(|count| count > self.seen);
        self.seen += u64::from(unclaimed);
        unclaimed
    }

    /// Forgets the kills so far, which hit processes that were not workers.
    pub fn reset(&mut self) {
        self.seen = self.read().unwrap_or(self.seen);
    }

    fn read(&self) -> Option<u64> {
        let text = std::fs::read_to_string(&self.source).ok()?;
        text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.trim().parse().ok())
    }
}
