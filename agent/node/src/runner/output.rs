//! Carries one stream of a worker's output to the screen and to files, and keeps its end.
//!
//! Each stream has a thread that blocks as the worker itself would. So a slow terminal slows the
//! worker that writes to it, memory stays bounded, and the runner is never held up.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::pty::OpenptFlags;
use tokio::sync::watch;

/// How much is read at a time, held of an unfinished line, and kept of a stream's end.
const CHUNK: usize = 64 << 10;
/// How long an unfinished line, such as a prompt, waits for its end before it is shown.
const LINGER: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// Where one stream goes.
pub struct Route {
    pub stream: Stream,
    pub shown: bool,
    pub file: Option<File>,
    /// Put before each line on the screen.
    pub prefix: Option<String>,
    /// A further file, for the prefixed lines that hold one of the strings.
    pub filtered: Option<(File, Vec<String>)>,
}

impl Route {
    pub fn to_screen(stream: Stream) -> Self {
        Self { stream, shown: true, file: None, prefix: None, filtered: None }
    }
}

/// The last bytes of a stream.
#[derive(Clone)]
pub struct Tail {
    shared: Arc<Shared>,
    source: Weak<OwnedFd>,
    open: watch::Receiver<()>,
}

#[derive(Default)]
struct Shared {
    bytes: Mutex<VecDeque<u8>>,
    total: AtomicU64,
    is_showing: AtomicBool,
}

impl Shared {
    fn bytes(&self) -> MutexGuard<'_, VecDeque<u8>> {
        self.bytes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Tail {
    /// For a process that never started.
    pub fn saying(text: &str) -> Self {
        let tail = Self { shared: Arc::default(), source: Weak::new(), open: watch::channel(()).1 };
        tail.shared.bytes().extend(text.as_bytes());
        tail
    }

    pub fn text(&self) -> String {
        self.last(CHUNK)
    }

    pub fn last(&self, most: usize) -> String {
        let bytes = self.shared.bytes();
        let last: Vec<u8> = bytes.range(bytes.len().saturating_sub(most)..).copied().collect();
        String::from_utf8_lossy(&last).into_owned()
    }

    /// Whether it has all that has been written.
    pub fn is_up_to_date(&self) -> bool {
        let _no_read = self.shared.bytes();
        self.source.upgrade().is_none_or(|source| rustix::io::ioctl_fionread(source) == Ok(0))
    }

    /// How many bytes have come so far.
    pub fn total(&self) -> u64 {
        self.shared.total.load(Relaxed)
    }

    /// Whether it waits for the screen, and so perhaps the worker for it.
    pub fn is_held_up(&self) -> bool {
        self.shared.is_showing.load(Relaxed)
    }

    /// Waits until every writer has closed the stream, and all of it is delivered.
    pub async fn ended(mut self) {
        while self.open.changed().await.is_ok() {}
    }
}

/// Starts carrying a stream, and gives the end that the worker writes to.
pub fn open(route: Route) -> io::Result<(OwnedFd, Tail)> {
    let screen = match route.stream {
        Stream::Stdout => io::stdout().as_fd().try_clone_to_owned()?,
        Stream::Stderr => io::stderr().as_fd().try_clone_to_owned()?,
    };
    let direct = route.shown && route.file.is_none() && screen.is_terminal();
    let (source, sink) = match direct.then(|| terminal_like(screen.as_fd())) {
        Some(Ok(pair)) => pair,
        _ => rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?,
    };
    let (held, open) = watch::channel(());
    let source = Arc::new(source);
    let tail = Tail { shared: Arc::default(), source: Arc::downgrade(&source), open };
    let mut pump =
        Pump { route, screen, tail: Arc::clone(&tail.shared), line: Vec::new(), mid_line: false };
    std::thread::Builder::new().name("output".into()).stack_size(128 << 10).spawn(move || {
        pump.run(&source);
        drop(held);
    })?;
    Ok((sink, tail))
}

/// A pseudo-terminal, so that a worker still finds colours, progress bars and a width.
fn terminal_like(screen: BorrowedFd<'_>) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let source = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&source)?;
    let sink = rustix::pty::ioctl_tiocgptpeer(&source, flags)?;
    let mut modes = rustix::termios::tcgetattr(&sink)?;
    modes.make_raw();
    rustix::termios::tcsetattr(&sink, rustix::termios::OptionalActions::Now, &modes)?;
    rustix::termios::tcsetwinsize(&sink, rustix::termios::tcgetwinsize(screen)?)?;
    Ok((source, sink))
}

/// Held over each write to the screen, so that no worker's bytes land inside another's line.
static SCREEN: Mutex<()> = Mutex::new(());

struct Pump {
    route: Route,
    screen: OwnedFd,
    tail: Arc<Shared>,
    /// The start of a line whose end has not come.
    line: Vec<u8>,
    /// Part of the present line has been shown, with its prefix.
    mid_line: bool,
}

impl Pump {
    fn run(&mut self, source: &OwnedFd) {
        let mut buffer = Vec::with_capacity(CHUNK);
        loop {
            let mut waiting = [PollFd::new(source, PollFlags::IN)];
            let linger = (!self.line.is_empty()).then_some(&LINGER);
            match rustix::event::poll(&mut waiting, linger) {
                Ok(0) => self.deliver(self.line.len()),
                Err(Errno::INTR) => {}
                _ => match self.read(source, &mut buffer) {
                    Err(Errno::INTR) => {}
                    // A pseudo-terminal tells of its last writer's end with an error.
                    Ok(0) | Err(_) => return self.deliver(self.line.len()),
                    Ok(_) => self.take(&buffer),
                },
            }
        }
    }

