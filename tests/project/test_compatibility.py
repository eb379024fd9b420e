"""What programs and stored files rely on. REKNIT_RECORD=1 adds what is new to the record.

No line may ever leave fixtures/interface.txt, and no other fixture may change.
"""

import inspect
import json
import os
import re
import subprocess

import reknit
from harness import FIXTURES, REKNIT, kill
from operating import get, http_address
from small_jobs import job

RECORD = FIXTURES / "interface.txt"
# Their keys depend on the run or on the machine.
OPEN_MAPPINGS = ("phases_ms", "absent", "record")


def assert_as_recorded(topic, names):
    lines = set(RECORD.read_text().splitlines())
    recorded = {line for line in lines if line.startswith(f"{topic} ")}
    present = {f"{topic} {name}" for name in names}
    assert not recorded - present, "users rely on these"
    if os.environ.get("REKNIT_RECORD"):
        RECORD.write_text("".join(f"{line}\n" for line in sorted(lines | present)))
    else:
        assert not present - recorded, "these are new; run this with REKNIT_RECORD=1"


def output(*words):
    return subprocess.run([REKNIT, *map(str, words)], capture_output=True, text=True).stdout


def paths(value, path):
    yield path
    if isinstance(value, list):
        for item in value:
            yield from paths(item, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith(OPEN_MAPPINGS):
        for key, item in value.items():
            yield from paths(item, f"{path}.{key}")


def test_commands_and_flags():
    def names(*command):
        text = output(*command, "--help")
        for flags in re.findall(r"^ {2,6}((?:-\w, )?--[\w-]+)", text, re.M):
            yield from (" ".join([*command, flag]) for flag in flags.split(", "))
        listed = text.partition("Commands:\n")[2].partition("\n\n")[0]
        for name in set(re.findall(r"^  (\S+)", listed, re.M)) - {"help"}:
            yield from names(*command, name)

    assert_as_recorded("flag", names())


def test_config_keys_and_their_values():
    def names(schema, path):
        yield from (f"{path}={value}" for value in schema.get("enum", []))
        for key, inner in schema.get("properties", {}).items():
            yield f"{path}.{key}"
            yield from names(inner, f"{path}.{key}")
        for inner in [*schema.get("anyOf", []), *filter(None, [schema.get("items")])]:
            yield from names(inner, path)

    assert_as_recorded("config", names(json.loads(output("config", "schema")), ""))


def test_python_names_and_parameters():
    def names(name, value):
        yield name
        if inspect.isclass(value):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-1])
            for member, inner in vars(value).items():
                if member in ("__init__", "__len__") or not member.startswith("_"):
                    yield from names(f"{name}.{member}", inner)
        elif inspect.isfunction(value):
            for at, it in enumerate(inspect.signature(value).parameters.values()):
                place = "" if it.kind in (it.KEYWORD_ONLY, it.VAR_KEYWORD) else f" at {at}"
                yield f"{name}({it.replace(annotation=it.empty)}){place}"

    public = [(name, getattr(reknit, name)) for name in reknit.__all__]
    assert_as_recorded("python", (it for pair in public for it in names(*pair)))


def test_json_of_commands_that_need_no_job():
    calls = ["plan --mesh dp=2,tp=2", "explain --signal SIGKILL", "bench -b 8 -e 8", "check"]
    answers = {call.split()[0]: json.loads(output(*call.split(), "--json")) for call in calls}
    assert_as_recorded("json", (it for name in answers for it in paths(answers[name], name)))


def test_events_status_routes_and_metrics_of_a_job(launch, operator):
    script = job("""
        for step in reknit.Job(state, checkpoint_dir="saved").steps(None):
            with step:
                work(step)
                threading.Event().wait(0.02)
                optimizer.step()
    """)
    run = launch(script, ranks=2, flags=f"--rdzv-id {operator.job} --http 0 --on-failure repair")
    operator.trains_with(2)
    kill(run.pid(1))
    run.event("recovered")
    answers = {
        "status": operator.trains_with(2),
        "drill": operator.json("drill", "kill", "--rank", 1, "--dry-run"),
        "stacks": operator.json("stacks"),
        "checkpoint": operator.json("checkpoint"),
    }
    address = http_address(run)
    routes = {it: get(address, it) for it in ("/healthz", "/readyz", "/status", "/metrics")}
    names = [f"route {route} {code}" for route, (code, _) in routes.items()]
    names += [f"metric {it}" for it in re.findall(r"^# TYPE (.*)", routes["/metrics"][1], re.M)]
    answers["stop"] = operator.json("stop")
    names += [it for name in answers for it in paths(answers[name], name)]
    events = [event for event in run.finish(75).events() if event["event"] != "warning"]
    names += [it for event in events for it in paths(event, f"event {event['event']}")]
    assert_as_recorded("job", names)


def test_a_stored_event_log_gives_its_report(launch):
    run = launch.command(REKNIT, "report", FIXTURES / "events-1.jsonl").finish()
    assert "1 fault and a goodput of" in run.stderr
    assert "was killed by SIGKILL" in (run.folder / "report.html").read_text()
