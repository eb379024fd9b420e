//! reknit's own lines on standard error. A terminal that nobody reads must not hold up a recovery.

use std::io::Write;
use std::sync::LazyLock;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

/// How many lines may wait for the terminal. Later ones are dropped.
const BACKLOG: usize = 1024;
/// How long the end of a job waits for the terminal to take the last lines.
const LAST_WORDS: Duration = Duration::from_secs(5);

/// syslog's numbers, which journald reads from the start of a line.
#[derive(Clone, Copy)]
enum Level {
    Error = 3,
    Warning = 4,
    Info = 6,
}

impl Level {
    fn of(text: &str) -> Self {
        let is_error = text.starts_with("error:") || text.starts_with("reknit: the job failed");
        if is_error { Self::Error } else { Self::Info }
    }
}

/// systemd names the device and inode of its stream, since a child may inherit the variable alone.
static IS_JOURNAL: LazyLock<bool> = LazyLock::new(|| {
    let stream =
        rustix::fs::fstat(std::io::stderr()).map(|it| format!("{}:{}", it.st_dev, it.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
});

enum Job {
    Write(Level, String),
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
                    Job::Write(level, text) => write_at(level, &text),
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

    /// The same, for trouble.
    pub fn warn(&self, line: impl AsRef<str>) {
        let text = format!("reknit: {}", line.as_ref().replace('\n', " "));
        let _ = self.0.try_send(Job::Write(Level::Warning, text));
    }

    /// One that says nothing.
    pub fn mute() -> Self {
        Self(mpsc::sync_channel(0).0)
    }

    pub fn write(&self, text: String) {
        let _ = self.0.try_send(Job::Write(Level::of(&text), text));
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

/// The same on one line, as in a table.
pub fn one_line(text: &str) -> String {
    plain(text).replace(['\n', '\t'], " ")
}

pub fn write_now(text: &str) {
    write_at(Level::of(text), text);
}

fn write_at(level: Level, text: &str) {
    let mut text = plain(text);
    if *IS_JOURNAL {
        let (mark, bare) = (format!("<{}>", level as u8), text.trim_start_matches("reknit: "));
        text = mark.clone() + &bare.replace('\n', &format!("\n{mark}"));
    }
    // The terminal may have closed, which is no reason to end a job.
    let _ = std::io::stderr().write_all((text + "\n").as_bytes());
}
