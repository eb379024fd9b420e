"""Every use of a name that PyTorch keeps private; see tests/backend/test_private_names.py."""

from . import checkpoints, ddp, fsdp, graphs, groups, meshes, pipelines, tensors

__all__ = ["checkpoints", "ddp", "fsdp", "graphs", "groups", "meshes", "pipelines", "tensors"]
