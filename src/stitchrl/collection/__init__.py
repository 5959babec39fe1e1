"""Making logs in a simulator."""