    /// For a source that is ready. Under the tail's lock, so that every byte is in one or the other.
    fn read(&self, source: &OwnedFd, bytes: &mut Vec<u8>) -> Result<usize, Errno> {
        let mut tail = self.tail.bytes();
        bytes.clear();
        let count = rustix::io::read(source, rustix::buffer::spare_capacity(bytes))?;
        self.tail.total.fetch_add(count as u64, Relaxed);
        let excess = (tail.len() + count).saturating_sub(CHUNK).min(tail.len());
        tail.drain(..excess);
        tail.extend(bytes.iter());
        Ok(count)
    }

    fn take(&mut self, bytes: &[u8]) {
        if let Some(file) = &self.route.file {
            write_all(file.as_fd(), bytes);
        }
        if !self.route.shown {
            return;
        }
        self.line.extend_from_slice(bytes);
        // Typing at a prompt is echoed a character at a time, and must not linger.
        let at_once = self.line.len() >= CHUNK || self.mid_line && self.route.prefix.is_none();
        let whole =
            self.line.iter().rposition(|&byte| byte == b'\n' || byte == b'\r').map(|at| at + 1);
        self.deliver(whole.unwrap_or(if at_once { self.line.len() } else { 0 }));
    }

    /// Shows the first `len` bytes that are held.
    fn deliver(&mut self, len: usize) {
        let mut shown = Vec::new();
        let prefix = self.route.prefix.as_deref().unwrap_or_default().as_bytes();
        for line in self.line[..len].split_inclusive(|&byte| byte == b'\n') {
            let start = shown.len();
            shown.extend(if self.mid_line { &[] } else { prefix }.iter().chain(line));
            self.mid_line = !line.ends_with(b"\n");
            if let Some((file, needles)) = &self.route.filtered
                && needles.iter().any(|needle| String::from_utf8_lossy(line).contains(needle))
            {
                write_all(file.as_fd(), &shown[start..]);
            }
        }
        self.line.drain(..len);
        self.tail.is_showing.store(true, Relaxed);
        let _turn = SCREEN.lock();
        write_all(self.screen.as_fd(), &shown);
        self.tail.is_showing.store(false, Relaxed);
    }
}

/// Output that cannot be written, to a closed terminal or a full disk, is dropped: the job goes on.
fn write_all(fd: BorrowedFd<'_>, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => {
                let _ = rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None);
            }
            Err(_) => return,
        }
    }
}
