class KvbusError(Exception):
    """A problem that the user can fix, such as a bad setting, an unreadable file or an unreachable engine.

    Its one argument is a message in the form "cause; remedy". The message is logged and shown as it is, so
    a plugin that raises one must keep prompt tokens and salts out of it. The `kvbus` command prints it
    without a traceback, and exits with status 2.
    """
