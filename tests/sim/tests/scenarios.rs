//! Each paragraph of `scenarios.txt` has a title, and must play out as written under every seed.

use reknit_sim::story::play;

#[test]
fn every_scenario_plays_out_as_written() {
    let mut failures = Vec::new();
    for paragraph in include_str!("scenarios.txt").split("\n\n") {
        let (title, text) = paragraph.split_once('\n').expect("a title and a scenario");
        let mut plays = (0..8).map(|seed| (seed, play(text, seed)));
        if let Some((seed, played)) = plays.find(|(_, played)| played.trim_end() != text.trim_end())
        {
            failures.push(format!("{title}, but with seed {seed}:\n{played}"));
        }
    }
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}
