"""Environment ids."""


def plain_id(env_id: str) -> str:
    """Without the "module:" prefix, which asks Gymnasium to import that module."""
    return env_id.rpartition(":")[2]
