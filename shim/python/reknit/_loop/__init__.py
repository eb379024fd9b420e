"""A Job's loop and its steps."""
