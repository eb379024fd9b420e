//! What tells of a node's health: the operator's `probes`, and where the built-in sources look.

use std::path::PathBuf;
use std::time::Duration;

use reknit_protocol::Need;

use crate::layers::Layers;
use crate::records::{Field, Form, Record, Spot, records};
use crate::tree::Tree;
use crate::{Error, values};

pub(crate) const MAX_PROBES: usize = 32;
const MAX_FAILURES: u32 = 100;
const NEEDS: [Need; 4] = [Need::Look, Need::Quarantine, Need::Reset, Need::Reboot];
const MIN_FREE: u64 = 64 << 20;

pub(crate) const FIELDS: &[Field] = &[
    Field::one("name", Form::Text, "What events call the probe"),
    Field::one("command", Form::Text, "A shell command that exits with 0 on a healthy node"),
    Field::one("url", Form::Text, "Or a URL that answers a GET with 2xx"),
    Field::one("every", Form::Remediation, "The pause between two runs [default: 10s]"),
    Field::one("timeout", Form::Remediation, "A run that takes longer has failed [default: 10s]"),
    Field::one("failures", Form::Number, "How many runs in a row must fail [default: 3]"),
    Field::one("needs", Form::Choice(needs), "What a failure calls for [default: quarantine]"),
];

fn needs() -> Vec<(&'static str, &'static str)> {
    let help =
        ["Only a warning", "No training here while it fails", "A reset of the GPU", "A reboot"];
    NEEDS.map(Need::name).into_iter().zip(help).collect()
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProbeTarget {
    Command(String),
    Url(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    pub name: String,
    pub target: ProbeTarget,
    pub every: Duration,
    pub timeout: Duration,
    pub failures: u32,
    pub needs: Need,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum KernelLog {
    #[default]
    Usual,
    File(PathBuf),
    Off,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HealthConfig {
    pub probes: Vec<Probe>,
    pub kernel_log: KernelLog,
    pub sysfs: PathBuf,
    pub min_free_memory: u64,
    pub min_free_disk: u64,
}

impl HealthConfig {
    pub(crate) fn load(layers: &Layers<'_>) -> Result<Self, Error> {
        Ok(Self {
            probes: layers.file.probes.clone(),
            kernel_log: match layers.text("kernel-log") {
                None => KernelLog::Usual,
                Some(text) if values::is_off(&text) => KernelLog::Off,
                Some(path) => KernelLog::File(path.into()),
            },
            sysfs: layers.path("sysfs").unwrap_or("/sys".into()),
            min_free_memory: layers.get("min-free-memory", values::size)?.unwrap_or(MIN_FREE),
            min_free_disk: layers.get("min-free-disk", values::size)?.unwrap_or(MIN_FREE),
        })
    }
}

pub(crate) fn read(list: &Tree, spot: &Spot<'_>) -> Result<Vec<Probe>, Error> {
    let mut probes = Vec::<Probe>::new();
    for record in records(list, spot, ("probe", MAX_PROBES), FIELDS)? {
        let probe = probe(&record, probes.len() + 1)?;
        if probes.iter().any(|other| other.name == probe.name) {
            return Err(record.refuse(
                "name",
                format!("there is a probe {:?} already; give another name", probe.name),
            ));
        }
        probes.push(probe);
    }
    Ok(probes)
}

fn probe(record: &Record<'_>, number: usize) -> Result<Probe, Error> {
    let target =
        match (record.get("command", |text| Ok(text.to_owned()))?, record.get("url", values::url)?)
        {
            (Some(command), None) => ProbeTarget::Command(command),
            (None, Some(url)) => ProbeTarget::Url(url),
            _ => {
                return Err(record.refuse(
                    "url",
                    "a probe has either a `command` or a `url`; give one of the two",
                ));
            }
        };
    let failures = record.get("failures", values::count)?.unwrap_or(3);
    if failures > MAX_FAILURES {
        return Err(record.refuse("failures", format!("give {MAX_FAILURES} at most")));
    }
    let time = |key| Ok(record.get(key, values::interval)?.unwrap_or(Duration::from_secs(10)));
    Ok(Probe {
        name: record.get("name", values::name)?.unwrap_or_else(|| format!("probe {number}")),
        target,
        every: time("every")?,
        timeout: time("timeout")?,
        failures,
        needs: record
            .get("needs", |text| values::choice("need", text, &NEEDS, Need::name))?
            .unwrap_or(Need::Quarantine),
    })
}
