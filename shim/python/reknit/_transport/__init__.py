"""Carries a call's tensors: on the native plane, or through a collective library."""
