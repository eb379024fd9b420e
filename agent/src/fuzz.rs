//! A fuzz target for each parser. None may panic, hang or run out of memory, whatever it is given.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::LazyLock;

use clap::ArgMatches;
use reknit_base::console;
use reknit_config::{DrillConfig, ExplainConfig, RunConfig, Subject};
use reknit_node::health;
use reknit_node::operator;
use reknit_node::runner::traceback;
use reknit_protocol::{
    Ballot, Event, FromAgent, Ledger, Mesh, PeerMessage, ProgressPage, ToAgent, ToRunner, ToWorker,
    wire,
};
use reknit_tools::explain;
use reknit_tools::report;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Gives whether it has accepted its input.
pub type Target = fn(&[u8]) -> bool;

/// Each has its seeds in a folder of this name, in `fuzz/seeds`.
pub const TARGETS: [(&str, Target); 10] = [
    ("frames", frames),
    ("journal", journal),
    ("events", event_log),
    ("config", config),
    ("drill", drill),
    ("hosts", hosts),
    ("mesh", mesh),
    ("rendezvous", rendezvous),
    ("kernel-log", kernel_log),
    ("traceback", last_words),
];

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn in_a_file<T>(bytes: &[u8], read: impl FnOnce(&Path) -> T) -> T {
    let memory = rustix::fs::memfd_create("fuzz", rustix::fs::MemfdFlags::CLOEXEC);
    let mut file = std::fs::File::from(memory.expect("a file in memory"));
    file.write_all(bytes).expect("room in memory");
    read(Path::new(&format!("/proc/self/fd/{}", file.as_raw_fd())))
}

/// Whatever is read must be written to bytes that read back alike.
fn message<T: Serialize + DeserializeOwned>(body: &[u8]) -> Option<T> {
    let frame = wire::frame(&wire::decode::<T>(body).ok()?).expect("it can be written");
    let (&header, body) = frame.split_first_chunk().expect("it has a header");
    assert_eq!(wire::length(header), Ok(body.len()));
    let again = wire::decode::<T>(body).expect("it reads back");
    assert_eq!(wire::frame(&again).as_ref(), Ok(&frame));
    Some(again)
}

fn frames(bytes: &[u8]) -> bool {
    let Some((kind, body)) = bytes.split_first() else { return false };
    match kind % 10 {
        0 => message::<ToAgent>(body).is_some(),
        1 => message::<FromAgent>(body).is_some(),
        2 => message::<ToRunner>(body).is_some(),
        3 => message::<ToWorker>(body).is_some(),
        4 => message::<PeerMessage>(body).is_some(),
        5 => message::<Ballot>(body).is_some(),
        6 => message::<ProgressPage>(body).is_some(),
        7 => message::<operator::Call>(body).is_some(),
        8 => message::<Event>(body)
            .map(|event| (reknit_events::line(&event), reknit_events::Entry::of(&event)))
            .is_some(),
        _ => body.first_chunk().is_some_and(|&head| wire::Greeting::decode(head).is_ok()),
    }
}

/// No mutation passes a checksum, so the input also stands for a stored ledger.
fn journal(bytes: &[u8]) -> bool {
    let is_a_ledger = |bytes: &[u8]| {
        Ledger::decode(bytes).inspect(|ledger| assert!(!ledger.encode().is_empty())).is_ok()
    };
    let holds_one = |entries: BTreeMap<_, reknit_store::Entry>| {
        entries.values().any(|entry| is_a_ledger(&entry.value))
    };
    reknit_store::journal::replay(bytes).is_ok_and(holds_one) || is_a_ledger(bytes)
}

fn event_log(bytes: &[u8]) -> bool {
    static FLAGS: LazyLock<ArgMatches> =
        LazyLock::new(|| reknit_config::explain_command().get_matches_from(["explain", "log"]));
    in_a_file(bytes, |path| {
        let config = ExplainConfig::load(&FLAGS, &|_| None).expect("the defaults are sound");
        let config = ExplainConfig { subject: Subject::EventLog(path.into()), ..config };
        let page = report::Story::read(path, None).map(|story| report::page(&story));
        assert!(!page.as_ref().is_ok_and(|page| page.contains("<script")));
        explain::explain(&config).is_ok() && page.is_ok()
    })
}

fn settings(environment: reknit_config::Environment<'_>) -> bool {
    static FLAGS: LazyLock<ArgMatches> =
        LazyLock::new(|| reknit_config::run_command().get_matches_from(["run", "script"]));
    RunConfig::load(&FLAGS, environment).is_ok()
}

fn config(bytes: &[u8]) -> bool {
    in_a_file(bytes, |path| {
        settings(&|name| (name == "REKNIT_CONFIG").then(|| path.display().to_string()))
    })
}

fn rendezvous(bytes: &[u8]) -> bool {
    let names = "NNODES RDZV_BACKEND RDZV_ENDPOINT RDZV_CONF RDZV_ID NODE_RANK MASTER_ADDR \
                 MASTER_PORT LOCAL_ADDR NPROC_PER_NODE";
    let text = text(bytes);
    let values: BTreeMap<_, _> = names.split(' ').zip(text.lines()).collect();
    settings(&|name| Some(values.get(name.strip_prefix("PET_")?)?.to_string()))
}

fn drill(bytes: &[u8]) -> bool {
    in_a_file(bytes, |path| {
        let flags = reknit_config::drill_command().get_matches_from([Path::new("drill"), path]);
        DrillConfig::load(&flags).is_ok()
    })
}

fn hosts(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let hosts = reknit_config::parse_hosts(&text);
    let as_on_windows = format!("\u{feff}\r\n{}\r\n", text.replace('\n', " \r\n"));
    assert_eq!(reknit_config::parse_hosts(&as_on_windows).ok().as_ref(), hosts.as_ref().ok());
    hosts.is_ok()
}

fn mesh(bytes: &[u8]) -> bool {
    let Ok(mesh) = text(bytes).parse::<Mesh>() else { return false };
    assert_eq!(mesh.to_string().parse(), Ok(mesh));
    let whole = mesh.fit(mesh.least_seats()).expect("it fits its least size");
    let last = reknit_protocol::Seat(mesh.least_seats() - 1);
    assert!(whole.axes().iter().all(|(_, axis)| axis.coordinate(last) == axis.size - 1));
    true
}

fn kernel_log(bytes: &[u8]) -> bool {
    health::kernel_log::judge(&text(bytes)).is_some()
}

fn last_words(bytes: &[u8]) -> bool {
    assert!(!console::one_line(&text(bytes)).contains(['\n', '\r', '\x1b']));
    traceback::find(&traceback::visible_lines(&text(bytes))).is_some()
}

#[test]
fn each_target_accepts_its_seeds_and_outlasts_seeded_damage() {
    let mut rng = fastrand::Rng::with_seed(0);
    for (name, target) in TARGETS {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds").join(name);
        for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            let seed = std::fs::read(&path).unwrap();
            assert!(target(&seed), "{}", path.display());
            for _ in 0..50 {
                let mut bytes = seed.clone();
                bytes[rng.usize(..seed.len())] = rng.u8(..);
                target(&bytes);
                target(&bytes[..rng.usize(..seed.len())]);
            }
        }
    }
}
