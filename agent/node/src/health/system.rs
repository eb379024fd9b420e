//! Memory, disks and temperatures. None of them is a reason to stop training.

use std::time::Duration;

use reknit_config::HealthConfig;
use reknit_protocol::{Need, Source};
use sysinfo::{Components, System};

use super::Shift;

const LOOK_EVERY: Duration = Duration::from_secs(5);

pub(super) fn watch(shift: &mut Shift, config: &HealthConfig) -> Result<(), String> {
    let mut system = System::new().map_err(|error| error.to_string())?;
    let mut components = Components::new_with_refreshed_list().ok();
    let folders = std::env::current_dir().into_iter().chain([std::env::temp_dir()]);
    let folders: Vec<_> = folders.collect();
    shift.repeat(LOOK_EVERY, |chart| {
        let note = |about: &str, problem: Option<String>| {
            chart.note(Source::System, about, problem.map(|text| (Need::Look, text)))
        };
        system.refresh_memory();
        let free = system.available_memory();
        let is_low = system.total_memory() > 0 && free < config.min_free_memory;
        note("memory", is_low.then(|| format!("only {} MiB of memory are left", free >> 20)));
        for folder in &folders {
            // Some file systems give no size at all.
            let disk = rustix::fs::statvfs(folder).ok().filter(|disk| disk.f_blocks > 0);
            let free = disk.map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize));
            let (low, name) =
                (free.filter(|&free| free < config.min_free_disk), folder.display().to_string());
            note(
                &name,
                low.map(|free| format!("only {} MiB are left on the disk of {name}", free >> 20)),
            );
        }
        components.iter_mut().for_each(|components| components.refresh(false));
        for part in components.iter().flatten() {
            let critical = part.critical().filter(|&critical| critical > 0.0);
            let hot =
                part.temperature().filter(|&now| critical.is_some_and(|critical| now >= critical));
            note(
                part.label(),
                hot.map(|now| format!("{} is at {now:.0} C, which is critical", part.label())),
            );
        }
    })
}

/// In bytes, within this process's control group. None where it cannot be told.
pub fn available_memory() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let of_group = system.cgroup_limits().map(|it| it.total_memory.saturating_sub(it.rss));
    (system.total_memory() > 0).then(|| system.available_memory().min(of_group.unwrap_or(u64::MAX)))
}
