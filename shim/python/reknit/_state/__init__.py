"""All that changes in training: how it is found, described, kept for an undo, and moved."""
