"""Has the Trainer write each checkpoint beside its place, and moves it there when it is whole."""

from __future__ import annotations

import contextlib
import shutil
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch.distributed as dist

from reknit._basics._swaps import swapped
from reknit._distributed import _session
from reknit._loop._framework_loop import FrameworkLoop

from ._position import Position

# Neither the Trainer's resume nor its upload to the Hub looks at a folder with this prefix.
_ASIDE = "_reknit-"


def _remove(path: str | Path, ignore_errors: bool = True) -> None:
    """A checkpoint that is half removed must not be found either."""
    aside = Path(path).with_name(f"{_ASIDE}removed-{Path(path).name}")
    shutil.rmtree(aside, ignore_errors=True)
    with contextlib.suppress(OSError):
        Path(path).rename(aside)
    shutil.rmtree(aside, ignore_errors=True)


class Checkpoints:
    def __init__(self, module: ModuleType, trainer: Any, position: Position) -> None:
        self._module, self._trainer, self._at = module, trainer, position
        self._usual = module.Trainer._save_checkpoint
        self._folder = Path(trainer.args.output_dir)

    @contextlib.contextmanager
    def published_whole(self, loop: FrameworkLoop) -> Iterator[None]:
        """Below any subclass's method, which so finds the checkpoint in its place."""

        def save(trainer: Any, model: Any, trial: Any) -> None:
            path = self._save(model)
            if dist.get_rank() == 0 and not trainer.args.save_only_model:
                loop.saved(path)
            dist.barrier()  # Callbacks on any rank may read it next.

        with swapped(self._module.Trainer, _save_checkpoint=save):
            yield

    def save_alone(self) -> Path:
        trainer = self._trainer
        alone = {"save_only_model": False, "push_to_hub": False, "save_on_each_node": False}
        with swapped(trainer.args, **alone):
            return self._save(trainer.model_wrapped)

    def _save(self, model: Any) -> Path:
        trainer, args, state = self._trainer, self._trainer.args, self._trainer.state
        session = _session.current()
        assert session
        name = f"checkpoint-{state.global_step}"
        aside = self._folder / f"{_ASIDE}{session.epoch}-{session.seat}"
        if args.should_save:
            for stale in self._folder.glob(f"{_ASIDE}*"):
                is_a_peers = args.save_on_each_node and f"{_ASIDE}{session.epoch}-" in stale.name
                if not is_a_peers:
                    shutil.rmtree(stale, ignore_errors=True)
        best = state.best_model_checkpoint
        with swapped(
            trainer,
            _get_output_dir=lambda trial: str(aside),
            _push_from_checkpoint=lambda folder: None,
            _save_rng_state=lambda folder: None,  # The step decides the random numbers.
        ):
            self._usual(trainer, model, None)
        of_the_best = self._folder / f"checkpoint-{state.best_global_step}"
        is_there = state.best_global_step == state.global_step or of_the_best.exists()
        state.best_model_checkpoint = str(of_the_best) if is_there else best
        if args.should_save:
            state.save_to_json(str(aside / name / "trainer_state.json"))
            self._at.write(trainer, aside / name)
            self._publish(aside / name, self._folder / name)
            shutil.rmtree(aside, ignore_errors=True)
        if args.push_to_hub:
            trainer._push_from_checkpoint(str(self._folder / name))
        if args.should_save:
            self._rotate()
        return self._folder / name

    @staticmethod
    def _publish(whole: Path, place: Path) -> None:
        """What a subclass or a callback has put there before stays."""
        for extra in place.iterdir() if place.exists() else ():
            if not (whole / extra.name).exists():
                (shutil.copytree if extra.is_dir() else shutil.copy2)(extra, whole / extra.name)
        replaced = whole.with_name("replaced")
        with contextlib.suppress(FileNotFoundError):
            place.rename(replaced)
        whole.rename(place)

    def _rotate(self) -> None:
        trainer, safely = self._trainer, types.SimpleNamespace(rmtree=_remove)
        if hasattr(trainer, "_rotate_checkpoints"):
            with swapped(self._module, shutil=safely):
                return trainer._rotate_checkpoints(use_mtime=True, output_dir=str(self._folder))  # type: ignore[no-any-return]
        with swapped(sys.modules["transformers.trainer_utils"], shutil=safely):
            self._module.rotate_checkpoints(
                output_dir=str(self._folder),
                save_total_limit=trainer.args.save_total_limit,
                best_model_checkpoint=trainer.state.best_model_checkpoint,
                use_mtime=True,
            )
