//! `reknit explain`: the rule that a fault matches, why those before it do not, and what follows.

use std::fmt::Write;

use clap::ArgMatches;
use reknit_base::console::plain;
use reknit_base::error::Error;
use reknit_config::ExplainConfig;
use reknit_events::record::DecisionFields;
use reknit_tools::explain::{Explanation, explain};
use serde_json::{Value, json};

pub fn run(flags: &ArgMatches) -> Result<u8, Error> {
    let config = ExplainConfig::load(flags, &super::variable)?;
    let (heading, explanations) = explain(&config)?;
    if config.json {
        let faults: Value = explanations.iter().map(to_json).collect();
        super::print(&format!("{}\n", json!({ "version": 1, "faults": faults })));
    } else {
        super::print(&plain(
            &explanations.iter().map(to_text).fold(heading + "\n", |all, one| all + "\n" + &one),
        ));
    }
    Ok(0)
}

fn to_json(Explanation { fault, reading, decision, past }: &Explanation) -> Value {
    let misses: Value =
        reading.misses.iter().map(|(rule, why)| json!({ "rule": rule, "why": why })).collect();
    let (time, logged) = past.clone().unzip();
    json!({ "time": time, "fault": fault, "misses": misses, "decision": DecisionFields::from(decision), "logged_action": logged })
}

fn to_text(Explanation { fault, reading, decision, past }: &Explanation) -> String {
    let time = past.as_ref().map(|(time, _)| format!("{time} ")).unwrap_or_default();
    let mut text = format!("{time}{}\n", fault.replace('\n', " "));
    for (rule, why) in &reading.misses {
        let _ = writeln!(text, "  rule {rule:?} does not match: {why}");
    }
    let _ = match &reading.matched {
        Some(matched) => writeln!(text, "  rule {:?} matches", matched.rule.name),
        None if decision.is_planned => {
            writeln!(text, "  it follows from a drain, so no rule is asked and no budget is spent")
        }
        None => writeln!(text, "  no rule matches"),
    };
    let meanwhile =
        decision.remediation.as_ref().map(|_| format!(", and meanwhile {}", decision.action));
    let _ = writeln!(
        text,
        "  action: {}{} ({})",
        decision.headline(),
        meanwhile.unwrap_or_default(),
        decision.reason()
    );
    text.extend(past.iter().map(|(_, action)| format!("  in the log: {action}\n")));
    text
}
