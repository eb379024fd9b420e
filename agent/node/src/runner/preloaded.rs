//! Lets the tests share one import of PyTorch among all their jobs (`tests/support/_reknit_zygote.py`).
//!
//! They start `reknit run` with a child that has the import done, and that waits to become the
//! template. Workers must descend from the runner, so such a run has no keeper.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use reknit_network::link;
use rustix::process::Pid;

/// The socket at which that child waits.
const VARIABLE: &str = "REKNIT_TEST_TEMPLATE";

pub fn is_offered() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

/// Has the child run `command`. `None` if there is no such child, or if it has run one already.
pub fn run(command: &Command, stdio: [BorrowedFd<'_>; 3]) -> Option<Pid> {
    let mut socket = UnixStream::connect(std::env::var_os(VARIABLE)?).ok()?;
    let args: Vec<_> = command.get_args().map(|arg| arg.to_string_lossy()).collect();
    let changes: BTreeMap<_, _> = (command.get_envs())
        .map(|(key, value)| (key.to_string_lossy(), value.map(|it| it.to_string_lossy())))
        .collect();
    link::send_with_fds(&socket, b" ", &stdio).ok()?;
    writeln!(socket, "{}", serde_json::json!([args, changes])).ok()?;
    let mut pid = String::new();
    socket.read_to_string(&mut pid).ok()?;
    Pid::from_raw(pid.parse().ok()?)
}
