//! Tells of events: one line each for people, and JSON Lines for programs.

mod file;
mod forecast;
mod identity;
mod json;
mod lines;
mod read;

pub use forecast::{TRY_A_REHEARSAL, line as forecast_line};
pub use identity::Identities;
pub use json::{
    decision as decision_fields, ended as ended_fields, fields, forecast as forecast_fields,
    milliseconds,
};
pub use lines::{count, line, numbers, ranges, stack, who};
pub use read::read;
use reknit_config::EventFile;
use reknit_protocol::{Event, Fault, NodeChange, Outcome, Progress, Remark};
use serde_json::{Value, json};

use self::file::LogFile;
use crate::console::Console;
use crate::error::Error;

/// The version of the format. Fields and kinds of events may be added without a new one.
pub const VERSION: u32 = 1;

/// An event as it stands in the log.
pub fn record(job: &str, kind: &str, fields: Value) -> Value {
    let time = format!("{:.6}", jiff::Timestamp::now());
    json::joined(json!({ "version": VERSION, "time": time, "job": job, "event": kind }), fields)
}

pub struct EventLog {
    file: Option<LogFile>,
    job: String,
    console: Console,
    failing: bool,
    /// An operator has stopped the job.
    pub was_stopped: bool,
    pub progress: Option<Progress>,
}

impl EventLog {
    pub fn open(config: Option<&EventFile>, job: &str, console: &Console) -> Result<Self, Error> {
        let open = |config: &EventFile| {
            LogFile::open(config).map_err(|error| {
                Error::WrongCall(format!(
                    "--events: cannot write to {}: {error}",
                    config.path.display()
                ))
            })
        };
        let (file, job) = (config.map(open).transpose()?, job.to_owned());
        let console = console.clone();
        Ok(Self { file, job, console, failing: false, was_stopped: false, progress: None })
    }

    pub fn rename(&mut self, job: &str) {
        job.clone_into(&mut self.job);
    }

    /// Tells of any event but the end, which has `ended`.
    pub fn tell(&mut self, event: &Event) {
        self.was_stopped |= matches!(event, Event::StopAsked(_));
        if let Event::Progress(progress) = event {
            self.progress = Some(progress.clone());
        }
        let cause = match event {
            Event::Fault { fault, .. } => Some(&fault.cause),
            Event::Warning(warning) => Some(&warning.cause),
            _ => None,
        };
        let is_trouble = matches!(
            event,
            Event::Node {
                change: NodeChange::Silent(_) | NodeChange::Lost(_) | NodeChange::RebootFailed(_),
                ..
            } | Event::Remarked(Remark::NotSaved { .. } | Remark::Alert { .. })
        );
        match lines::line(event) {
            Some(line) if is_trouble || cause.is_some() => self.console.warn(line),
            Some(line) => self.console.say(line),
            None => {}
        }
        cause.and_then(stack).into_iter().for_each(|stack| self.console.write(stack));
        if let Some((kind, fields)) = json::fields(event) {
            self.write(kind, fields);
        }
    }

    /// `fields` are a JSON object.
    pub fn record(&mut self, kind: &str, fields: &str) {
        self.write(kind, serde_json::from_str(fields).unwrap_or_default());
    }

    pub fn ended(&mut self, outcome: &Outcome, root_cause: Option<&Fault>) {
        let fields = json::ended(outcome, root_cause, self.was_stopped, self.progress.as_ref());
        self.write("ended", fields);
    }

    pub fn write(&mut self, kind: &str, fields: Value) {
        let Some(file) = &mut self.file else { return };
        let written = file.append(&record(&self.job, kind, fields).to_string());
        if let (Err(error), false) = (&written, self.failing) {
            self.console.warn(format!("events are being lost, and training goes on: {error}"));
        }
        self.failing = written.is_err();
    }
}
