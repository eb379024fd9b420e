//! torchrun's log folder, and the route that the log flags give each worker's streams.

use std::fs::File;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use reknit_base::console::Console;
use reknit_base::error::Error;
use reknit_config::Streams;
use reknit_protocol::runner::Launch;

use super::output::{Route, Stream};
use super::{Job, environment};

/// `<log dir>/<job>_<random>`, or a folder in the job's scratch if no log was asked for.
pub struct LogFolder {
    root: PathBuf,
    kept: bool,
}

pub struct WorkerLogs {
    pub stdout: Route,
    pub stderr: Route,
    pub error_file: PathBuf,
}

impl LogFolder {
    pub fn create(job: &Job, console: &Console) -> Result<Self, Error> {
        let logs = &job.config.logs;
        let to_files = logs.redirects.any() || logs.tee.any();
        let base = match &logs.dir {
            Some(dir) if dir != Path::new("/dev/null") => dir.clone(),
            None if to_files => std::env::temp_dir().join(format!("reknit-logs-{}", job.token)),
            _ => return Ok(Self { root: job.scratch().join("logs"), kept: false }),
        };
        let create = || {
            std::fs::create_dir_all(&base)?;
            let name: String = job.name().replace('/', "_").chars().take(48).collect();
            tempfile::Builder::new()
                .prefix(&format!("{name}_"))
                .rand_bytes(8)
                .permissions(std::fs::Permissions::from_mode(0o700))
                .tempdir_in(std::path::absolute(&base)?)
        };
        let refuse = |error| {
            Error::WrongCall(format!("--log-dir: cannot write to {}: {error}", base.display()))
        };
        let root = create().map_err(refuse)?.keep();
        if logs.dir.is_none() {
            console.say(format!("log files go to {}", root.display()));
        }
        Ok(Self { root, kept: true })
    }

    /// The folder, if it outlives the job.
    pub fn kept(&self) -> Option<&Path> {
        self.kept.then_some(&self.root)
    }

    /// A joiner appends to the files of its seat.
    pub fn open(&self, job: &Job, launch: &Launch) -> io::Result<WorkerLogs> {
        let (logs, rank) = (&job.config.logs, launch.local_rank());
        let attempt = self.root.join(format!("attempt_{}", launch.start.attempt));
        let folder = attempt.join(rank.to_string());
        std::fs::create_dir_all(&folder)?;
        let append = |path: PathBuf| File::options().append(true).create(true).open(path);
        let values = [
            ("role_name", job.config.role.clone()),
            ("rank", launch.holder.seat.to_string()),
            ("local_rank", rank.to_string()),
            ("hostname", reknit_network::peers::host_name()),
        ];
        let prefix = environment::substitute(
            logs.prefix.as_deref().unwrap_or("[${role_name}${local_rank}]:"),
            &values,
        );
        let allowed = logs.shown.as_ref().is_none_or(|shown| shown.contains(&rank));
        let route = |stream, name: &str, pick: fn(Streams) -> bool, needles: &[String]| {
            let (teed, redirected) = (pick(logs.tee.of(rank)), pick(logs.redirects.of(rank)));
            let file = (self.kept && (teed || redirected))
                .then(|| append(folder.join(format!("{name}.log"))));
            let filtered = (self.kept && !needles.is_empty())
                .then(|| append(attempt.join(format!("filtered_{name}.log"))));
            io::Result::Ok(Route {
                stream,
                shown: allowed && (teed || !redirected),
                file: file.transpose()?,
                prefix: teed.then(|| prefix.clone()),
                filtered: filtered
                    .transpose()?
                    .filter(|_| teed)
                    .map(|file| (file, needles.to_vec())),
            })
        };
        Ok(WorkerLogs {
            stdout: route(
                Stream::Stdout,
                "stdout",
                |streams| streams.stdout,
                &logs.stdout_filters,
            )?,
            stderr: route(
                Stream::Stderr,
                "stderr",
                |streams| streams.stderr,
                &logs.stderr_filters,
            )?,
            error_file: folder.join("error.json"),
        })
    }
}
