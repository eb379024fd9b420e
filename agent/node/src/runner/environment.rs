//! What a worker finds in its environment and its arguments, as under torchrun.

use std::ffi::OsString;
use std::path::Path;

use reknit_protocol::runner::Launch;
use reknit_protocol::wire::{SOCKET_VARIABLE, WORKER_VARIABLE};
use reknit_protocol::{Place, Seat, StoreAddress};

use super::{Job, SOCKET_PREFIX};

pub type Variables = Vec<(&'static str, String)>;

/// The folder in which a worker's `multiprocessing` keeps its sockets.
const SCRATCH_VARIABLE: &str = "REKNIT_WORKER_SCRATCH";

/// The names of `about_the_job`'s values. Among nodes, they are known only when a worker starts.
const ABOUT_THE_JOB: [&str; 6] = [
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "WORLD_SIZE",
    "ROLE_WORLD_SIZE",
    "MASTER_ADDR",
    "TORCHELASTIC_RUN_ID",
];
/// Gloo would listen where the host's name points, which may be nowhere, or loopback.
const INTERFACE_VARIABLE: &str = "GLOO_SOCKET_IFNAME";

fn about_the_job(job: &Job, place: Place, master: &str) -> Variables {
    let numbers =
        [place.block, place.nodes, place.seats, place.seats].map(|number| number.to_string());
    ABOUT_THE_JOB
        .into_iter()
        .zip(numbers.into_iter().chain([master.into(), job.name().into()]))
        .collect()
}

/// The variables that are equal for all workers, and so can be set before any import.
pub fn shared(job: &Job) -> Variables {
    let signals: Vec<String> = job.config.signals.iter().map(ToString::to_string).collect();
    let mut variables = vec![
        ("ROLE_NAME", job.config.role.clone()),
        ("LOCAL_WORLD_SIZE", job.seats.to_string()),
        ("TORCHELASTIC_SIGNALS_TO_HANDLE", signals.join(",")),
        (SOCKET_VARIABLE, format!("{SOCKET_PREFIX}{}", job.token)),
        ("REKNIT_WORKER_PLANE", job.config.plane.into()),
        ("REKNIT_WORKER_SNAPSHOT_MEMORY", or_auto(job.config.snapshot_memory)),
        ("REKNIT_WORKER_SNAPSHOT_EVERY", or_auto(job.config.snapshot_every)),
    ];
    if job.is_alone() {
        let place = Place { block: 0, first_seat: Seat(0), nodes: 1, seats: job.seats };
        variables.extend(about_the_job(job, place, &job.config.master_addr));
    }
    let defaults = [("TORCH_NCCL_ASYNC_ERROR_HANDLING", true), ("OMP_NUM_THREADS", job.seats > 1)];
    let unset =
        defaults.into_iter().filter(|&(name, wanted)| wanted && std::env::var_os(name).is_none());
    variables.extend(unset.map(|(name, _)| (name, "1".into())));
    variables
}

fn or_auto(number: Option<impl ToString>) -> String {
    number.map_or("auto".into(), |number| number.to_string())
}

/// What `own` needs to know beyond the launch itself.
pub struct Surroundings<'a> {
    pub store_address: &'a StoreAddress,
    pub interface: Option<&'a str>,
    pub error_file: &'a Path,
    pub scratch: &'a Path,
}

const ABOUT_THE_WORKER: [&str; 12] = [
    "RANK",
    "ROLE_RANK",
    "LOCAL_RANK",
    "MASTER_PORT",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_MAX_RESTARTS",
    "TORCHELASTIC_USE_AGENT_STORE",
    "TORCHELASTIC_ERROR_FILE",
    WORKER_VARIABLE,
    SCRATCH_VARIABLE,
    "REKNIT_JOINER",
    "REKNIT_WORKER_SOURCES",
];
const CUDA_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
/// Each counts only where it is set, or where its driver has this file.
const OTHER_DEVICES: [(&str, Option<&str>); 2] =
    [("HIP_VISIBLE_DEVICES", None), ("ASCEND_RT_VISIBLE_DEVICES", Some("/dev/davinci_manager"))];

