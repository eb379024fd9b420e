//! What the loss of a node and its replacement cost the leader, at sizes that are only simulated.

use reknit_sim::scale::lose_a_node;

const SEATS: u32 = 8;
const RUNS: usize = 5;

fn main() {
    println!(
        "Simulated: one real leader, with made-up nodes of {SEATS} seats. Medians of {RUNS}.\n"
    );
    println!("| nodes | planning | all of the leader's work | messages | stored | largest write |");
    println!("|---|---|---|---|---|---|");
    for nodes in [256, 1024, 4096, 16_384] {
        let costs = [(); RUNS].map(|()| lose_a_node(nodes, SEATS));
        let median = |mut times: [std::time::Duration; RUNS]| {
            times.sort();
            times[RUNS / 2].as_secs_f64() * 1000.0
        };
        let (planning, work) = (median(costs.map(|c| c.planning)), median(costs.map(|c| c.work)));
        let [cost, ..] = costs;
        let (stored, largest) = (cost.stored_bytes / 1000, cost.largest_write / 1000);
        println!(
            "| {nodes} | {planning:.1} ms | {work:.0} ms | {} | {stored} kB | {largest} kB |",
            cost.messages
        );
    }
}
