"""Further features of the frameworks, and the scripts that an adapter leaves alone."""

import json
import re

import pytest
import torch

from fitted import Fitted, assert_survivors_went_on, fit, fit_under_torchrun
from harness import EXAMPLES, SCRIPTS, kill

pytestmark = pytest.mark.full


def test_a_subclass_with_peft_and_mixed_precision_stops_early_at_the_same_step(launch):
    def outcome(*faults):
        flags, settings = "--adapter transformers --on-failure repair", {"faults": faults}
        run = launch(SCRIPTS / "with_trl.py", json.dumps(settings), ranks=3, flags=flags).finish()
        assert_survivors_went_on(run, len(faults))
        logs = [
            {name: it for name, it in row.items() if not name.endswith(("runtime", "second"))}
            for row in torch.load(run.folder / "result")
        ]
        return logs, (run.folder / "model" / "adapter_model.safetensors").read_bytes()

    logs, weights = outcome(["forward", 1, 0], ["evaluation", 8, 1], ["forward", 10, 2])
    assert logs[-1]["step"] == 12 and "mean_token_accuracy" in logs[0]
    assert (logs, weights) == outcome()


def test_lightning_with_its_own_updates_loader_processes_and_frequent_validation(launch):
    arguments = {"val_check_interval": 3, "precision": "bf16-mixed", "max_steps": 14}
    settings = {"manual": True, "loaders": 1, "arguments": arguments}
    faults = [["update", 1, 0], ["evaluation", 3, 1], ["log", 9, 2]]
    run = fit(launch, "lightning", faults=faults, **settings).finish()
    assert run.actions() == ["repair"] * 3 and "the module makes its own updates" in run.stderr
    own = Fitted(fit_under_torchrun(launch, "lightning", **settings).finish())
    Fitted(run).assert_close_to(own, ["val_loss", "loss_epoch", "accuracy"])


def test_another_release_trains_on_its_own_backend_and_says_so(launch):
    script = """
        import lightning, torch.distributed as dist
        from lightning.pytorch.demos.boring_classes import BoringModel

        lightning.__version__ = "9.1.0"
        options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "logger": False}
        lightning.Trainer(max_steps=2, **options).fit(BoringModel())
        print(f"on {dist.get_backend()}")
    """
    run = launch(script, ranks=2, flags="--adapter auto").finish()
    assert run.stderr.count("does not support lightning 9.1.0 (it knows 2.5 and 2.6)") == 1
    assert run.stdout.count("on gloo") == 2


@pytest.mark.parametrize("arguments", [{"auto_find_batch_size": True}, {"use_cpu": False}])
def test_an_unsupported_feature_falls_back(launch, arguments):
    (name,), arguments = (
        arguments,
        arguments | {"max_steps": 4, "save_strategy": "no", "load_best_model_at_end": False},
    )
    run = fit(launch, "transformers", arguments=arguments).finish()
    assert len(re.findall(f"the adapter does not support .*{name}", run.stderr)) == 1
    assert (run.folder / "result").exists() and not run.events("loop_opened")


@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_without_the_flag_the_start_names_it(launch, framework):
    script = f"if False:\n    import {framework}\n    {framework}.Trainer()\n"
    run = launch(script, ranks=1, flags="--no-warm-start").finish()
    assert f"with --adapter {framework} the others would keep training" in run.stderr


@pytest.mark.parametrize(
    ("example", "saved"),
    [
        ("with_transformers", "trained/model.safetensors"),
        ("with_lightning", "trained.ckpt"),
        ("accelerate_loop", "accelerate-state/optimizer.bin"),
    ],
)
def test_the_example_outlives_rank_0(launch, example, saved):
    flags = "--adapter auto" if example.startswith("with") else ""
    run = launch(EXAMPLES / f"{example}.py", ranks=2, flags=flags)
    run.event("loop_opened")
    kill(run.pid(0))
    assert run.finish().actions() == ["auto"] and (run.folder / saved).exists()
    assert "start slower" not in run.stderr


