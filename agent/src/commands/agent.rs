//! `reknit agent`: serve runners at a socket, one job at a time, until signalled.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use clap::ArgMatches;
use reknit_config::AgentConfig;
use reknit_protocol::{Event, FromAgent};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};

use crate::console::Console;
use crate::error::{Doing, Error, exit_code};
use crate::events::EventLog;
use crate::{agent, link};

pub fn run(flags: &ArgMatches) -> Result<u8, Error> {
    let config = AgentConfig::load(flags, &super::variable)?;
    super::block_on(serve(Rc::new(config)))
}

async fn serve(config: Rc<AgentConfig>) -> Result<u8, Error> {
    let console = Console::start().doing("start a thread")?;
    let mut terminate = signal(SignalKind::terminate()).doing("handle signals")?;
    let mut interrupt = signal(SignalKind::interrupt()).doing("handle signals")?;
    // Opened once now, so that a bad path is refused before any job depends on this agent.
    EventLog::open(config.events.as_deref(), "", &console)?;
    let socket = Socket::bind(&config.socket)?;
    console.say(format!("the agent listens at {}", config.socket.display()));
    let busy = Rc::new(Cell::new(false));
    loop {
        tokio::select! {
            stream = link::accept(&socket.listener) => {
                let client = attend(stream, Rc::clone(&config), Rc::clone(&busy), console.clone());
                tokio::task::spawn_local(client);
            }
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    if busy.get() {
        console.say("the agent detaches; workers go on, and their runner waits for the next agent");
    }
    console.flush();
    Ok(0)
}

async fn attend(
    mut stream: UnixStream,
    config: Rc<AgentConfig>,
    busy: Rc<Cell<bool>>,
    console: Console,
) {
    let register = match agent::register(&mut stream).await {
        Ok(register) => register,
        Err(error) => return console.say(format!("a client was turned away: {error}")),
    };
    let log = EventLog::open(config.events.as_deref(), &register.job, &console)
        .map_err(|e| e.to_string());
    let taken = || "it serves another job; give each job an agent of its own".to_owned();
    let mut log = match log.and_then(|log| if busy.replace(true) { Err(taken()) } else { Ok(log) })
    {
        Ok(log) => log,
        Err(reason) => return drop(link::write(&mut stream, &FromAgent::Refused(reason)).await),
    };
    let job = register.job.clone();
    let found =
        if register.standing.is_some() { "is running, and is taken over" } else { "starts" };
    console.say(format!("job {job} {found} with {} seats", register.seats));
    let tell = |event: &Event| match event {
        Event::Ended(outcome) => {
            console.say(format!("job {job} ends with exit code {}", exit_code(outcome)));
            log.ended(outcome, None);
        }
        event => log.tell(event),
    };
    match agent::lead(stream, register, config.wishes, tell).await {
        Ok(()) | Err(agent::Error::Link(_)) => {
            console.say(format!("the runner of job {job} has left"))
        }
        Err(error) => console.say(format!("job {job} cannot be led: {error}")),
    }
    busy.set(false);
}

/// A listening socket whose file is removed with it.
struct Socket {
    listener: UnixListener,
    path: PathBuf,
}

impl Socket {
    fn bind(path: &Path) -> Result<Self, Error> {
        let refuse = |problem: String| {
            Error::WrongCall(format!("cannot listen at {}: {problem}", path.display()))
        };
        // Two agents that start at once must not both take the other's socket for a stale one.
        let folder =
            path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let lock = File::open(folder)
            .map_err(|error| refuse(format!("{error}; create its folder first")))?;
        lock.lock().doing("lock the socket's folder")?;
        if let Ok(metadata) = std::fs::symlink_metadata(path) {
            if !metadata.file_type().is_socket() {
                return Err(refuse("a file is in the way; choose another path".into()));
            }
            if std::os::unix::net::UnixStream::connect(path).is_ok() {
                return Err(refuse(
                    "another agent listens there; stop it, or choose another path".into(),
                ));
            }
            std::fs::remove_file(path).doing("remove the socket of an agent that has died")?;
        }
        let listener = UnixListener::bind(path).map_err(|error| refuse(error.to_string()))?;
        Ok(Self { listener, path: path.to_owned() })
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}
