//! The settings of `reknit store`.

use std::path::PathBuf;

use clap::{ArgMatches, Command};
use reknit_protocol::Address;

use crate::layers::Layers;
use crate::rendezvous::STORE_PORT;
use crate::settings::{Setting, config_flag};
use crate::{Environment, Error, JobSecret, node, values};

#[derive(Clone, Debug, PartialEq)]
pub struct StoreConfig {
    pub listen: Address,
    pub state_dir: Option<PathBuf>,
    pub secret: JobSecret,
}

pub fn store_command() -> Command {
    Command::new("store")
        .after_help("Example:\n  reknit store --listen 0.0.0.0:29400")
        .about("Run the embedded store on a host of its own, so that no training node is special")
        .args_override_self(true)
        .arg(config_flag())
        .args(
            ["listen", "state-dir", "secret-file", "insecure"]
                .map(|name| Setting::find(name).flag()),
        )
}

impl StoreConfig {
    pub fn load(flags: &ArgMatches, environment: Environment<'_>) -> Result<Self, Error> {
        let layers = Layers::new(flags, environment)?;
        let missing =
            || layers.refuse("listen", "the store needs an address, as in --listen 0.0.0.0:29400");
        let (host, port) = layers.get("listen", values::endpoint)?.ok_or_else(missing)?;
        Ok(Self {
            listen: Address { host, port: port.unwrap_or(STORE_PORT) },
            state_dir: node::state_dir(&layers),
            secret: JobSecret::load(&layers)?,
        })
    }
}
