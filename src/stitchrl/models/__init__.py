"""World models: what a log shows of how the world answers an action."""
