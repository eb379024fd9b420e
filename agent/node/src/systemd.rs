//! Tells systemd how the agent is, where it runs as a unit with `Type=notify`.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use reknit_base::console::one_line;
use sd_notify::NotifyState;

/// They are meant for this process alone.
pub const VARIABLES: [&str; 3] = ["NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"];

enum Note {
    Ready,
    Reloading,
    Alive,
    Status(String),
}

/// A thread sends the notes, since a manager that is busy would block the sender.
#[derive(Clone)]
pub struct Manager(SyncSender<Note>);

impl Manager {
    /// The watchdog is fed from this thread's event loop, so it starves if that hangs.
    pub fn start() -> std::io::Result<Self> {
        let (notes, queue) = mpsc::sync_channel(256);
        if std::env::var_os(VARIABLES[0]).is_some() {
            std::thread::Builder::new()
                .name("systemd".into())
                .spawn(|| queue.into_iter().for_each(send))?;
        }
        if let Some(limit) = sd_notify::watchdog_enabled() {
            let notes = notes.clone();
            tokio::task::spawn_local(async move {
                loop {
                    let _ = notes.try_send(Note::Alive);
                    tokio::time::sleep((limit / 3).max(Duration::from_millis(10))).await;
                }
            });
        }
        Ok(Self(notes))
    }

    pub fn ready(&self) {
        let _ = self.0.try_send(Note::Ready);
    }

    pub fn reloading(&self) {
        let _ = self.0.try_send(Note::Reloading);
    }

    /// On one line, since a second would be read as a note of its own.
    pub fn status(&self, line: &str) {
        let _ = self.0.try_send(Note::Status(one_line(&line[..line.floor_char_boundary(1024)])));
    }

    pub fn stopping(&self) {
        let _ = notify(&[NotifyState::Stopping]);
    }
}

fn send(note: Note) {
    let states = match &note {
        Note::Ready => vec![NotifyState::Ready],
        Note::Reloading => {
            [NotifyState::Reloading].into_iter().chain(NotifyState::monotonic_usec_now()).collect()
        }
        Note::Alive => vec![NotifyState::Watchdog],
        Note::Status(line) => vec![NotifyState::Status(line)],
    };
    let _ = notify(&states);
}

/// The crate's own function cannot reach an abstract socket.
fn notify(states: &[NotifyState<'_>]) -> std::io::Result<usize> {
    let name = std::env::var(VARIABLES[0]).map_err(std::io::Error::other)?;
    let address = name
        .strip_prefix('@')
        .map_or_else(|| SocketAddr::from_pathname(&name), SocketAddr::from_abstract_name)?;
    let text: String = states.iter().map(|state| format!("{state}\n")).collect();
    UnixDatagram::unbound()?.send_to_addr(text.as_bytes(), &address)
}
