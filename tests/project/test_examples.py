"""The examples, each with a kill, and reknit as its users install it."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from harness import BIN, EXAMPLES, kill

pytestmark = pytest.mark.full
ROOT = EXAMPLES.parent


def test_the_gan_repeats_bit_for_bit_and_learns_the_ring(launch):
    args = (EXAMPLES / "train_gan.py", "--steps=300", "--save=weights.pt")
    calm = launch(*args).finish()
    run = launch(*args, flags="--on-failure repair")
    for seat, step in enumerate([49, 99, 149]):
        run.said(f"step {step:4}")
        kill(run.pid(seat))
    run.finish()
    assert len(run.events("joined")) == 3
    torch.testing.assert_close(
        *(torch.load(r.folder / "weights.pt") for r in (run, calm)), rtol=0, atol=0
    )
    assert float(run.stdout.split()[-3]) == pytest.approx(2.0, abs=0.5)


@pytest.mark.soak
def test_distilgpt2_repeats_bit_for_bit(launch):
    args = (EXAMPLES / "finetune_distilgpt2.py", "--samples=4", "--shards=2", "--save=tuned")
    calm = launch(*args, ranks=2).finish()
    run = launch(*args, ranks=2, flags="--on-failure repair")
    run.said("step   1")
    kill(run.pid(0))
    run.finish()
    assert len(run.events("joined")) == 1
    assert run.stdout.splitlines()[-1] == calm.stdout.splitlines()[-1]
    first, second = (
        float(line.split()[-1]) for line in calm.stdout.splitlines() if "perplexity" in line
    )
    assert second < first
    tuned = [(r.folder / "tuned/model.safetensors").read_bytes() for r in (run, calm)]
    assert hash(tuned[0]) == hash(tuned[1])


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.soak)])
def test_installed_outside_the_checkout_it_runs_the_demo(launch, tmp_path, source):
    """The wheel is that of `make wheel`."""

    def uv(*args):
        subprocess.run([BIN / "uv", "--quiet", *args], check=True, env=env, cwd=tmp_path)

    # Compiled dependencies are shared with the checkout's build, which saves minutes.
    env = {**os.environ, "CARGO_TARGET_DIR": str(ROOT / "target")}
    uv("venv", "--python", sys.executable, "env")
    (package,) = ROOT.glob("dist/*.whl") if source == "wheel" else [f"git+file://{ROOT}"]
    uv("pip", "install", "--python", "env", "--no-deps", package)
    # PyTorch comes from the tests' environment. Its .pth files, and so its reknit, are not read.
    site = next(tmp_path.glob("env/lib/*/site-packages"))
    (site / "torch.pth").write_text(sysconfig.get_path("purelib"))
    examples = shutil.copytree(EXAMPLES, tmp_path / "examples")

    python = tmp_path / "env/bin/python"
    where = launch.command(python, "-c", "import reknit; print(reknit.__file__)").finish().stdout
    assert Path(where.strip()).is_relative_to(site)
    if source == "wheel":
        demo = launch.command(python, examples / "demo.py").finish()
        assert "repair: 0 of " in demo.stdout and demo.stderr.count("after a stall of") >= 5
    else:
        job = [
            tmp_path / "env/bin/reknit",
            "run",
            "--nproc-per-node=4",
            examples / "train_gpt.py",
            "--steps=21",
        ]
        assert "step   20" in launch.command(*job).finish().stdout
