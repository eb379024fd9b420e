//! Tells of events: one line each for people, and JSON Lines for programs.

mod cause;
mod convert;
mod file;
mod forecast;
mod identity;
mod lines;
mod read;
pub mod record;

use reknit_config::EventFile;
use reknit_protocol::{Event, Fault, NodeChange, Outcome, Progress, Remark};

pub use self::cause::CauseFields;
pub use self::convert::milliseconds;
use self::file::LogFile;
pub use self::forecast::{TRY_A_REHEARSAL, line as forecast_line};
pub use self::identity::Identities;
pub use self::lines::{count, line, numbers, ranges, stack, who};
pub use self::read::read;
pub use self::record::{Entry, Record};
use reknit_base::console::Console;
use reknit_base::error::Error;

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
        Entry::of(event).into_iter().for_each(|entry| self.write(entry));
    }

    /// For one of the agent's own entries, which come as JSON.
    pub fn write_json(&mut self, entry: &str) {
        serde_json::from_str(entry).into_iter().for_each(|entry| self.write(entry));
    }

    pub fn ended(&mut self, outcome: &Outcome, root_cause: Option<&Fault>) {
        self.write(Entry::of_end(outcome, root_cause, self.was_stopped, self.progress.as_ref()));
    }

    pub fn write(&mut self, entry: Entry) {
        let Some(file) = &mut self.file else { return };
        let written = file.append(&Record::now(&self.job, entry).to_json().to_string());
        if let (Err(error), false) = (&written, self.failing) {
            self.console.warn(format!("events are being lost, and training goes on: {error}"));
        }
        self.failing = written.is_err();
    }
}
