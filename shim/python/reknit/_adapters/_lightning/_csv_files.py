"""Lets the CSV logger of a new rank 0 go on in the file of the one before."""

from __future__ import annotations

import csv
from typing import Any

from ._names import Names


def continue_csv_files(names: Names) -> None:
    """A new writer would remove the file, and one that has paused would lack its columns."""
    writers = names.of_fabric("loggers.csv_logs")._ExperimentWriter
    if "_reknit_continues" in vars(writers):
        return
    usual = writers.save

    def save(writer: Any) -> None:
        path, files = writer.metrics_file_path, writer._fs
        if writer.metrics and files.isfile(path):
            with files.open(path, "r", newline="") as file:
                writer.metrics_keys = next(csv.reader(file), [])
        usual(writer)

    def rewrite(writer: Any, columns: list[str]) -> None:
        path, files = writer.metrics_file_path, writer._fs
        with (
            files.open(path, "r", newline="") as old,
            files.open(f"{path}.part", "w", newline="") as new,
        ):
            table = csv.DictWriter(new, columns)
            table.writeheader()
            table.writerows(csv.DictReader(old))
        files.mv(f"{path}.part", path)

    writers.save, writers._rewrite_with_new_header = save, rewrite
    writers._check_log_dir_exists = writers._reknit_continues = lambda writer: None