def test_an_evaluation_that_is_sorted_by_length_has_each_sample_at_any_size(launch):
    arguments = {
        "train_sampling_strategy": "group_by_length",
        "max_steps": 5,
        "save_strategy": "no",
    }
    settings = {"arguments": arguments | {"load_best_model_at_end": False}}
    run = fit(launch, "transformers", "scale-in", faults=[["forward", 1, 2]], **settings).finish()
    whole = fit(launch, "transformers", **settings).finish()
    Fitted(run).assert_close_to(Fitted(whole), ["eval_loss", "eval_accuracy"])
    assert "lost" not in whole.stderr.replace("a lost rank will", "")


def test_a_counter_of_micro_batches_keeps_the_job_from_scaling_in(launch):
    script = """
        import lightning
        from lightning.pytorch.demos.boring_classes import BoringModel

        class Counting(BoringModel):
            def training_step(self, batch, number):
                self.seen += 1
                return super().training_step(batch, number)

        (model := Counting()).seen = 0
        options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "logger": False}
        lightning.Trainer(max_steps=3, **options).fit(model)
    """
    run = launch(script, ranks=2, flags="--adapter lightning").finish()
    assert run.events("forecast")[-1]["action"] == "repair"
    assert "module.seen changes with each micro-batch" in run.stderr


def test_a_founder_that_has_undone_no_round_and_a_joiner_take_the_same_exact_mean(launch, operator):
    script = """
        import json, os, lightning
        from lightning.pytorch.demos.boring_classes import BoringModel

        class Validating(BoringModel):
            def validation_step(self, batch, number):
                rank = self.global_rank
                self.log("rank", float(rank), batch_size=1 + rank, sync_dist=True)

            def on_validation_end(self):
                if self.global_rank == 1 and not self.trainer.sanity_checking:
                    mean = self.trainer.callback_metrics["rank"].item()
                    print(json.dumps({"pid": os.getpid(), "mean": mean}), flush=True)

        options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "logger": False}
        limits = {"max_epochs": -1, "limit_train_batches": 2, "limit_val_batches": 1}
        lightning.Trainer(enable_progress_bar=False, **options, **limits).fit(Validating())
    """
    run = launch(script, ranks=2, flags=f"--adapter lightning --rdzv-id {operator.job}")
    run.until(run.printed, "a validation")
    operator("scale", 1)
    operator("scale", 2)
    run.until(lambda: len({it["pid"] for it in run.printed()}) == 2, "the joiner's validation")
    assert {round(it["mean"], 4) for it in run.printed()} == {0.6667}
    assert not run.events("fault")


def test_a_lone_worker_of_lightning_goes_on_from_a_checkpoint_in_mid_epoch(launch):
    settings = {"ranks": 1, "arguments": {"val_check_interval": 6, "max_epochs": 2}}
    flags = "--snapshot-memory off"
    run = fit(launch, "lightning", flags=flags, faults=[["forward", 3, 0]], **settings).finish()
    assert run.actions() == ["restart"]
    Fitted(run).assert_equals(Fitted(fit(launch, "lightning", **settings).finish()))


def test_a_joiner_with_no_samples_in_a_metrics_lists_takes_part_in_its_value(launch):
    script = """
        import json, os, pathlib, lightning, torch, torchmetrics
        from lightning.pytorch.demos.boring_classes import BoringModel

        class Ranking(BoringModel):
            def training_step(self, batch, number):
                # Too large to be kept for a lost rank.
                labels = torch.arange(9000) % 3
                self.area.update(torch.nn.functional.one_hot(labels).float(), labels)
                return super().training_step(batch, number)

            def on_train_epoch_end(self):
                self.trainer.strategy.barrier()
                if self.global_rank == 1 and not os.path.exists("died"):
                    pathlib.Path("died").touch()
                    os.kill(os.getpid(), 9)
                print(json.dumps({"area": self.area.compute().item()}), flush=True)

        (model := Ranking()).area = torchmetrics.AUROC("multiclass", num_classes=3)
        options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "logger": False}
        limits = {"max_epochs": 1, "limit_train_batches": 2, "limit_val_batches": 0}
        lightning.Trainer(enable_progress_bar=False, **options, **limits).fit(model)
    """
    run = launch(script, ranks=2, flags="--adapter lightning --on-failure repair").finish()
    assert run.printed() == [{"area": 1}] * 2 and run.actions() == ["repair"]
