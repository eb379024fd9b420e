//! The forms that values take, each with the message for one that does not fit.

use std::collections::BTreeMap;
use std::time::Duration;

use nix::sys::signal::Signal as Named;
use reknit_policies::{Amount, HangTimeout};
use reknit_protocol::{Action, Signal};

/// The most workers on one node.
const MAX_WORKERS: u32 = 1024;
const MAX_NODES: u32 = 16_384;
const MAX_NAME: usize = 128;
/// The shortest time between two runs of something, and the shortest that it may be given.
const MIN_INTERVAL: Duration = Duration::from_millis(100);
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

/// Says that `word` is none of `known`, and names the nearest if it looks like a slip.
pub(crate) fn unknown(what: &str, word: &str, known: impl Iterator<Item = String>) -> String {
    let known: Vec<String> = known.collect();
    let word: String = word.chars().take(MAX_NAME).collect();
    let lower = word.to_lowercase();
    // One that only begins like a name, or goes on after it, is nearer than any slip.
    let is_akin = |name: &str| {
        lower.len().min(name.len()) > 3 && (name.starts_with(&lower) || lower.starts_with(name))
    };
    let distance = |name: &&String| {
        let edits = strsim::damerau_levenshtein(&lower, &name.to_lowercase());
        if is_akin(name) { edits.min(word.chars().count() / 3) } else { edits }
    };
    match known
        .iter()
        .min_by_key(|name| (distance(name), !is_akin(name)))
        .filter(|name| distance(name) <= word.chars().count() / 3)
    {
        Some(nearest) => format!("unknown {what} `{word}`; did you mean `{nearest}`?"),
        None if known.len() <= 30 => {
            format!("unknown {what} `{word}`; use one of {}", known.join(", "))
        }
        None => format!("unknown {what} `{word}`; see `reknit run --help` for the settings"),
    }
}

pub(crate) fn one_of(
    what: &str,
    text: &str,
    known: &[&'static str],
) -> Result<&'static str, String> {
    let name = text.to_lowercase().replace('_', "-");
    let found = known.iter().copied().find(|known| known.replace('_', "-") == name);
    found.ok_or_else(|| unknown(what, text, known.iter().map(|name| name.to_string())))
}

pub(crate) fn choice<T: Copy>(
    what: &str,
    text: &str,
    all: &[T],
    name: fn(T) -> &'static str,
) -> Result<T, String> {
    let names: Vec<_> = all.iter().copied().map(name).collect();
    let found = one_of(what, text, &names)?;
    Ok(all[names.iter().position(|name| *name == found).unwrap_or_default()])
}

pub(crate) fn is_off(text: &str) -> bool {
    matches!(text.trim().to_lowercase().as_str(), "off" | "false" | "no" | "none" | "never")
}

pub(crate) fn switch(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(format!("`{text}` is neither true nor false")),
    }
}

pub(crate) fn number(text: &str) -> Result<u32, String> {
    text.parse().map_err(|_| format!("`{text}` is not a whole number from 0 to {}", u32::MAX))
}

pub fn count(text: &str) -> Result<u32, String> {
    number(text)
        .ok()
        .filter(|&count| count > 0)
        .ok_or_else(|| format!("`{text}` is not a whole number from 1 up"))
}

/// A number, or a part of all in per cent.
pub(crate) fn amount(text: &str) -> Result<Amount, String> {
    let amount = match text.strip_suffix('%') {
        Some(part) => part
            .trim()
            .parse()
            .ok()
            .filter(|part| (0.0..=100.0).contains(part))
            .map(Amount::Percent),
        None => text.parse().ok().map(Amount::Count),
    };
    amount
        .ok_or_else(|| format!("`{text}` is neither a whole number nor a part of all, such as 75%"))
}

/// In bytes. `K`, `M` and `G` are powers of 1024, with or without a `B` or an `iB`.
pub(crate) fn size(text: &str) -> Result<u64, String> {
    let size = parse_size::Config::new().with_binary().parse_size(text);
    size.map_err(|_| format!("`{text}` is not a size; write it as 64M, 1.5G or 500 MB"))
}

pub(crate) fn exit_code(text: &str) -> Result<i32, String> {
    let code = text.parse().ok().filter(|code| (1..=255).contains(code));
    code.ok_or_else(|| {
        format!("`{text}` is not an exit code from 1 to 255; for a signal, use `signal`")
    })
}

pub(crate) fn url(text: &str) -> Result<String, String> {
    let has_scheme =
        ["http://", "https://"].iter().any(|scheme| text.to_lowercase().starts_with(scheme));
    has_scheme
        .then(|| text.to_owned())
        .ok_or_else(|| "a URL must begin with http:// or https://".into())
}

