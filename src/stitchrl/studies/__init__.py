"""Many runs from one file, on local processes or a Ray cluster, and their table."""
