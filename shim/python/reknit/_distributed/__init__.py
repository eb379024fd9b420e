"""This worker's place in its job, and the groups, meshes and DDP modules that follow it."""
