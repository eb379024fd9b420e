//! Runs a command that may hang, and leaves nothing of it behind.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

/// How much of the end of its output is kept.
const MAX_OUTPUT: usize = 4096;

/// The exit code comes through the pipe, after a mark, since a runner reaps every child. The group
/// ends itself when its input closes: when the caller loses patience, or dies.
const WRAPPER: &str = r#"
exec 3<&0
(read -r _ <&3; kill -KILL 0) >/dev/null 2>&1 &
mark=$1; shift
"$@" </dev/null 2>&1 3<&-
code=$?
kill $!; wait $!
echo "$mark$code"
kill -KILL 0"#;

pub(super) struct Ended {
    pub(super) code: i32,
    /// The last line that has anything in it.
    pub(super) said: String,
}

/// None if it was ended from outside, as by a restart of all workers. Dropping the future ends it.
pub(super) async fn run(words: &[&str]) -> io::Result<Option<Ended>> {
    let mark = uuid::Uuid::new_v4().simple().to_string();
    let mut child = Command::new("/bin/sh")
        .args(["-c", WRAPPER, "sh", &mark])
        .args(words)
        .env_remove(reknit_config::SECRET_VARIABLE)
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let (_lifeline, stdout) =
        (child.stdin.take(), child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
    tokio::task::spawn_blocking(move || child.wait());
    let (mut stdout, mut output) = (pipe::Receiver::from_owned_fd(stdout.into())?, Vec::new());
    while stdout.read_buf(&mut output).await? > 0 {
        let text = String::from_utf8_lossy(&output);
        if let Some((before, after)) = text.split_once(&mark)
            && let Some((code, _)) = after.split_once('\n')
        {
            let said =
                before.lines().map(str::trim).rfind(|line| !line.is_empty()).unwrap_or_default();
            return Ok(code.parse().ok().map(|code| Ended { code, said: said.to_owned() }));
        }
        output.drain(..output.len().saturating_sub(MAX_OUTPUT));
        output.reserve(MAX_OUTPUT);
    }
    Ok(None)
}
