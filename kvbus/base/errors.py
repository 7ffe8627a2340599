class KvbusError(Exception):
    """A fault that the user can mend. Its message gives the cause and the remedy."""
