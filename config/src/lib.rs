//! Flags, environment and YAML into one checked value.
//!
//! Precedence: flag, `REKNIT_*`, `PET_*`, file, default. Nothing past this crate reads a setting
//! from anywhere else.

mod agent;
mod file;
mod layers;
mod meeting;
mod node;
mod plan;
mod run;
mod settings;
mod store;
mod values;

pub use agent::{AgentConfig, agent_command};
pub use layers::{Environment, Error};
pub use node::{Credentials, Etcd, NodeConfig, RebootAction, SECRET_VARIABLE, Secret};
pub use plan::{PlanConfig, plan_command};
pub use run::{Logs, Program, ProgramKind, RunConfig, run_command};
pub use store::{StoreConfig, store_command};
pub use values::{PerRank, Streams, WorkerCount};
