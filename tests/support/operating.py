"""Runs operators' commands against one job, among any others on this machine."""

import json
import re
import subprocess
import urllib.error
import urllib.request
import uuid

from harness import PATIENCE, REKNIT, wait_until

MARKUP = '<b id="x">&\\n'


class Operator:
    def __init__(self):
        self.job = f"job-{uuid.uuid4().hex[:8]}"

    def words(self, *words):
        return [REKNIT, *map(str, words), "--job", self.job]

    def __call__(self, *words, code=0):
        options = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL}
        done = subprocess.run(self.words(*words), timeout=PATIENCE * 2, **options)
        assert code in (None, done.returncode), done.stdout + done.stderr
        return done

    def json(self, *words, code=0):
        return json.loads(self(*words, "--json", code=code).stdout or "null")

    def refusal(self, *words, code=1):
        return self(*words, code=code).stderr

    def status(self):
        return self.json("status", code=None) or {}

    def trains_with(self, ranks):
        def status():
            found = self.status()
            is_so = (found.get("state"), found.get("ranks")) == ("training", ranks)
            return (
                is_so and all(s["step"] for s in found["seats"] if s["rank"] is not None) and found
            )

        return wait_until(status, f"training with {ranks} ranks", every=0.2)


def http_address(run):
    return run.until(lambda: re.findall(r"HTTP is served at (\S+)", run.stderr), "HTTP")[0]


def get(address, path, **options):
    """The status and the body."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(urllib.request.Request(f"http://{address}{path}", **options)) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
