//! Rules and probes in a file, and the times and sizes that people type.

use std::time::Duration;

use reknit_config::{NodeConfig, check_file};
use reknit_policies::{Amount, Tag};
use reknit_protocol::{Action, Need, Signal};

const CLEAN: &str = "\
min_ranks: 75%
rules:
  - name: crashes
    cause: [crashed, out_of_memory]
    signal: SIGSEGV
    within: 5 min
    action:
      - repair
      - give-up
  - log: 'loss\\s+is nan'
    action: stop
probes:
  - name: disk
    command: test -d /data
    every: 1.5h
min_free_disk: 64M
";

fn load(text: &str) -> Result<NodeConfig, String> {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("p.yaml"), text).unwrap();
    let loaded = check_file(&dir.path().join("p.yaml"), &|_| None).map(|(node, _)| node);
    loaded.map_err(|error| error.to_string().replace(&format!("{}/", dir.path().display()), ""))
}

#[test]
fn rules_and_probes_are_read_with_their_defaults() {
    let NodeConfig { rules: book, health, .. } = load(CLEAN).unwrap();
    let (rule, probe) = (&book.rules[0], &health.probes[0]);
    assert_eq!(
        (&rule.causes[..], &rule.signals[..]),
        (&[Tag::Crashed, Tag::OutOfMemory][..], &[Signal(11)][..])
    );
    assert_eq!(
        (rule.within.as_secs(), &rule.actions[..]),
        (300, &[Action::Repair, Action::GiveUp][..])
    );
    assert_eq!((&*book.rules[1].name, book.min_ranks), ("rule 2", Amount::Percent(75.0)));
    assert_eq!((probe.every.as_secs(), probe.failures, probe.needs), (5400, 3, Need::Quarantine));
    assert_eq!(health.min_free_disk, 64 << 20);
}

#[test]
fn a_policy_reads_the_same_however_it_was_saved() {
    let variants = [
        format!("\u{feff}{}", CLEAN.replace('\n', "  \r\n\r\n")),
        CLEAN.replace('\n', "\r"),
        CLEAN
            .replace("action", "ACTION")
            .replace("give-up", "Give_Up")
            .replace("rules", "Rules")
            .replace("SIGSEGV", "11"),
        CLEAN
            .replace("[crashed, out_of_memory]", "Crashed, out-of-memory")
            .replace("64M", "64 MiB"),
    ];
    for variant in variants {
        assert_eq!(load(&variant), load(CLEAN), "{variant}");
    }
}

#[test]
fn times_are_read_as_people_type_them() {
    for (text, seconds) in [
        ("30s", 30),
        ("5 min", 300),
        ("1.5h", 5400),
        ("2 Hours", 7200),
        ("5M", 300),
        ("1h 30m", 5400),
        ("45", 45),
    ] {
        assert_eq!(
            load(&format!("cool_down: {text}")).unwrap().timeouts.cool_down,
            Duration::from_secs(seconds)
        );
    }
}

#[test]
fn an_error_has_the_file_the_line_the_key_and_the_nearest_one() {
    for (right, wrong, error) in [
        ("within:", "withn:", "p.yaml:6: unknown key `withn`; did you mean `within`?"),
        ("rules:", "rule:", "p.yaml:2: unknown key `rule`; did you mean `rules`?"),
        ("crashed,", "crash,", "p.yaml:4: cause: unknown cause `crash`; did you mean `crashed`?"),
        ("give-up", "giveup", "p.yaml:7: action: unknown action `giveup`; did you mean `give-up`?"),
        ("1.5h", "soon", "p.yaml:15: every: `soon` is not a time"),
        ("64M", "lots", "p.yaml:16: min_free_disk: `lots` is not a size"),
        ("75%", "175%", "p.yaml:1: min_ranks: `175%` is neither"),
        (r"\s+", "(", "p.yaml:10: log: this is no regular expression: unclosed group"),
        ("    action: stop\n", "", "p.yaml:10: this rule has no `action`"),
        ("  - log:", "    log:", "p.yaml:11: `action` is given twice"),
        ("[crashed, out_of_memory]", "", "p.yaml:4: cause: it has no value"),
        ("within: 5 min", "xid: 79", "p.yaml:6: xid: no fault has both `signal` and `xid`"),
        ("crashes", "warning", "p.yaml:3: name: there is a built-in rule \"warning\" already"),
        ("every: 1.5h", "url: http://localhost", "p.yaml:15: url: a probe has either"),
        ("min_ranks: 75%", "action: stop", "p.yaml:1: `action` is a key of a rule"),
        ("rules:", "Faults:", "p.yaml:2: `Faults` is a key of a drill"),
    ] {
        let found = load(&CLEAN.replace(right, wrong)).unwrap_err();
        assert!(found.starts_with(error), "{found}");
    }
}

#[test]
fn a_file_that_is_too_deep_or_expands_without_end_is_refused() {
    assert!(load(&format!("rules: {}", "[".repeat(30_000))).is_err());
    let layers = (1..30).map(|at| format!("k{at}: &a{at} [*a{0}, *a{0}, *a{0}, *a{0}]\n", at - 1));
    assert!(
        load(&layers.fold("k0: &a0 x\n".to_owned(), |all, line| all + &line))
            .unwrap_err()
            .contains("repetition")
    );
    assert!(
        load(&format!("rules:\n{}", "- action: stop\n".repeat(257)))
            .unwrap_err()
            .contains("256 rules at most")
    );
}
