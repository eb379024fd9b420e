//! Reboot-and-repair on the node itself: the note that outlasts the boot, and the action.

mod action;
mod redfish;

use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use reknit_base::error::Error;
use reknit_base::state;
use reknit_config::NodeConfig;
use reknit_protocol::{NodeId, Rendezvous, RunId};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

const VERSION: u32 = 1;

/// What a node writes down before it reboots.
#[derive(Debug, Serialize, Deserialize)]
pub struct Intent {
    version: u32,
    job: String,
    pub node: NodeId,
    pub run: RunId,
    pub block: u32,
    boot_id: String,
    /// In seconds since 1970.
    time: i64,
}

#[derive(Clone)]
pub struct Rebooter {
    action: action::Action,
    job: String,
    path: PathBuf,
    boot_id: String,
    timeout: Duration,
}

impl Rebooter {
    /// None for a node without a reboot action. All that a reboot needs is checked now.
    pub fn new(config: &NodeConfig, rendezvous: &Rendezvous) -> Result<Option<Self>, Error> {
        let Some(action) = &config.reboot else { return Ok(None) };
        let boot_id = std::fs::read_to_string(&config.boot_id_file).map_err(|error| {
            Error::WrongCall(format!(
                "--boot-id-file: cannot read {}: {error}",
                config.boot_id_file.display()
            ))
        })?;
        // The folder may be shared, by several jobs or over a network.
        let name = config.name.clone().unwrap_or_else(reknit_network::peers::host_name);
        let whose = format!("{}\0{name}\0{}", rendezvous.job, rendezvous.node_rank.unwrap_or(0));
        let file = format!("reboot-{:016x}.json", XxHash3_64::oneshot(whose.as_bytes()));
        Ok(Some(Self {
            action: action::Action::new(action, config.exporters.pod.clone())
                .map_err(Error::WrongCall)?,
            job: rendezvous.job.clone(),
            path: state::folder(config.state_dir.as_deref())?.join(file),
            boot_id: boot_id.trim().to_owned(),
            timeout: config.timeouts.reboot,
        }))
    }

    /// The intent of a node that has just come back from the reboot that it was asked for.
    pub fn returned(&self) -> Result<Option<Intent>, Error> {
        let Ok(text) = std::fs::read_to_string(&self.path) else { return Ok(None) };
        let refuse = |problem: &str| {
            Error::WrongCall(format!(
                "{problem}; to start regardless, delete {}",
                self.path.display()
            ))
        };
        let intent =
            serde_json::from_str::<Intent>(&text).ok().filter(|intent| intent.version == VERSION);
        let intent =
            intent.ok_or_else(|| refuse("this release cannot read the node's note of a reboot"))?;
        if Timestamp::now().as_second().abs_diff(intent.time) > self.timeout.as_secs() {
            self.forget();
            return Ok(None);
        }
        if intent.boot_id == self.boot_id {
            return Err(refuse(
                "this node was told to reboot and has not yet, by its boot id; reboot it",
            ));
        }
        Ok(Some(intent))
    }

    pub fn forget(&self) {
        let _ = std::fs::remove_file(&self.path);
    }

    /// Success means only that the reboot was asked for.
    pub async fn reboot(self, node: NodeId, run: RunId, block: u32) -> Result<(), String> {
        let (job, boot_id, time) =
            (self.job.clone(), self.boot_id.clone(), Timestamp::now().as_second());
        let intent = Intent { version: VERSION, job, node, run, block, boot_id, time };
        let (text, path) =
            (serde_json::to_vec(&intent).map_err(|error| error.to_string())?, self.path.clone());
        let written = tokio::task::spawn_blocking(move || state::replace(&path, &text)).await;
        written
            .map_err(Into::into)
            .flatten()
            .map_err(|error| format!("cannot write {}: {error}", self.path.display()))?;
        self.action.run(&intent.job, &intent.node).await.inspect_err(|_| self.forget())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_of_version_1_keeps_its_form() {
        let text =
            r#"{"version":1,"job":"gpt","node":"a","run":7,"block":2,"boot_id":"b","time":9}"#;
        let intent: Intent = serde_json::from_str(text).unwrap();
        assert_eq!((intent.version, intent.run, intent.block), (VERSION, RunId(7), 2));
        assert_eq!(serde_json::to_string(&intent).unwrap(), text);
    }
}
