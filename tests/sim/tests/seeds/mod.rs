//! What the campaigns share. `REKNIT_SIM_SEEDS` is the number of seeds, or `FIRST..END`.

use reknit_protocol::{Event, Obstacle};
use reknit_sim::Run;

pub fn seeds() -> std::ops::Range<u64> {
    let text = std::env::var("REKNIT_SIM_SEEDS").unwrap_or("2000".into());
    let (first, end) = text.split_once("..").unwrap_or(("0", &text));
    first.parse().unwrap()..end.parse().unwrap()
}

pub fn obstacles(run: &Run) -> impl Iterator<Item = &Obstacle> {
    run.events.iter().flat_map(|event| match event {
        Event::Decision { decision, .. } => &decision.obstacles[..],
        _ => &[],
    })
}
