"""Judging a policy from a log alone."""
