//! Tells when two nodes speak of the same event.

use std::collections::HashMap;
use std::hash::Hasher;

use serde_json::Value;
use twox_hash::XxHash3_64;

use super::{Entry, Record};

/// How many different events of one epoch are counted before the count starts over.
const MAX_COUNTED: usize = 65_536;

/// An event is known by its contents, by the plan before it, and by how often it has come since.
#[derive(Default)]
pub struct Identities {
    plan: u64,
    counts: HashMap<u64, u64>,
}

impl Identities {
    /// `record` is the next of one node's events, and `json` what it is written as.
    pub fn of(&mut self, record: &Record, json: &Value) -> u64 {
        let is_plan = matches!(record.entry, Entry::Plan(_));
        let mut hash = XxHash3_64::with_seed(if is_plan { 0 } else { self.plan });
        // Only a worker's own node may know its pid, and the root cause.
        let fields = json.as_object().into_iter().flatten();
        for (key, value) in
            fields.filter(|(key, _)| !["time", "pid", "root_cause"].contains(&key.as_str()))
        {
            hash.write(format!("{key}={value}").as_bytes());
        }
        let contents = hash.finish();
        if is_plan || self.counts.len() == MAX_COUNTED {
            self.counts.clear();
        }
        self.plan = if is_plan { contents } else { self.plan };
        let count = self.counts.entry(contents).or_default();
        *count += 1;
        contents.wrapping_add(*count)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_node_that_has_missed_some_events_agrees_on_the_rest() {
        let ids = |events: &[(&str, u32)], time: &str| {
            let mut identities = Identities::default();
            let record = |&(event, n): &(&str, u32)| {
                serde_json::from_value(json!({ "time": time, "event": event, "epoch": n })).unwrap()
            };
            events
                .iter()
                .map(record)
                .map(|event: Record| identities.of(&event, &event.to_json()))
                .collect::<Vec<_>>()
        };
        let all = [("plan", 0), ("grown", 1), ("plan", 1), ("grown", 1), ("grown", 1)];
        let (there, late) = (ids(&all, "noon"), ids(&all[2..], "dusk"));
        assert_eq!(there[2..], late);
        assert_eq!(there.iter().collect::<std::collections::HashSet<_>>().len(), all.len());
    }
}
