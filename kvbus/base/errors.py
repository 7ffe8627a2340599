from typing import TypeAlias

from kvbus.native import _native

# The ValueError with which kvbus refuses what a plugin gives it. Its text is fixed, so unlike the text of other
# exceptions it cannot hold a token or a salt, and is logged. It is defined in C++, which raises it too.
RefusedError: TypeAlias = _native.RefusedError


class KvbusError(Exception):
    """A problem that the user can fix, such as a bad setting, an unreadable file or an unreachable engine.

    Its one argument is a message in the form "cause; remedy". The message is logged and shown as it is, so
    a plugin that raises one must keep prompt tokens and salts out of it. The `kvbus` command prints it
    without a traceback, and exits with status 2.
    """
