"""Snapshots in memory that the runner keeps, for state that has no replica."""
