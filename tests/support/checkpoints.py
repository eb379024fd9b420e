"""Reads checkpoints as a program would that has PyTorch and no reknit."""

import tempfile
import warnings

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name not in (".current", ".lock"))


def read(checkpoint):
    with tempfile.NamedTemporaryFile() as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp_to_torch_save(checkpoint, file.name)
        return torch.load(file.name, weights_only=False)


def trained(folder):
    """The parameters and the optimizer's state in a folder's newest checkpoint."""
    state = read(max(folder.glob("step-*")))
    return {"model": state["model"], "optimizer": state["optimizer"]["state"]}
