"""Gives a worker its device. REKNIT_TEST_DEVICE names the one that tests use: cpu, sim or cuda."""

import importlib
import os

import torch


def use_device(kind):
    if kind == "sim":
        importlib.import_module("simulated")
    if kind != "cpu":
        rank = int(os.environ.get("LOCAL_RANK", 0))
        torch.accelerator.set_device_index(rank % torch.accelerator.device_count())
    if kind == "cuda":
        # NCCL takes several ranks on one GPU if it believes them to be on different hosts.
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.accelerator.device_count():
            os.environ.update(NCCL_HOSTID=f"seat-{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True, warn_only=True)
    return torch.device(kind)