pub(crate) fn numbers(text: &str) -> Result<Vec<u32>, String> {
    text.split(',').map(|item| number(item.trim())).collect()
}

/// A name for an object in Kubernetes, with room for a suffix.
pub(crate) fn kubernetes_name(text: &str) -> Result<String, String> {
    let is_label = |part: &str| {
        let is_allowed = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit() || it == '-';
        !part.is_empty() && part.trim_matches('-') == part && part.chars().all(is_allowed)
    };
    (text.len() <= 240 && text.split('.').all(is_label)).then(|| text.to_owned()).ok_or_else(|| {
        format!("Kubernetes takes no name like `{text}`; use up to 240 lower-case letters and digits, with - or . between them")
    })
}

pub(crate) fn port(text: &str) -> Result<u16, String> {
    text.parse().map_err(|_| format!("`{text}` is not a port from 0 to 65535"))
}

/// Plain seconds, as torchrun takes them, or a time with its unit.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    // Or `5M` would be five months.
    let duration = seconds.or_else(|| humantime::parse_duration(&text.to_lowercase()).ok());
    let problem =
        || format!("`{text}` is not a time of up to a year; write it as 30s, 5 min or 1.5h");
    duration.filter(|&duration| duration <= MAX_DURATION).ok_or_else(problem)
}

pub fn interval(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|&time| time >= MIN_INTERVAL)
        .ok_or_else(|| format!("give at least {MIN_INTERVAL:?}"))
}

pub(crate) fn hang_timeout(text: &str) -> Result<HangTimeout, String> {
    match text.to_lowercase().as_str() {
        "auto" | "learned" => Ok(HangTimeout::Learned),
        text if is_off(text) => Ok(HangTimeout::Off),
        _ if duration(text)?.as_secs() == 0 => Err("give at least 1s, or off".into()),
        _ => duration(text).map(HangTimeout::Given),
    }
}

/// None for auto, and zero for off.
pub(crate) fn snapshot_memory(text: &str) -> Result<Option<u64>, String> {
    match text.to_lowercase().as_str() {
        "auto" => Ok(None),
        text if is_off(text) => Ok(Some(0)),
        _ => size(text).map(Some).map_err(|problem| problem + ", or give auto or off"),
    }
}

/// None for auto.
pub(crate) fn snapshot_every(text: &str) -> Result<Option<u32>, String> {
    let steps = (!text.eq_ignore_ascii_case("auto")).then(|| count(text)).transpose();
    steps.map_err(|problem| problem + ", nor auto; for no snapshots, give --snapshot-memory off")
}

pub(crate) fn mesh(text: &str) -> Result<reknit_protocol::Mesh, String> {
    text.parse().map_err(|error: reknit_protocol::MeshError| error.to_string())
}

pub(crate) fn action(text: &str) -> Result<Action, String> {
    choice("action", text, &Action::ALL, Action::name)
}

pub(crate) fn action_during_reboot(text: &str) -> Result<Action, String> {
    action(one_of("action", text, &["auto", "repair"])?)
}

/// By its name or its number.
pub(crate) fn signal(text: &str) -> Result<Signal, String> {
    let named = format!("SIG{}", text.to_uppercase().trim_start_matches("SIG")).parse::<Named>();
    let number = named
        .map(|signal| signal as i32)
        .ok()
        .or(text.parse().ok().filter(|n| (1..=64).contains(n)));
    number.map(Signal).ok_or_else(|| {
        unknown("signal", text, Named::iterator().take(15).map(|signal| signal.to_string()))
    })
}

pub(crate) fn signals(text: &str) -> Result<Vec<Signal>, String> {
    let one = |name: &str| {
        let bare = name.trim().to_uppercase();
        match format!("SIG{}", bare.trim_start_matches("SIG")).parse::<Named>() {
            Ok(
                Named::SIGKILL
                | Named::SIGSTOP
                | Named::SIGCHLD
                | Named::SIGSEGV
                | Named::SIGILL
                | Named::SIGFPE
                | Named::SIGBUS
                | Named::SIGPIPE,
            ) => Err(format!("{bare} cannot be passed on; leave it out")),
            Ok(signal) => Ok(Signal(signal as i32)),
            Err(_) => Err(format!("`{name}` is not a signal; write names such as SIGTERM,SIGUSR1")),
        }
    };
    text.split(',').map(one).collect()
}

