"""Has Lightning follow the job's ranks, and hands its loggers and its bar to a new rank 0."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from reknit._adapters._rank_zero import RankZero, by_name
from reknit._basics._swaps import swapped
from reknit._checkpoint import _framework_saves
from reknit._data._passes import Member
from reknit._data._samplers import Split
from reknit._distributed import _mesh, _session

from ._csv_files import continue_csv_files
from ._names import Names


def spare_the_logs(names: Names) -> None:
    """A later worker's set-up would begin a new version of them, or clear the old one."""
    if _session.is_joiner() or os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
        continue_csv_files(names)
    if _session.is_joiner():
        guard = names.of_fabric("utilities.rank_zero").rank_zero_only
        guard.rank = guard.rank or 1
        for kind in ("DDPStrategy", "ModelParallelStrategy"):
            getattr(names.module("strategies"), kind).set_world_ranks = lambda strategy: None


class Ranks:
    def __init__(self, names: Names, trainer: Any) -> None:
        self._names, self._trainer, self._epoch = names, trainer, -1
        self._guard = names.of_fabric("utilities.rank_zero").rank_zero_only
        self._is_main = dist.get_rank() == 0 and not _session.is_joiner()

    @contextlib.contextmanager
    def in_set_up(self) -> Iterator[None]:
        trainer = self._trainer
        if environment := getattr(trainer.strategy, "cluster_environment", None):
            # The script may ask after it has destroyed the group.
            world: Any = dist.group.WORLD
            environment.global_rank, environment.world_size = world.rank, world.size
            environment.validate_settings = lambda *args, **options: None
            trainer.strategy.set_world_ranks = lambda: None
        self._guard.rank = dist.get_rank() or int(_session.is_joiner())
        if not _session.is_joiner() and (state := _framework_saves.state_of_this_run()):
            self._take_versions(state["values"].get("position/versions"))
        yield

    def end_set_up(self, position: Any) -> None:
        trainer, own = self._trainer, self._names.package
        versions = [getattr(logger, "_version", None) for logger in trainer.loggers]
        dist.broadcast_object_list(first := [versions])
        self._take_versions(first[0])
        continue_csv_files(self._names)
        self._position, self._versions = position, first[0]
        others = (it for it in trainer.callbacks if not type(it).__module__.startswith(own))
        self._rank_zero = RankZero(by_name(others))

    def _take_versions(self, versions: list[Any] | None) -> None:
        for logger, version in zip(self._trainer.loggers, versions or (), strict=False):
            if version not in (None, getattr(logger, "_version", None)):
                logger._version, logger._experiment = version, None

    @contextlib.contextmanager
    def in_the_loop(self) -> Iterator[None]:
        connector = self._trainer._logger_connector
        usual, self._position.versions = connector.log_metrics, self._versions

        def log_metrics(metrics: Any, *args: Any, **options: Any) -> None:
            """TensorBoard's writer would hold them for minutes, and lose them with its worker."""
            usual(metrics, *args, **options)
            for logger in self._trainer.loggers if metrics and self._is_main else ():
                if isinstance(logger, self._names.module("loggers").TensorBoardLogger):
                    logger.experiment.flush()

        self._split_evaluations()
        with swapped(connector, log_metrics=log_metrics):
            yield

    def _split_evaluations(self) -> None:
        """Among the ranks that there are. That holds for a test after the fit too."""
        trainer, sizes = self._trainer, range(1, _mesh.layout().replicas + 1)
        count = self._names.module("trainer.connectors.data_connector")._parse_num_batches

        def reset(loop: Any, usual: Any) -> None:
            limit = getattr(trainer, f"limit_{loop._stage.dataloader_prefix}_batches")
            for at, loader in enumerate(loop._combined_loader.flattened):
                if hasattr(loader, "batch_sampler") and (split := Split.of(loader, sizes)):
                    split.set(dist.get_rank(), dist.get_world_size())
                    loop._max_batches[at] = count(loop._stage, len(loader), limit)
            usual()

        for loop in (
            trainer.fit_loop.epoch_loop.val_loop,
            trainer.validate_loop,
            trainer.test_loop,
        ):
            loop.reset = functools.partial(reset, loop, loop.reset)

    def follow(self, member: Member) -> None:
        if member.epoch == self._epoch:
            return
        self._epoch, was_main, self._is_main = member.epoch, self._is_main, member.rank == 0
        self._guard.rank = member.rank
        if was_main == self._is_main:
            return
        trainer, module = self._trainer, self._trainer.lightning_module
        if bar := trainer.progress_bar_callback:
            bar.on_train_end(trainer, module)
            bar.teardown(trainer, module, "fit")
            bar.enable() if self._is_main else bar.disable()
            bar.on_train_start(trainer, module)
            bar.on_train_epoch_start(trainer, module)
        for callback in self._rank_zero.not_set_up() if self._is_main else ():
            with RankZero.setting_up(callback):
                callback.setup(trainer, module, trainer.state.fn)
                callback.on_fit_start(trainer, module)
                callback.on_train_start(trainer, module)
