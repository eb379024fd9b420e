//! One run of the script's first steps, and what its workers wrote down.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, ExitStatus, Stdio};
use std::time::Duration;

use reknit_base::console::plain;
use reknit_base::error::{Doing, Error};
use reknit_events::record::ForecastFields;
use reknit_protocol::Action;
use reknit_protocol::wire::REHEARSAL_VARIABLE;
use serde::{Deserialize, Serialize};

const LAST_LINES: usize = 20;
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// The shim reads these too.
#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub folder: PathBuf,
    /// How many steps to run, from the loop's `start`.
    pub steps: u64,
    /// Seat 0 is killed just before the commit points of these, and `action` is the answer.
    pub kills: Vec<u64>,
    pub action: Option<Action>,
}

/// One tensor or value of the state.
#[derive(Debug, Deserialize)]
pub(super) struct Entry {
    pub(super) name: String,
    pub(super) kind: Kind,
    /// A hash of a tensor, or a value as text.
    pub(super) exact: String,
    /// Sums over parts of a tensor, which are near those of a tensor that is near.
    #[serde(default)]
    pub(super) sums: Vec<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    Setting,
    Gradient,
    /// A parameter that no optimizer updates, as in an average of the weights.
    Follower,
    Other,
}

/// One worker's state after one step.
#[derive(Debug, Deserialize)]
pub(super) struct Record {
    pub(super) step: u64,
    pub(super) seat: u32,
    /// The relative rounding error of the type in which gradients are summed.
    pub(super) epsilon: f64,
    pub(super) entries: Vec<Entry>,
}

/// By step and seat.
pub(super) type Records = BTreeMap<(u64, u32), Record>;

/// A rehearsal that is interrupted takes its trial with it, before it removes the trial's folder.
struct Running(Child);

impl Running {
    async fn wait(mut self) -> Result<ExitStatus, Error> {
        loop {
            match self.0.try_wait().doing("wait for a trial")? {
                Some(status) => return Ok(status),
                None => tokio::time::sleep(LOOK_EVERY).await,
            }
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub(super) struct Trial {
    pub(super) code: Option<i32>,
    pub(super) records: Records,
    /// The last that the job has told of each.
    pub(super) forecast: Option<ForecastFields>,
    pub(super) action: Option<Action>,
    pub(super) is_recoverable: bool,
    /// The end of the job's output, indented.
    pub(super) last_lines: String,
}

impl Trial {
    pub(super) async fn run(orders: &Orders) -> Result<Self, Error> {
        let (records, output) = (orders.folder.join("records"), orders.folder.join("output"));
        std::fs::create_dir_all(&records).doing("make a trial's folder")?;
        let file = File::create(&output).doing("keep a trial's output")?;
        let mut command = std::process::Command::new(std::env::current_exe().doing("find reknit")?);
        reknit_node::runner::tie(&mut command)
            .args(std::env::args_os().skip(1))
            .env(
                REHEARSAL_VARIABLE,
                serde_json::to_string(orders).doing("give a trial its orders")?,
            )
            .stdin(Stdio::null())
            .stdout(file.try_clone().doing("keep a trial's output")?)
            .stderr(file);
        let status = Running(command.spawn().doing("start a trial")?).wait().await?;

        let output = plain(&String::from_utf8_lossy(&std::fs::read(output).unwrap_or_default()));
        let lines: Vec<&str> = output.lines().collect();
        let last = lines[lines.len().saturating_sub(LAST_LINES)..].iter();
        let mut trial = Self {
            code: status.code(),
            records: Records::new(),
            forecast: None,
            action: None,
            is_recoverable: true,
            last_lines: last.map(|line| format!("\n    {line}")).collect(),
        };
        for file in std::fs::read_dir(records).doing("read a trial's records")? {
            let bytes = file.and_then(|file| std::fs::read(file.path())).doing("read a record")?;
            let record: Record = serde_json::from_slice(&bytes).doing("read a record")?;
            trial.records.insert((record.step, record.seat), record);
        }
        // A call that is refused at once leaves no log.
        let _ = reknit_events::read(&orders.folder.join("events.jsonl"), |record| {
            match record.entry {
                reknit_events::Entry::Forecast(forecast) => trial.forecast = Some(forecast),
                reknit_events::Entry::Decision { decision, .. } => {
                    trial.action = Some(decision.action)
                }
                reknit_events::Entry::Constraints(it) => {
                    trial.is_recoverable = it.unrecoverable.is_none()
                }
                _ => {}
            }
            Ok(())
        });
        // Its checkpoints may be large.
        let _ = std::fs::remove_dir_all(&orders.folder);
        Ok(trial)
    }

    /// The first and the last step that was recorded.
    pub(super) fn steps(&self) -> Option<(u64, u64)> {
        Some((self.records.first_key_value()?.0.0, self.records.last_key_value()?.0.0))
    }
}
