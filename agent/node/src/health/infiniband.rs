//! The state of InfiniBand and RoCE ports. Many nodes have ports with no cable, so only one that
//! has been active counts.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use reknit_protocol::{Need, Source};

use super::{Device, Shift};

const LOOK_EVERY: Duration = Duration::from_secs(1);
const ACTIVE: &str = "ACTIVE";

pub(super) fn watch(shift: &mut Shift, sysfs: &Path) -> Result<(), String> {
    let class = sysfs.join("class/infiniband");
    if ports(&class).is_empty() {
        return Err(format!("{} has no ports", class.display()));
    }
    // For each port that has been active: its adapter, and whether it was at the last look.
    let mut known = BTreeMap::new();
    shift.repeat(LOOK_EVERY, |chart| {
        let states = ports(&class);
        for (port, _) in states.iter().filter(|(_, state)| *state == ACTIVE) {
            let adapter = || Device::adapter(port.split(' ').next().unwrap_or_default(), sysfs);
            known.entry(port.clone()).or_insert_with(|| (adapter(), true)).1 = true;
        }
        for (port, (adapter, was_active)) in &mut known {
            let state = states.get(port).map_or("gone", String::as_str);
            // A link may blink while it is trained again.
            let is_down = !std::mem::replace(was_active, state == ACTIVE);
            let problem =
                || (Need::Quarantine, format!("InfiniBand {port} was active, and is {state}"));
            chart.note_device(Source::InfiniBand, port, Some(*adapter), is_down.then(problem));
        }
    })
}

/// The state of each, which its file has as in `4: ACTIVE`.
fn ports(class: &Path) -> BTreeMap<String, String> {
    let entries = |folder: &Path| std::fs::read_dir(folder).into_iter().flatten().flatten();
    let of_device = |device: std::fs::DirEntry| {
        entries(&device.path().join("ports")).filter_map(move |port| {
            let state = std::fs::read_to_string(port.path().join("state")).ok()?;
            let name =
                format!("{} port {}", device.file_name().display(), port.file_name().display());
            Some((name, state.rsplit(':').next()?.trim().to_owned()))
        })
    };
    entries(class).flat_map(of_device).collect()
}
