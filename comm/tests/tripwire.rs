//! A progress page's tripwire, between real processes.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use reknit_comm::{ProgressPageReader, ProgressPageWriter, create_progress_page_memory};

const AS_WORKER: &str = "TRIPWIRE_TEST_WORKER";

#[test]
fn a_kill_trips_the_wire_and_nothing_before_it_does() {
    if std::env::var_os(AS_WORKER).is_some() {
        ProgressPageWriter::open(std::io::stdin()).unwrap().set_tripwire().unwrap();
        println!("\nset");
        loop {
            std::thread::park();
        }
    }
    let (memory, (sender, tripped)) =
        (create_progress_page_memory().unwrap(), mpsc::channel::<()>());
    let _wire =
        ProgressPageReader::open(&memory).unwrap().watch_tripwire(move || drop(sender)).unwrap();
    let mut worker = Command::new(std::env::current_exe().unwrap());
    worker.arg("--nocapture").env(AS_WORKER, "1").stdin(memory).stdout(Stdio::piped());
    let mut worker = worker.spawn().unwrap();
    BufReader::new(worker.stdout.take().unwrap())
        .lines()
        .find(|line| line.as_ref().unwrap() == "set");
    let before = tripped.try_recv();
    worker.kill().unwrap();
    worker.wait().unwrap();
    assert_eq!(before, Err(mpsc::TryRecvError::Empty));
    assert_eq!(
        tripped.recv_timeout(Duration::from_secs(60)),
        Err(mpsc::RecvTimeoutError::Disconnected)
    );
}
