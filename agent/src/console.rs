//! reknit's own lines on standard error. A terminal that nobody reads must not hold up a recovery.

use std::io::Write;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

/// How many lines may wait for the terminal. Later ones are dropped.
const BACKLOG: usize = 1024;
/// How long the end of a job waits for the terminal to take the last lines.
const LAST_WORDS: Duration = Duration::from_secs(5);

enum Job {
    Write(String),
    Confirm(SyncSender<()>),
}

#[derive(Clone)]
pub struct Console(SyncSender<Job>);

impl Console {
    pub fn start() -> std::io::Result<Self> {
        let (sender, jobs) = mpsc::sync_channel(BACKLOG);
        std::thread::Builder::new().name("console".into()).spawn(move || {
            for job in jobs {
                match job {
                    Job::Write(text) => write_now(&text),
                    Job::Confirm(done) => drop(done.send(())),
                }
            }
        })?;
        Ok(Self(sender))
    }

    /// One line, marked as reknit's.
    pub fn say(&self, line: impl AsRef<str>) {
        self.write(format!("reknit: {}", line.as_ref().replace('\n', " ")));
    }

    pub fn write(&self, text: String) {
        let _ = self.0.try_send(Job::Write(text));
    }

    pub fn flush(&self) {
        let (done, confirmed) = mpsc::sync_channel(1);
        if self.0.try_send(Job::Confirm(done)).is_ok() {
            let _ = confirmed.recv_timeout(LAST_WORDS);
        }
    }
}

/// Text that came from a script, with nothing left in it that a terminal would act on.
pub fn plain(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() && c != '\n' && c != '\t' { '\u{fffd}' } else { c })
        .collect()
}

pub fn write_now(text: &str) {
    // The terminal may have closed, which is no reason to end a job.
    let _ = std::io::stderr().write_all(format!("{}\n", plain(text)).as_bytes());
}
