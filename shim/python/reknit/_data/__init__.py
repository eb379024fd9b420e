"""Gives each shard of each step its samples."""
