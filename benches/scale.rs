//! A vote and the loss of a node, at sizes that are only simulated.
//!
//! `scale LEADER LINK VOTE` takes the microseconds for a message that `many_nodes.py` has measured. Each
//! line of its output is a number of nodes, a measure and a value.

use std::time::Duration;

use reknit_sim::scale::{Costs, lose_a_node, vote};

const SEATS: u32 = 8;
const RUNS: usize = 3;

fn main() {
    let time = |text: String| Some(Duration::from_secs_f64(text.parse::<f64>().ok()? / 1e6));
    let given: Option<Vec<_>> = std::env::args().skip(1).map(time).collect();
    let Some(&[at_the_leader, on_a_link, of_a_vote]) = given.as_deref() else {
        return eprintln!(
            "give the microseconds for a message at the leader, on its link, and for one of a vote"
        );
    };
    let (costs, ms) =
        (Costs { at_the_leader, on_a_link, of_a_vote }, |time: Duration| time.as_secs_f64() * 1e3);
    for nodes in [256, 1024, 4096, 16_384] {
        let vote = vote(nodes as usize, SEATS, costs);
        println!(
            "{nodes}\ta vote (ms)\t{}\n{nodes}\ta vote (bytes)\t{}",
            ms(vote.time),
            vote.bytes
        );
        for run in (0..RUNS).map(|_| lose_a_node(nodes, SEATS, costs)) {
            for (column, value) in [
                ("the next plan (ms)", ms(run.time)),
                ("computing (ms)", ms(run.computing)),
                ("handing on (ms)", ms(run.handing_on)),
                ("messages", run.messages as f64),
                ("a recovery (kB)", run.bytes as f64 / 1e3),
                ("stored (kB)", run.largest_write as f64 / 1e3),
            ] {
                println!("{nodes}\t{column}\t{value}");
            }
        }
    }
}
