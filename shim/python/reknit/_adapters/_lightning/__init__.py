"""The adapter for the Trainer of Lightning, by either of its package names."""

from __future__ import annotations

import functools
import os
from types import ModuleType
from typing import Any

import torch.distributed as dist

from reknit._adapters import _fallback
from reknit._distributed import _session
from reknit._loop._framework_loop import FrameworkLoop

from ._fitting import Fitting
from ._names import Names
from ._ranks import spare_the_logs

# They replace the model's parameters, its schedulers or the loop while it trains.
_OTHER_CALLBACKS = (
    *("StochasticWeightAveraging", "ModelPruning", "BatchSizeFinder", "LearningRateFinder"),
)


def adapt(module: ModuleType) -> None:
    usual, names = module.Trainer._fit_impl, Names(module.__name__.removesuffix(".trainer.trainer"))
    spare_the_logs(names)

    @functools.wraps(usual)
    def fit(
        trainer: Any, model: Any, train: Any, val: Any, data: Any, resume: Any, *rest: Any
    ) -> None:
        if what := _unsupported(names, trainer, model):
            _fallback.announce(what)
            return usual(trainer, model, train, val, data, resume, *rest)  # type: ignore[no-any-return]
        # A joiner's state comes from a donor, and its checkpoint might be removed meanwhile.
        resume = None if _session.is_joiner() else FrameworkLoop.checkpoint_of_this_run() or resume
        with Fitting(names, trainer).in_place_of_the_loop():
            usual(trainer, model, train, val, data, resume, *rest)

    module.Trainer._fit_impl = fit


def _unsupported(names: Names, trainer: Any, model: Any) -> str | None:
    if release := _fallback.other_release(names.package.split(".")[0]):
        return release
    strategy, kinds = trainer.strategy, names.module("strategies")
    is_ddp = type(strategy) is kinds.DDPStrategy and strategy._start_method == "popen"
    is_sharded = names.is_sharded(strategy)
    callbacks = {kind.__name__ for it in trainer.callbacks for kind in type(it).__mro__}
    takes_iterator = names.module("utilities.signature_utils").is_param_in_hook_signature
    features = {
        f"the strategy {type(strategy).__name__}": not (
            is_ddp or is_sharded or type(strategy) is kinds.SingleDeviceStrategy
        ),
        "a tensor_parallel_size other than 1": is_sharded and strategy._tensor_parallel_size != 1,
        **{f"the callback {name}": name in callbacks for name in _OTHER_CALLBACKS},
        "a comm hook with a state": getattr(strategy, "_ddp_comm_state", None) is not None,
        "AsyncCheckpointIO": type(strategy.checkpoint_io).__name__ == "AsyncCheckpointIO",
        "reload_dataloaders_every_n_epochs": trainer.reload_dataloaders_every_n_epochs,
        "a time as val_check_interval": getattr(trainer, "_val_check_time_interval", None),
        "a training_step that takes dataloader_iter": takes_iterator(
            model.training_step, "dataloader_iter", explicit=True
        ),
        "a fit without training batches": trainer.limit_train_batches == 0,
    }
    if what := next((what for what, is_used in features.items() if is_used), None):
        return what
    if is_ddp and not dist.is_initialized():
        strategy.setup_environment()
    elif is_sharded and not dist.is_initialized():
        strategy._setup_distributed()
    workers = os.environ.get("LOCAL_WORLD_SIZE")
    if not (is_ddp or is_sharded) and os.environ["WORLD_SIZE"] != "1":
        return f'workers that each train alone (set strategy="ddp" and devices={workers})'
    return _fallback.other_job()
