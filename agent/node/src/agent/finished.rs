//! Keeps a job that has succeeded from being trained again, which would overwrite its results.
//!
//! A store may be gone by the time that a supervisor starts a node again, so each supervised node
//! keeps a note of its own.

use std::path::{Path, PathBuf};

use reknit_protocol::agent::IfFinished;

/// `job` is its `--rdzv-id`, if it has one.
pub(super) fn answer(job: Option<&str>, is_supervised: bool) -> IfFinished {
    match job {
        None => IfFinished::BeginAnew,
        Some(job) if is_supervised => IfFinished::Succeed(line(job)),
        Some(job) => IfFinished::Refuse(line(job)),
    }
}

fn line(job: &str) -> String {
    format!(
        "job {job} has already succeeded, so nothing is run; to begin anew, give another --rdzv-id"
    )
}

pub(super) struct Note(PathBuf);

impl Note {
    pub(super) fn of(job: &str, state_dir: &Path) -> Self {
        let name = twox_hash::XxHash3_64::oneshot(job.as_bytes());
        Self(state_dir.join(format!("succeeded-{name:016x}")))
    }

    /// What to say instead of running the job, if that has succeeded.
    pub(super) fn read(&self, job: &str) -> Option<String> {
        self.0
            .exists()
            .then(|| format!("{} (this node knows it from {})", line(job), self.0.display()))
    }

    pub(super) fn write(&self) -> Result<(), String> {
        reknit_base::state::folder(self.0.parent()).map_err(|error| error.to_string())?;
        reknit_base::state::replace(&self.0, b"").map(drop).map_err(|error| error.to_string())
    }
}
