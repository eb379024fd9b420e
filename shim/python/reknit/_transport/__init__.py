"""Carries a call's tensors: on the native plane, or through NCCL or Gloo."""
