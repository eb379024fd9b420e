"""Saves the state to disk, and resumes from there."""
