//! `reknit config`: check a file, or print the schema of one.

use std::path::Path;

use clap::ArgMatches;
use reknit_base::console::plain;
use reknit_base::error::Error;
use reknit_config::NodeConfig;
use reknit_events::count;
use reknit_node::health;

pub fn run(flags: &ArgMatches) -> Result<u8, Error> {
    let check = flags.subcommand_matches("check");
    let Some(path) =
        check.and_then(|flags| flags.get_one::<String>("file").or(flags.get_one("config")))
    else {
        super::print(&format!("{:#}\n", reknit_config::schema()));
        return Ok(0);
    };
    if path.is_empty() {
        return Err(Error::WrongCall("the file's name is empty; give one".into()));
    }
    let (node, remarks) = reknit_config::check_file(Path::new(path), &super::variable)?;
    health::check_probes(&node.health.probes)?;
    let verdict = format!("{path} can be used, with {}", summary(&node));
    remarks.iter().chain([&verdict]).for_each(|line| super::print(&plain(&format!("{line}\n"))));
    Ok(0)
}

pub fn summary(node: &NodeConfig) -> String {
    let rules = node.rules.rules.iter().filter(|rule| !rule.is_built_in).count();
    format!(
        "{} and {}",
        count(rules as u32, "rule"),
        count(node.health.probes.len() as u32, "probe")
    )
}
