"""From logs to a run: the tasks, the folder, and the steps of `train`."""
