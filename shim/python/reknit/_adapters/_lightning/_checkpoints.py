"""Lightning's checkpoints: each appears whole, and says where in its round the loop stood."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from reknit._basics._swaps import swapped
from reknit._distributed import _identity
from reknit._loop import _step
from reknit._loop._framework_loop import FrameworkLoop
from reknit._loop._framework_rounds import FrameworkStep

from ._metrics import Metrics
from ._names import Names

KEY, VERSION = "reknit", 1


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


class Checkpoints:
    def __init__(self, names: Names, trainer: Any, position: Any) -> None:
        self._names, self._trainer, self._at = names, trainer, position
        self._kind = names.module("callbacks").ModelCheckpoint
        # What the checkpoint that was loaded has under the key; None if there was none.
        self._loaded: dict[str, Any] | None = None
        self._last: str | None = None

    def _callback(self) -> Any:
        ours = [it for it in self._trainer.callbacks if isinstance(it, self._kind)]
        return next((it for it in ours if it.save_last), ours[0] if ours else None)

    def _home(self) -> str:
        callback = self._callback()
        return (
            str(callback.dirpath) if callback else f"{self._trainer.default_root_dir}/checkpoints"
        )

    def folder(self) -> str:
        return os.getcwd() if "://" in self._home() else self._home()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        connector = self._trainer._checkpoint_connector
        usual = connector.restore_loops

        def restore_loops() -> None:
            saved = json.loads(connector._loaded_checkpoint.get(KEY, "{}"))
            self._loaded = saved if saved.get("version") == VERSION else {}
            usual()

        with swapped(connector, restore_loops=restore_loops):
            yield

    def first_step(self) -> int | None:
        """None unless the fit has resumed."""
        trainer, saved = self._trainer, self._loaded
        if saved is None:
            return None
        batches = trainer.fit_loop.epoch_loop.batch_progress.total.processed
        is_automatic = trainer.lightning_module.automatic_optimization
        return int(saved.get("step", trainer.global_step if is_automatic else batches))

    def resume(self, metrics: Metrics) -> None:
        """Finishes the counting that the checkpoint has interrupted."""
        trainer, fit = self._trainer, self._trainer.fit_loop
        own, saved, step = fit.epoch_loop, self._loaded, self.first_step()
        for loop in (fit, own, own.val_loop):
            loop.on_iteration_done()
        if saved is None or step is None:
            return
        batches, epochs = own.batch_progress, fit.epoch_progress
        if epochs.total.started == epochs.total.processed:
            stage = "pass"
        else:
            was_in_hook = batches.total.completed < batches.total.processed
            stage = saved.get("stage", "validation" if was_in_hook else "step")
        # Gradients are not saved, so a window that had begun is done again.
        is_inside = stage == "step" and not own._num_ready_batches_reached()
        begun = batches.current.processed % trainer.accumulate_grad_batches if is_inside else 0
        for counts in (batches.total, batches.current):
            counts.ready = counts.started = counts.processed = counts.processed - begun
            counts.completed = counts.processed - (stage == "after step")
        for counts in (epochs.total, epochs.current):
            counts.ready, counts.completed = counts.started, counts.processed
        own._batches_that_stepped = step - (stage in ("after step", "validation"))
        self._at.stage, done = stage, batches.current.processed
        trainer._logger_connector._first_loop_iter = done == 1 if done and stage != "pass" else None
        # An edited script may log otherwise, which Lightning refuses within one epoch.
        if saved.get("code") == self._code:
            metrics.load_state_dict(saved["metrics"])

    @contextlib.contextmanager
    def published_whole(self, loop: FrameworkLoop, metrics: Metrics) -> Iterator[None]:
        self._loop, self._metrics = loop, metrics
        self._code = _identity.describe({})["code"]
        strategy, exists = self._trainer.strategy, self._kind.file_exists
        # The paths that this step has found free. A try that failed may have written them.
        free: set[tuple[int, str]] = set()

        def file_exists(callback: Any, path: Any, trainer: Any) -> bool:
            free.difference_update([it for it in free if it[0] != loop.index])
            if not exists(callback, path, trainer) or self._is_from_before_going_back(path):
                free.add((loop.index, str(path)))
            return not strategy.reduce_boolean_decision((loop.index, str(path)) in free, all=False)

        def save(checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
            if strategy.is_global_zero:
                self._write(checkpoint, str(path), storage_options)
                is_at_hand = not isinstance(_step.given, FrameworkStep)
                if is_at_hand and "optimizer_states" in checkpoint:
                    loop.saved(path, is_exact=False)

        usual = strategy.save_checkpoint

        def save_together(
            checkpoint: dict[str, Any], path: Any, storage_options: Any = None
        ) -> None:
            self._write_together(
                checkpoint, Path(path), lambda to: usual(checkpoint, to, storage_options)
            )

        saves = save_together if self._names.is_sharded(strategy) else save
        with swapped(self._kind, file_exists=file_exists), swapped(strategy, save_checkpoint=saves):
            yield

    def _is_from_before_going_back(self, path: Any) -> bool:
        is_there = self._loop.is_repeat and os.path.exists(path)
        return is_there and bool(os.path.getmtime(path) >= self._at.began)

    def _write_together(
        self, checkpoint: dict[str, Any], path: Path, write: Callable[[Path], None]
    ) -> None:
        """A sharded checkpoint is a folder. Its writing begins and ends with a collective."""
        self._add_place(checkpoint)
        is_main = self._trainer.strategy.is_global_zero
        unfinished = path.with_name(f"_reknit-{self._loop.member.epoch}.part")
        for stale in path.parent.glob("_reknit-*.part") if is_main else ():
            _remove(stale)
        write(unfinished)
        if is_main:
            old = path.rename(path.with_name("_reknit-old.part")) if path.exists() else None
            unfinished.rename(path)
            if old:
                _remove(old)

    def _add_place(self, checkpoint: dict[str, Any]) -> None:
        if "optimizer_states" in checkpoint:
            place = {"version": VERSION, "step": self._loop.index, "stage": self._at.stage}
            rest = {"code": self._code, "metrics": self._metrics.state_dict()}
            checkpoint[KEY] = json.dumps(place | rest)

    def _write(self, checkpoint: dict[str, Any], path: str, options: Any = None) -> None:
        self._add_place(checkpoint)
        writer = self._trainer.strategy.checkpoint_io
        if "://" in path:
            return writer.save_checkpoint(checkpoint, path, storage_options=options)  # type: ignore[no-any-return]
        # Lightning's own move is a copy where the temporary folder is on another disk.
        unfinished = Path(path).with_name(f"_reknit-{self._loop.member.epoch}-{os.getpid()}.part")
        for stale in unfinished.parent.glob("_reknit-*.part"):
            stale.unlink(missing_ok=True)
        writer.save_checkpoint(checkpoint, str(unfinished), storage_options=options)
        unfinished.replace(path)

    def save_alone(self) -> str:
        """As the last checkpoint, which ``ckpt_path="last"`` finds."""
        self._names.of_fabric("utilities.rank_zero").rank_zero_only.rank = 0
        callback, path = self._callback(), f"{self._home()}/last.ckpt"
        if callback:
            paths = (
                callback.format_checkpoint_name({}, callback.CHECKPOINT_NAME_LAST, ver=version)
                for version in (None, *range(callback.STARTING_VERSION, 1000))
            )
            free = (it for it in paths if it == self._last or not callback._fs.exists(it))
            path = self._last = callback.last_model_path = callback.last_model_path or next(free)
        self._write(self._trainer._checkpoint_connector.dump_checkpoint(False), path)
        return path
