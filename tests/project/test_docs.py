"""The manual: its links lead somewhere, and its snippets run as they are written."""

import base64
import os
import re
import shlex
import subprocess
import textwrap

import pytest
import yaml
from markdown_it import MarkdownIt

from cluster import Cluster
from harness import BIN, REKNIT, ROOT
from kubernetes import render

PAGES = {
    path: MarkdownIt("commonmark").enable("table").parse(path.read_text())
    for path in [
        *(ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")),
        *sorted(ROOT.glob("docs/**/*.md")),
    ]
}
# A snippet's place in a script: the name of its page, and its number there.
PLACE = re.compile(r"( *)<([\w/-]+ \d+)>")
SET_UP = """
import os, shutil, torch, torch.distributed as dist, torch.distributed.checkpoint, reknit
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, batch):
        return super().forward(batch).square().mean()

def work(step):
    optimizer.zero_grad()
    for shard in step.shards():
        (loss := model(shard.batch)).backward()
        step.mean("loss", loss)
    optimizer.step()

torch.manual_seed(0)
dataset = held_out = torch.randn(64, 4)
"""
MODEL = """
dist.init_process_group("reknit")
model = DistributedDataParallel(Net())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
"""
# TensorBoard and W&B, with the parameters that the porting guide uses.
LOGGERS = """
import sys, types

logged = []

class SummaryWriter:
    def __init__(self, log_dir, *, purge_step=None): ...
    def add_scalar(self, tag, scalar_value, global_step): ...
    def close(self): ...

class Run:
    def __init__(self, *, project, group=None): ...
    def log(self, data, step): logged.append(step)
    def finish(self): ...

sys.modules["torch.utils.tensorboard"] = types.SimpleNamespace(SummaryWriter=SummaryWriter)
sys.modules["wandb"] = types.SimpleNamespace(init=Run)
"""
# The flags, and a script in which each <page number> stands for that page's snippet.
SCRIPTS = {
    "first job": ("", "<README 0>\nassert step.index == 999"),
    "interface": (
        "",
        MODEL
        + textwrap.dedent("""
        os.makedirs(output_folder := f"old{dist.get_rank()}")
        <steps 0>
        assert os.path.exists(output_folder) == (dist.get_rank() > 0)
        <checks 0>
        <python 0>
        <python 2>
        for step in job.steps(1000, data=data):
            with step:
                work(step)
            <python 4>
            <snapshots 0>
            <python 1>
        assert 2 < step.index < 999 and result.numel() == 1
        upload, folder = os.listdir, "."
        <hangs 0>
        """),
    ),
    "checkpoints": (
        "",
        MODEL
        + textwrap.dedent("""
        class corpus:
            def shard(shards, shard):
                return torch.ones(4000, 4)

        state = {"model": model, "optimizer": optimizer}
        <checkpoints 0>
        <python 3>
        for step in job.steps(1000, data=data):
            with step:
                work(step)
        <checkpoint-format 0>
        torch.testing.assert_close(state["model"], model.module.state_dict(), rtol=0, atol=0)
        """),
    ),
    "porting": (
        "",
        LOGGERS
        + textwrap.dedent("""
        <porting 0>
        assert best < 0.5
        logged.clear()
        <porting 1>
        assert progress.best < 0.5 and logged == (list(range(200)) if job.is_main else [])
        assert os.path.exists("best.pt") and os.path.exists("saved/step-00000200")
        """),
    ),
    "framework": ("", f"import types{MODEL}<framework-loop 0>\nassert loop.index == 20"),
    "layout": (
        "--nproc-per-node 8 --mesh dp=2,dp_shard=2,tp=2",
        textwrap.dedent("""
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        dist.init_process_group("reknit")
        model, plan = torch.nn.Sequential(torch.nn.Linear(4, 8)), {"0": ColwiseParallel()}
        <layouts 0>
        assert replicas.size() == 2 and model[0].weight.to_local().shape == (2, 4)
        """),
    ),
}


def name_of(page):
    return "index" if page == ROOT / "docs" / "README.md" else page.stem


def snippets(language):
    found = {}
    for path, tokens in PAGES.items():
        texts = [token.content for token in tokens if token.info == language]
        found |= {f"{name_of(path)} {number}": text for number, text in enumerate(texts)}
    return found


def anchors(page):
    pairs = zip(PAGES[page], PAGES[page][1:], strict=False)
    titles = [text.content for opening, text in pairs if opening.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def links(page):
    marks = [child.attrs for token in PAGES[page] for child in token.children or []]
    return filter(None, (attrs.get("href", attrs.get("src")) for attrs in marks))


def test_each_page_has_a_name_of_its_own():
    assert len(set(map(name_of, PAGES))) == len(PAGES)


def test_the_index_lists_each_page():
    index = ROOT / "docs" / "README.md"
    listed = {index, *(index.parent / link for link in links(index))}
    assert {page for page in PAGES if page.parent != ROOT} <= listed


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for link in links(page):
        file, _, anchor = link.partition("#")
        if "://" not in link:
            target = (page.parent / file).resolve() if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_commands_have_the_flags_that_are_shown():
    lines = "".join(snippets("sh").values()).replace("\\\n", " ").splitlines()
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("reknit ")]
    assert len(commands) > 15
    for _, command, *words in commands:
        offered = subprocess.check_output([REKNIT, command, "--help"], text=True)
        shown = {word for word in words if word.startswith("--")}
        assert shown <= set(re.findall(r"--[\w-]+", offered)), command


def test_each_python_snippet_has_a_script():
    used = [name for _, script in SCRIPTS.values() for _, name in PLACE.findall(script)]
    assert sorted(used) == sorted(snippets("python"))


def test_the_porting_guides_changes_lead_from_its_first_script_to_its_last():
    before, after = (set(snippets("python")[f"porting {n}"].splitlines()) for n in (0, 1))
    lines = "".join(snippets("diff").values()).splitlines()
    removed, added = ({line[1:] for line in lines if line[:1] == sign} for sign in "-+")
    assert removed <= before | added and added <= after | removed


@pytest.mark.full
@pytest.mark.parametrize(("flags", "script"), SCRIPTS.values(), ids=SCRIPTS)
def test_python_snippets_run(launch, flags, script):
    def fill(place):
        return textwrap.indent(snippets("python")[place[2]], place[1])

    launch(SET_UP + PLACE.sub(fill, script), ranks=2, flags=flags).finish()


@pytest.mark.parametrize("name", sorted(snippets("yaml").keys() - {"drills 0", "kubernetes 0"}))
def test_config_snippets_can_be_used(launch, name):
    def check(text):
        return launch.command(REKNIT, "config", "check", launch.script(text, "job.yaml"))

    text = snippets("yaml")[name]
    if isinstance(built_in := yaml.safe_load(text), list):
        for rule in built_in:
            refusal = check(yaml.safe_dump({"rules": [rule]})).finish(2).stderr
            assert f'there is a built-in rule "{rule["name"]}" already' in refusal
    else:
        check(text).finish()


@pytest.mark.full
def test_the_drill_can_be_planned(launch, operator):
    cluster = Cluster(launch, 2, f"--rdzv-id {operator.job}", seats=2).train("auto")
    cluster.start("a")
    cluster.start("b")
    operator.trains_with(4)
    file = launch.script(snippets("yaml")["drills 0"], "drill.yaml")
    assert "slow rank 3" in operator("drill", file, "--dry-run", "--force").stdout
    cluster.finish()


@pytest.mark.full
def test_the_chart_takes_the_values():
    objects = render("gpt", **yaml.safe_load(snippets("yaml")["kubernetes 0"]))
    config = base64.b64decode(re.search('job.yaml: "(.*)"', objects)[1])
    assert '"claimName":"saved"' in objects and b"/app/train.py" in config


@pytest.mark.full
def test_the_policy_can_be_checked_explained_and_run(launch):
    launch.script(snippets("yaml")["rules 0"], "job.yaml")
    launch.script("print('trained')", "train.py")
    shell = ["sh", "-ec", snippets("sh")["rules 0"]]
    env = {"PATH": f"{BIN}:{os.environ['PATH']}"}
    said = launch.command(*shell, cwd=launch.folder, env=env).finish().stdout
    assert 'rule "failing node" matches' in said and said.count("trained") == 4