/// `N` or `MIN:MAX`.
pub(crate) fn node_range(text: &str) -> Result<(u32, u32), String> {
    let (least, most) = text.split_once(':').unwrap_or((text, text));
    match (number(least), number(most)) {
        (Ok(least), Ok(most)) if 0 < least && least <= most && most <= MAX_NODES => {
            Ok((least, most))
        }
        _ => Err(format!("`{text}` is neither N nor MIN:MAX with 1 <= MIN <= MAX <= {MAX_NODES}")),
    }
}

/// `HOST`, `HOST:PORT` or `[IPV6]:PORT`.
pub(crate) fn endpoint(text: &str) -> Result<(String, Option<u16>), String> {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, digits)) if !host.contains(':') || host.ends_with(']') => {
            (host, Some(port(digits)?))
        }
        _ => (text, None),
    };
    if host.is_empty() {
        return Err(format!("`{text}` has no host; write it as HOST:PORT"));
    }
    Ok((host.trim_matches(['[', ']']).to_owned(), port))
}

pub(crate) fn key_values(text: &str) -> Result<BTreeMap<String, String>, String> {
    let pair =
        |pair: &str| match pair.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
            Some((key, value)) if !key.is_empty() && !value.is_empty() => {
                Ok((key.to_lowercase(), value.to_owned()))
            }
            _ => Err(format!("`{pair}` is not of the form KEY=VALUE")),
        };
    text.split(',').map(pair).collect()
}

/// The name of a node, or of a job among nodes.
pub(crate) fn name(text: &str) -> Result<String, String> {
    if text.is_empty() || text.len() > MAX_NAME || text.contains(char::is_control) {
        return Err(format!("a name has 1 to {MAX_NAME} bytes, and no control character"));
    }
    Ok(text.to_owned())
}

/// A list in which `,,` stands for a comma.
pub(crate) fn text_list(text: &str) -> Vec<String> {
    text.replace(",,", "\0").split(',').map(|item| item.replace('\0', ",")).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkerCount {
    Exactly(u32),
    /// One for each accelerator, or for each CPU where there is none.
    Auto,
    Cpu,
    Gpu,
    Xpu,
}

pub(crate) fn ranks(text: &str) -> Result<u32, String> {
    let ranks = text.parse().ok().filter(|ranks| (1..=MAX_WORKERS).contains(ranks));
    let text: String = text.chars().take(MAX_NAME).collect();
    ranks.ok_or_else(|| format!("`{text}` is not a number of ranks from 1 to {MAX_WORKERS}"))
}

pub(crate) fn worker_count(text: &str) -> Result<WorkerCount, String> {
    match (text.to_lowercase().as_str(), text.parse()) {
        (_, Ok(count @ 1..=MAX_WORKERS)) => Ok(WorkerCount::Exactly(count)),
        ("auto", _) => Ok(WorkerCount::Auto),
        ("cpu", _) => Ok(WorkerCount::Cpu),
        ("gpu", _) => Ok(WorkerCount::Gpu),
        ("xpu", _) => Ok(WorkerCount::Xpu),
        _ => Err(format!(
            "cannot run `{text}` workers; give 1 to {MAX_WORKERS}, or auto, cpu, gpu or xpu"
        )),
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Streams {
    pub stdout: bool,
    pub stderr: bool,
}

/// A choice of streams for each local rank.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PerRank {
    all: Streams,
    ranks: BTreeMap<u32, Streams>,
}

impl PerRank {
    pub fn of(&self, local_rank: u32) -> Streams {
        self.ranks.get(&local_rank).copied().unwrap_or(self.all)
    }

    pub fn any(&self) -> bool {
        self.ranks.values().chain([&self.all]).any(|streams| streams.stdout || streams.stderr)
    }
}

pub(crate) fn per_rank(text: &str) -> Result<PerRank, String> {
    let streams = |digit: &str| {
        let bits = digit.trim().parse::<u8>().ok().filter(|&bits| bits <= 3)?;
        Some(Streams { stdout: bits & 1 != 0, stderr: bits & 2 != 0 })
    };
    let pair = |pair: &str| {
        let (rank, digit) = pair.split_once(':')?;
        Some((rank.trim().parse().ok()?, streams(digit)?))
    };
    let for_all = streams(text).map(|all| PerRank { all, ranks: BTreeMap::new() });
    let for_each = || {
        Some(PerRank {
            all: Streams::default(),
            ranks: text.split(',').map(pair).collect::<Option<_>>()?,
        })
    };
    for_all
        .or_else(for_each)
        .ok_or_else(|| format!("`{text}` is neither 0 to 3 nor a list such as 0:1,1:2"))
}