/// The names of all the variables that `own` may set.
pub fn own_names(job: &Job) -> Vec<&'static str> {
    let devices = device_variables().filter(|_| job.config.virtual_local_rank);
    let of_nodes =
        ABOUT_THE_JOB.into_iter().chain([INTERFACE_VARIABLE]).filter(|_| !job.is_alone());
    ABOUT_THE_WORKER.into_iter().chain(devices).chain(of_nodes).collect()
}

/// The variables that differ from one worker or attempt to the next.
pub fn own(job: &Job, launch: &Launch, around: &Surroundings<'_>) -> Variables {
    let (seat, local_rank) = (launch.holder.seat, launch.local_rank());
    // Where the founders of this start keep the script's files, for its joiners.
    let sources =
        job.scratch().join(format!("sources-{}-{}", launch.start.run.0, launch.start.attempt));
    let values = [
        seat.to_string(),
        seat.to_string(),
        if job.config.virtual_local_rank { 0 } else { local_rank }.to_string(),
        around.store_address.address.port.to_string(),
        launch.start.restarts.to_string(),
        launch.start.max_restarts.to_string(),
        if around.store_address.hosted { "True" } else { "False" }.to_owned(),
        around.error_file.display().to_string(),
        launch.holder.worker.to_string(),
        around.scratch.display().to_string(),
        u8::from(launch.joiner).to_string(),
        sources.display().to_string(),
    ];
    let mut variables: Variables = ABOUT_THE_WORKER.into_iter().zip(values).collect();
    if job.config.virtual_local_rank {
        let device =
            visible_devices().and_then(|devices| devices.get(local_rank as usize).cloned());
        let names = device_variables();
        variables
            .extend(names.zip(std::iter::repeat(device.unwrap_or_else(|| local_rank.to_string()))));
    }
    if !job.is_alone() {
        variables.extend(about_the_job(job, launch.place, &around.store_address.address.host));
    }
    let interface = around.interface.filter(|_| std::env::var_os(INTERFACE_VARIABLE).is_none());
    variables.extend(interface.map(|name| (INTERFACE_VARIABLE, name.to_owned())));
    variables
}

/// Those that limit a process to some devices. The last that is set counts.
fn device_variables() -> impl DoubleEndedIterator<Item = &'static str> {
    let others = OTHER_DEVICES.into_iter().filter(|(name, file)| {
        std::env::var_os(name).is_some_and(|it| !it.is_empty())
            || file.is_some_and(|file| std::path::Path::new(file).exists())
    });
    [CUDA_DEVICES].into_iter().chain(others.map(|(name, _)| name))
}

/// The devices that reknit itself was limited to, if it was.
pub fn visible_devices() -> Option<Vec<String>> {
    let devices = device_variables().rev().find_map(|name| std::env::var(name).ok())?;
    Some(devices.split(',').map(|device| device.trim().to_owned()).collect())
}

/// The program's arguments, with `${local_rank}` filled in.
pub fn arguments(job: &Job, local_rank: u32) -> Vec<OsString> {
    let values = [("local_rank", local_rank.to_string())];
    let fill = |arg: &OsString| {
        arg.to_str().map_or_else(|| arg.clone(), |arg| substitute(arg, &values).into())
    };
    job.config.program.args.iter().map(fill).collect()
}

/// Fills in `$name` and `${name}`, and leaves unknown names, as Python's `string.Template` does.
pub fn substitute(template: &str, values: &[(&str, String)]) -> String {
    let (mut text, mut rest) = (String::new(), template);
    while let Some((before, after)) = rest.split_once('$') {
        text += before;
        let word_ends =
            |rest: &&str| !rest.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_');
        let known = values.iter().find_map(|(name, value)| {
            let braced =
                after.strip_prefix('{').and_then(|rest| rest.strip_prefix(name)?.strip_prefix('}'));
            Some((value.as_str(), braced.or_else(|| after.strip_prefix(name).filter(word_ends))?))
        });
        let (value, unread) = known.unwrap_or(("$", after.strip_prefix('$').unwrap_or(after)));
        text += value;
        rest = unread;
    }
    text + rest
}

#[cfg(test)]
mod tests {
    use super::substitute;

    #[test]
    fn templates_are_filled_as_python_fills_them() {
        let filled = substitute("${rank}x $rank $ranks $$rank ${other} $", &[("rank", "3".into())]);
        assert_eq!(filled, "3x 3 $ranks $rank ${other} $");
    }
}
