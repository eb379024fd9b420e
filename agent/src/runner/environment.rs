//! What a worker finds in its environment and its arguments, as under torchrun.

use std::ffi::OsString;
use std::path::Path;

use reknit_protocol::runner::Launch;
use reknit_protocol::wire::{SOCKET_VARIABLE, WORKER_VARIABLE};

use super::{Job, SOCKET_PREFIX};

pub type Variables = Vec<(&'static str, String)>;

/// The folder in which a worker's `multiprocessing` keeps its sockets.
const SCRATCH_VARIABLE: &str = "REKNIT_WORKER_SCRATCH";

/// The variables that are equal for all workers, and so can be set before any import.
pub fn shared(job: &Job) -> Variables {
    let seats = job.seats.to_string();
    let signals: Vec<String> = job.config.signals.iter().map(ToString::to_string).collect();
    let mut variables = vec![
        ("GROUP_RANK", "0".into()),
        ("GROUP_WORLD_SIZE", "1".into()),
        ("ROLE_NAME", job.config.role.clone()),
        ("WORLD_SIZE", seats.clone()),
        ("LOCAL_WORLD_SIZE", seats.clone()),
        ("ROLE_WORLD_SIZE", seats),
        ("MASTER_ADDR", job.config.master_addr.clone()),
        ("TORCHELASTIC_RUN_ID", job.name.clone()),
        ("TORCHELASTIC_SIGNALS_TO_HANDLE", signals.join(",")),
        (SOCKET_VARIABLE, format!("{SOCKET_PREFIX}{}", job.token)),
    ];
    let defaults = [("TORCH_NCCL_ASYNC_ERROR_HANDLING", true), ("OMP_NUM_THREADS", job.seats > 1)];
    let unset =
        defaults.into_iter().filter(|&(name, wanted)| wanted && std::env::var_os(name).is_none());
    variables.extend(unset.map(|(name, _)| (name, "1".into())));
    variables
}

/// What `own` needs to know beyond the launch itself.
pub struct Place<'a> {
    pub port: u16,
    pub hosted_store: bool,
    pub error_file: &'a Path,
    pub scratch: &'a Path,
}

/// The names of all the variables that `own` may set.
pub fn own_names(job: &Job) -> Vec<&'static str> {
    let mut names = vec![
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
    ];
    if job.config.virtual_local_rank {
        names.extend(["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"]);
    }
    names
}

/// The variables that differ from one worker or attempt to the next.
pub fn own(job: &Job, launch: &Launch, place: &Place<'_>) -> Variables {
    let seat = launch.holder.seat.0;
    let local_rank = if job.config.virtual_local_rank { 0 } else { seat };
    let mut values = vec![
        seat.to_string(),
        seat.to_string(),
        local_rank.to_string(),
        place.port.to_string(),
        launch.start.restarts.to_string(),
        launch.start.max_restarts.to_string(),
        if place.hosted_store { "True" } else { "False" }.to_owned(),
        place.error_file.display().to_string(),
        launch.holder.worker.to_string(),
        place.scratch.display().to_string(),
        u8::from(launch.joiner).to_string(),
    ];
    if job.config.virtual_local_rank {
        let device = visible_devices().and_then(|devices| devices.get(seat as usize).cloned());
        let times = if hip_devices().is_some() { 2 } else { 1 };
        values.extend(std::iter::repeat_n(device.unwrap_or_else(|| seat.to_string()), times));
    }
    own_names(job).into_iter().zip(values).collect()
}

fn hip_devices() -> Option<String> {
    std::env::var("HIP_VISIBLE_DEVICES").ok().filter(|devices| !devices.is_empty())
}

/// The devices that reknit itself was limited to, if it was.
pub fn visible_devices() -> Option<Vec<String>> {
    let devices = hip_devices().or_else(|| std::env::var("CUDA_VISIBLE_DEVICES").ok())?;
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
