"""HTTP, metrics and alerts, webhooks, the event log's files, `reknit top` and `reknit report`."""

import json
import os
import re
import socket
import subprocess
import threading
from html.parser import HTMLParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from harness import DEPLOY, PATIENCE, REKNIT, kill, read_lines, wait_until
from operating import MARKUP, get, http_address

full = pytest.mark.full

PLAIN = "import signal\nprint('up', flush=True)\nsignal.pause()\n"
ERROR = "</pre><script>document.title = 'taken'</script><img src=x>\x1b[31m"
STEPPER = f"""
    import os, time, torch, reknit
    torch.distributed.init_process_group("reknit")
    job = reknit.Job({{"model": torch.nn.Identity()}})
    for step in job.steps(None):
        with step:
            if job.seat == 1 and step.index == 5 and not reknit.is_joiner():
                raise ValueError({ERROR!r})
            time.sleep(0.06 if job.seat == 2 else 0.01)
"""


@pytest.fixture
def hook():
    """A webhook that answers with each of its `codes`, then with 200. A None never answers."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.posts.append(body | {"signed": self.headers["Authorization"]})
            if (code := server.codes.pop(0) if server.codes else 200) is None:
                return done.wait()
            self.send_response(code)
            self.end_headers()

    server, done = ThreadingHTTPServer(("127.0.0.1", 0), Handler), threading.Event()
    server.posts, server.codes = [], []
    server.flag = f"--webhook http://127.0.0.1:{server.server_port}/hook"
    threading.Thread(target=server.serve_forever).start()
    yield server
    done.set()
    server.shutdown()


def test_http_only_reads_and_outlasts_silent_clients(launch, agent):
    daemon = launch.command(REKNIT, "agent", "--config", agent.config, "--http", "0")
    address = http_address(daemon)
    assert address.startswith("127.0.0.1:")
    codes = [get(address, path)[0] for path in ("/healthz", "/readyz", "/status", "/metrics", "/")]
    assert codes == [200, 503, 503, 200, 404]
    run = launch(PLAIN, ranks=2, flags=agent.flag)
    run.said("up", 2)
    silent = [socket.create_connection(address.split(":")) for _ in range(70)]
    kill(run.pid(1))
    run.said("up", 4)
    assert get(address, "/readyz")[0] == 200 and silent[0].recv(1) == b""
    assert [seat["state"] for seat in json.loads(get(address, "/status")[1])["seats"]] == [
        "member"
    ] * 2
    assert re.search(
        r'^reknit_faults_total\{cause="killed".* 1$', get(address, "/metrics")[1], re.M
    )
    assert get(address, "/status", method="POST")[0] == 405
    assert get(address, "/status", headers={"Host": "elsewhere.invalid"})[0] == 421
    assert "cannot listen" in launch(PLAIN, flags=f"--http {address}").finish(2).stderr


def test_a_job_that_prometheus_scrapes_waits_to_tell_it_that_it_has_finished(launch):
    run = launch(PLAIN, ranks=1, flags="--http 0 --rdzv-id j")
    run.said("up")
    address, header = http_address(run), {"X-Prometheus-Scrape-Timeout-Seconds": "10"}
    assert "job_finish_time" not in get(address, "/metrics", headers=header)[1]
    run.process.terminate()
    run.until(lambda: "waiting for Prometheus" in run.stderr, "the wait")
    metrics = get(address, "/metrics", headers=header)[1]
    assert 'reknit_job_finish_time_seconds{job_name="j"}' in metrics
    run.finish(75)


def test_a_webhook_is_tried_again_and_gets_the_end(launch, hook):
    hook.codes = [503, 200, 400]
    token = launch.secret("a-token\n", "token")
    run = launch(
        PLAIN, ranks=1, flags=f"{hook.flag} --webhook-auth-file {token} --node-name <!here>"
    )
    run.said("up")
    kill(run.pid(0))
    assert "events for webhook are being lost" in run.finish(1).stderr
    assert [post["event"] for post in hook.posts] == ["fault", "fault", "decision", "ended"]
    first, last = hook.posts[0], hook.posts[-1]
    assert first["node"] == "<!here>" and "(&lt;!here&gt;, pid" in first["text"]
    assert last["root_cause"]["signal"] == "SIGKILL" and last["signed"] == "Bearer a-token"


def test_neither_a_silent_webhook_nor_a_full_disk_holds_a_recovery_up(launch, hook, operator):
    hook.codes = [None] * 99
    flags = f"{hook.flag} --events /dev/full --max-restarts 9 --rdzv-id {operator.job}"
    run = launch(PLAIN, ranks=1, flags=flags)
    for count in range(1, 4):
        run.said("up", count)
        kill(wait_until(lambda: operator.status()["seats"][0]["pid"], "its pid"))
    run.said("up", 4)
    assert {post["event"] for post in hook.posts} == {"fault"}
    assert run.stderr.count("events are being lost") == 1


def test_a_rotated_log_is_read_back_whole(launch, operator):
    flags = f"--events-max-size 4K --events-keep 9 --max-restarts 9 --rdzv-id {operator.job}"
    run = launch(PLAIN, ranks=1, flags=flags)
    for count in range(1, 10):
        run.said("up", count)
        kill(wait_until(lambda: operator.status()["seats"][0]["pid"], "its pid"))
    run.said("up", 10)
    operator("stop")
    parts = list(run.finish(75).folder.glob("events.jsonl*"))
    assert len(parts) > 2 and all(part.stat().st_size <= 4096 for part in parts)
    assert sum(line["event"] == "fault" for part in parts for line in read_lines(part)) == 9
    assert (
        "9 faults" in launch.command(REKNIT, "report", run.folder / "events.jsonl").finish().stderr
    )


def log_of(launch, *events):
    head = {"version": 1, "job": "gpt"}
    lines = [head | {"time": f"2026-01-01T00:00:{at:02}Z"} | event for at, event in events]
    return launch.script("".join(json.dumps(line) + "\n" for line in lines), "log.jsonl")


def plan(epoch, begins, seats):
    members = [{"seat": seat, "worker": seat + 1, "node": "a"} for seat in seats]
    return {"event": "plan", "epoch": epoch, "begins": begins, "seats": 2, "members": members}


def test_what_a_restart_has_cost_a_script_without_steps_is_unknown(launch):
    fault = {"event": "fault", "seat": 1, "rank": 1, "node": "a", "stage": "no_job"}
    log = log_of(
        launch,
        (0, plan(0, "afresh", [0, 1])),
        (20, fault | {"cause": "killed"}),
        (20, {"event": "decision", "action": "restart"}),
        (20, plan(1, "afresh", [0, 1])),
        (59, {"event": "ended", "outcome": "succeeded"}),
    )
    run = launch.command(REKNIT, "report", log).finish()
    page = (run.folder / "report.html").read_text()
    assert all(f'id="{name}">unknown<' in page for name in ("goodput", "longest", "lost"))
    assert "an unknown goodput" in run.stderr


def test_goodput_leaves_out_the_start_stalls_and_empty_seats(launch):
    fault = {"event": "fault", "seat": 1, "rank": 1, "node": "a", "stage": "training", "step": 9}
    log = log_of(
        launch,
        (0, plan(0, "afresh", [0, 1])),
        (10, {"event": "loop_opened"}),
        (20, fault | {"cause": "killed"}),
        (20, plan(1, "after_fault", [0])),
        (22, {"event": "recovered", "step": 7, "stall_ms": 2000}),
        (30, plan(2, "at_edge", [0, 1])),
        (31, {"event": "joined", "phases_ms": {"transfer": 1000}}),
        (50, {"event": "loop_closed"}),
        (59, {"event": "ended", "outcome": "succeeded"}),
    )
    page = launch.command(REKNIT, "report", log, "-o", "-").finish().stdout
    trained = 2 * 10 + 1 * 8 + 2 * 19
    assert f'id="goodput">{trained / (2 * 50):.1%}<' in page and 'id="lost">2<' in page
    for flags, problem in [(["--run", 2], "it has 1 run"), (["-o", log], "the event log itself")]:
        assert problem in launch.command(REKNIT, "report", log, *flags).finish(2).stderr


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def in_chromium(launch, path):
    quiet = ["background-networking", "component-update", "sync", "quic", "gpu"]
    flags = ["--headless", "--no-first-run", f"--user-data-dir={launch.folder / 'chromium'}"]
    flags += [f"--disable-{name}" for name in quiet] + ["--no-sandbox"] * (os.geteuid() == 0)
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom", path.as_uri()]
    browser = launch.command("chromium", *flags)
    assert browser.process.wait(PATIENCE) == 0
    return Page(browser.stdout)


def promtool(*words, text=None):
    done = subprocess.run(["promtool", *words], input=text, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


@full
def test_markup_stays_text_in_the_metrics_in_top_and_in_the_report(launch, operator, tmp_path):
    flags = [
        "--rdzv-id",
        operator.job,
        "--node-name",
        MARKUP,
        "--http",
        "0",
        "--events",
        "events.jsonl",
    ]
    flags += ["--nproc-per-node", 3, "--straggler-window", "2s", launch.script(STEPPER)]
    run = launch.command(REKNIT, "run", *flags)
    run.event("joined")
    run.event("warning")
    operator.trains_with(3)
    metrics = get(http_address(run), "/metrics")[1]
    promtool("check", "metrics", text=metrics)
    assert f"node_name={json.dumps(MARKUP)}" in metrics
    dashboard = (DEPLOY / "grafana/dashboard.json").read_text()
    used = re.findall(r"reknit_\w+", dashboard + (DEPLOY / "prometheus/alerts.yaml").read_text())
    served = re.findall(r"^reknit_\w+", metrics, re.M)
    assert set(used) - set(served) == {"reknit_job_finish_time_seconds"}

    def tmux(*words):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", run.tmp / "tmux", *words]
        return subprocess.check_output(command, text=True, env=os.environ | {"TEST_MARK": run.mark})

    def screen(text):
        shows = lambda: text in (shown := tmux("capture-pane", "-ep")) and shown  # noqa: E731
        return wait_until(shows, f"{text!r} in top", every=0.1)

    top = " ".join(operator.words("top"))
    tmux("new-session", "-dx", "150", "-y", "32", f"{top}; NO_COLOR=1 {top}; echo left $?; cat")
    shown = screen("straggler")
    assert MARKUP in shown and "3 of 3 ranks" in shown and "raised ValueError: </pre>" in shown
    assert "\x1b[38;5;" in shown or "\x1b[32m" in shown
    tmux("send-keys", "s")
    rows = re.sub("\x1b.*?m", "", screen("s by seat")).split("COMPUTING")[1].splitlines()
    assert rows[1].startswith("2 ") and rows[1].rstrip().endswith("straggler")
    tmux("send-keys", "q")
    assert not re.search(r"\x1b\[(3[0-8]|9\d)", screen("s slowest first"))
    tmux("resize-window", "-x", "20", "-y", "4")
    operator("stop")
    tmux("resize-window", "-x", "150", "-y", "32")
    screen("no longer has an agent")
    tmux("send-keys", "C-c")
    assert "seats" not in screen("left 0")
    tmux("kill-server")

    launch.command(
        REKNIT, "report", run.folder / "events.jsonl", "-o", tmp_path / "r.html"
    ).finish()
    page = in_chromium(launch, tmp_path / "r.html")
    assert f"Seat 1 ({MARKUP}) raised" in page.text and ERROR.split("\x1b")[0] in page.text
    assert f"reknit: job {operator.job}" in page.text and "\x1b" not in page.text
    assert not [tag for tag, has in page.tags if tag in ("script", "img") or has.get("id") == "x"]
    assert not [has for _, has in page.tags if "src" in has or "href" in has]
    drawn = [has["class"] for tag, has in page.tags if tag in ("rect", "circle")]
    assert drawn.count("trains") == 3 and {"fault", "warning", "stalls", "empty"} <= set(drawn)


@full
def test_each_alert_fires_on_its_trouble_and_the_dashboards_queries_parse(tmp_path):
    alerts = DEPLOY / "prometheus/alerts.yaml"
    calm = {
        "step_age_seconds": 1,
        "job_start_time_seconds": 5,
        "holding": 0,
        "ranks": 4,
        "seats": 4,
        "store_away": 0,
        "has_leader": 1,
        'faults_total,cause="killed"': 0,
        'node_changes_total,change="barred"': 0,
        'checkpoints_total,result="failed"': 0,
        'computing_seconds,seat="0"': 1,
        'computing_seconds,seat="1"': 1,
        'computing_seconds,seat="2"': 1,
    }
    gone = {"job_start_time_seconds": "5x10 stale _"}
    ends = [{"job_finish_time_seconds": "_x9 6 stale _"}, {'kube_job_complete,condition="true"': 1}]
    ends.append({"kube_job_status_suspended": 1})
    troubles = {
        None: {},
        "ReknitJobStandsStill": {"step_age_seconds": "0+60"},
        "ReknitJobHasDied": gone | {"job_finish_time_seconds": "4x5 stale _"},
        "ReknitJobWaitsForSeats": {"holding": 1},
        "ReknitJobBelowFullSize": {"ranks": 3},
        "ReknitFaultsAreFrequent": {'faults_total,cause="killed"': "0+1"},
        "ReknitStraggler": {'computing_seconds,seat="2"': 2},
        "ReknitNodeSetAside": {'node_changes_total,change="barred"': "0+1"},
        "ReknitCheckpointFails": {'checkpoints_total,result="failed"': "0+1"},
        "ReknitStoreIsAway": {"store_away": 1},
        "ReknitNodeHasNoLeader": {"has_leader": 0},
    }
    assert set(re.findall(r"alert: (\w+)", alerts.read_text())) == set(troubles) - {None}

    def case(alert, trouble):
        series = [(*name.partition(","), value) for name, value in (calm | trouble).items()]
        series = [(re.sub("^(?!kube)", "reknit_", name), *rest) for name, *rest in series]
        inputs = [
            {"series": f'{name}{{job_name="j",{label}}}', "values": f"{value}x60"}
            for name, _, label, value in series
        ]
        firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        check = {"expr": query, "eval_time": "45m", "exp_samples": firing}
        return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}

    cases = {"rule_files": [str(alerts)], "tests": [case(*pair) for pair in troubles.items()]}
    cases["tests"] += [case(None, gone | end) for end in ends]
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump(cases))
    promtool("test", "rules", tmp_path / "cases.yaml")

    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    queries = [re.sub(r"\$__\w+", "5m", it["expr"]) for panel in panels for it in panel["targets"]]
    rules = [{"record": f"query:{at}", "expr": query} for at, query in enumerate(queries)]
    (tmp_path / "queries.yaml").write_text(
        yaml.safe_dump({"groups": [{"name": "q", "rules": rules}]})
    )
    promtool("check", "rules", alerts, tmp_path / "queries.yaml")
