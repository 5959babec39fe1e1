"""Logs: the Dataset, its readers and its audit."""
