"""Simulators shaped like users' problems, each with a logger, so that a policy's true return is known."""
