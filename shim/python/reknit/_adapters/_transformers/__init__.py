"""The adapter for the Trainer of Hugging Face transformers, and for its subclasses."""

from __future__ import annotations

import functools
import os
from types import ModuleType
from typing import Any

from reknit._adapters import _fallback
from reknit._distributed import _session
from reknit._loop._framework_loop import FrameworkLoop

from ._training import Training


def adapt(module: ModuleType) -> None:
    usual = module.Trainer.train

    @functools.wraps(usual)
    def train(
        trainer: Any,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        ignore_keys_for_eval: Any = None,
        **options: Any,
    ) -> Any:
        if what := _unsupported(module, trainer, trial):
            _fallback.announce(what)
            return usual(trainer, resume_from_checkpoint, trial, ignore_keys_for_eval, **options)
        # A joiner's state comes from a donor, and its checkpoint might be rotated away meanwhile.
        resume = None
        if not _session.is_joiner():
            resume = FrameworkLoop.checkpoint_of_this_run() or resume_from_checkpoint
        with Training(module, trainer, ignore_keys_for_eval).in_place_of_the_loop():
            return usual(trainer, resume, None, ignore_keys_for_eval, **options)

    module.Trainer.train = train


def _unsupported(module: ModuleType, trainer: Any, trial: Any) -> str | None:
    if release := _fallback.other_release("transformers"):
        return release
    args, layout = trainer.args, getattr(trainer.accelerator, "parallelism_config", None)
    optimizer = str(getattr(args.optim, "value", args.optim))
    flags = ("is_tp_enabled", "is_distributed_loading_by_transformers")
    own_loop = (
        getattr(type(trainer), name, None) is not getattr(module.Trainer, name, None)
        for name in ("_inner_training_loop", "_run_epoch")
    )
    is_alone = not trainer.accelerator.use_distributed and os.environ["WORLD_SIZE"] != "1"
    features = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP": trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled,
        "a model that is split over ranks": any(getattr(trainer, it, False) for it in flags)
        or (layout and layout.non_data_parallel_size > 1),
        "workers that each train alone (on CPUs, set use_cpu=True)": is_alone,
        "several GPUs in one worker": args.n_gpu > 1,
        "a search for hyperparameters": trial is not None,
        "auto_find_batch_size": args.auto_find_batch_size,
        "past_index": getattr(args, "past_index", -1) >= 0,
        "Apex": getattr(trainer, "use_apex", False),
        f"{optimizer}, which updates in the backward pass": optimizer.endswith(
            ("lomo", "_layerwise")
        ),
        "a subclass with a loop of its own": any(own_loop),
        "a trainer that keeps generated batches between steps": hasattr(
            trainer, "_buffered_inputs"
        ),
    }
    return (
        next((what for what, is_used in features.items() if is_used), None)
        or _fallback.other_job()
        or _fallback.own_state(trainer.model)
    )
