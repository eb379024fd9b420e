"""How the workers agree that a round, such as a step, has committed."""
