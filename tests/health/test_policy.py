"""The policy: in a running job, under `reknit explain`, and as a file."""

import json
import signal

import jsonschema
import pytest
import yaml

from harness import EXAMPLES, FIXTURES, PATIENT, REKNIT, kill
from small_jobs import job

POLICIES = sorted((EXAMPLES / "policies").glob("*.yaml"))
RULES = """
    rules:
      - name: diverged
        log: 'loss is (nan|inf)'
        action: stop
      - name: data server
        exit_code: [3, 4]
        action: restart
        backoff: 100ms
        budget: 2
"""


def reknit(launch, *words, code=0):
    run = launch.command(REKNIT, *words).finish(code)
    return run.stderr if code else run.stdout


@pytest.mark.parametrize("policy", POLICIES, ids=lambda path: path.stem)
def test_each_example_can_be_used_and_fits_the_schema(launch, policy):
    assert "can be used, with 4 rules" in reknit(launch, "config", "check", policy)
    schema = json.loads(reknit(launch, "config", "schema"))
    assert schema == json.loads((EXAMPLES.parent / "docs" / "config.schema.json").read_text())
    jsonschema.validate(yaml.safe_load(policy.read_text()), schema)
    for right, wrong in [
        ("action:", "acton:"),
        ("cause: ", "cause: x"),
        ("max_restarts", "retries"),
    ]:
        with pytest.raises((jsonschema.ValidationError, yaml.YAMLError)):
            jsonschema.validate(yaml.safe_load(policy.read_text().replace(right, wrong)), schema)


def test_config_check_names_the_line_and_the_nearest_key(launch):
    path = launch.script(RULES.replace("budget", "budgit"), "job.yaml")
    error = reknit(launch, "config", "check", path, code=2)
    assert error == f"error: {path}:10: unknown key `budgit`; did you mean `budget`?\n"


def test_explain_shows_the_rule_that_matches_and_why_those_before_do_not(launch):
    policy = EXAMPLES / "policies" / "cluster.yaml"
    text = reknit(
        launch, "explain", "--config", policy, "--xid", "74", "--repeats", "3", "--spares", "1"
    )
    assert text.splitlines()[2:] == [
        "a worker on node 3 is on an unhealthy node: Xid 74, which needs a look at NVLink, "
        "which makes 3 such faults there",
        '  rule "failing node" does not match: the cause is unhealthy and xid and needs_look, '
        "not crashed or frozen or device_error or needs_new_process",
        '  rule "straggler" does not match: the cause is unhealthy and xid and needs_look, '
        "not slow",
        '  rule "NVLink" matches',
        '  action: quarantine, and meanwhile auto (rule "NVLink" says quarantine)',
    ]


def test_explain_takes_every_cause_that_a_rule_may_name(launch):
    rule = json.loads(reknit(launch, "config", "schema"))["properties"]["rules"]["items"]
    for cause in (choice["const"] for choice in rule["properties"]["cause"]["anyOf"][0]["oneOf"]):
        policy = launch.script(f"rules: [{{name: it, cause: {cause}, action: stop}}]", "p.yaml")
        (fault,) = json.loads(
            reknit(launch, "explain", "--json", "--config", policy, "--cause", cause)
        )["faults"]
        assert fault["decision"]["rule"] == "it"


def test_rules_match_exit_codes_and_output_and_a_log_replays_under_another_policy(launch):
    flags = f"--max-restarts 9 --config {launch.script(RULES, 'job.yaml')}"
    spent = launch("raise SystemExit(3)\n", ranks=1, flags=flags).finish(1)
    decisions = [(e["action"], e["rule"], e["backoff_ms"]) for e in spent.events("decision")]
    assert decisions == [
        ("restart", "data server", 100),
        ("restart", "data server", 200),
        ("stop", "data server", 0),
    ]
    assert "its budget of 2 in 60 min is spent" in spent.stderr
    diverged = launch("print('loss is nan')\nraise SystemExit(3)\n", ranks=1, flags=flags).finish(1)
    assert [(e["action"], e["rule"]) for e in diverged.events("decision")] == [("stop", "diverged")]

    def replay(log, *flags):
        faults = json.loads(reknit(launch, "explain", "--json", log, *flags))["faults"]
        return [(fault["logged_action"], fault["decision"]["action"]) for fault in faults]

    log = diverged.folder / "events.jsonl"
    assert replay(log, *flags.split()) == [("stop", "stop")]
    log.write_bytes(b"\xef\xbb\xbf" + log.read_bytes().replace(b"\n", b"\r\n\r\n") + b'{"versi')
    assert replay(log, "--max-restarts", "1") == [("stop", "restart")]
    assert "it has no events" in reknit(launch, "explain", POLICIES[0], code=2)


def test_a_stored_event_log_replays(launch):
    text = reknit(launch, "explain", FIXTURES / "events-1.jsonl")
    assert "was killed by SIGKILL\n" in text and text.endswith(
        "  action: auto (--on-failure auto)\n  in the log: auto\n"
    )


def test_sighup_reloads_the_policy_and_a_bad_file_leaves_the_old_one(launch, agent):
    daemon, settings = agent(), agent.config.read_text()
    run = launch(PATIENT, "none", 0, ranks=2, flags=agent.flag)

    def reload(rules, answer):
        agent.config.write_text(settings + rules)
        kill(daemon.process.pid, signal.SIGHUP)
        daemon.until(lambda: answer in daemon.stderr, answer)

    run.event("worker_started", 2)
    reload("rules: [{name: new, action: stop}]\n", "the policy is reloaded, with 1 rule")
    run.event("policy_reloaded")
    reload("rules: [{name: newer, action: stpo}]\n", "the old policy stays in force")
    assert "agent.yaml:4: action: unknown action `stpo`; did you mean `stop`?" in daemon.stderr
    kill(run.pid(1))
    assert run.finish(1).event("decision")["rule"] == "new"


@pytest.mark.full
def test_auto_waits_for_a_repair_where_a_smaller_step_would_lose_more(launch):
    script = job("""
        import time
        for step in reknit.Job(state).steps(3):
            with step:
                if step.index == 2:
                    time.sleep(3 * (os.environ["RANK"] == "1" and not reknit.is_joiner()))
                    die_once(1)
                time.sleep(4 * (step.index == 1) * len(step.share))
                work(step)
                optimizer.step()
    """)
    decision = launch(script, ranks=2).finish().event("decision")
    figures = decision["estimate_ms"]
    assert (decision["wanted"], decision["action"]) == ("auto", "repair")
    assert figures["smaller_step"] == pytest.approx(2 * figures["step"]) and figures["step"] >= 4000
    assert figures["wait"] == figures["repair"] < figures["scale_in"]
    assert "waiting loses" in decision["reason"]
