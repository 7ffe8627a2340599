"""Reads small text files and keys. Text is UTF-8, with or without a byte order mark, and nothing else."""

import os
from pathlib import Path

from kvbus.base.errors import KvbusError

_LARGEST_FILE = 16 << 20


def read_text(path: str | Path, *, setting: str = "", largest: int = _LARGEST_FILE) -> str:
    """Read a file of at most `largest` bytes. `setting` is the option that named it, for the error.

    Raises:
        KvbusError: The file cannot be read, is too large, or is not UTF-8. The error never quotes it.
    """
    where = f"`{setting}`: {path}" if setting else str(path)
    try:
        with open(path, "rb") as file:
            content = file.read(largest + 1)
    except OSError as error:
        raise KvbusError(f"{where}: {error.strerror}; check the path") from None
    except ValueError:
        raise KvbusError(f"{where!r} is not a path, as it has a null character; correct it") from None
    if len(content) > largest:
        raise KvbusError(f"{where}: is over {largest >> 20} MiB; is this the right file?")
    return decode_text(content, where)


def decode_text(content: bytes, where: str) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise KvbusError(f"{where}: is not UTF-8 text; save it as UTF-8") from None


def read_key(setting: str, path: str | Path) -> str:
    """Read a file that holds one API key or token, without the blank space around it."""
    return _one_key(read_text(path, setting=setting), f"`{setting}`: {path}")


def key_from_environment(name: str) -> str:
    """Read a key from the file that the variable NAME_FILE names, or else from NAME. Unset gives ""."""
    if path := os.environ.get(f"{name}_FILE"):
        return read_key(f"{name}_FILE", path)
    if given := os.environb.get(name.encode()):
        return _one_key(decode_text(given, name), name)
    return ""


def _one_key(text: str, where: str) -> str:
    key = text.strip()
    if not key:
        raise KvbusError(f"{where} is blank; put the key in it, or unset it")
    if not key.isprintable():  # an HTTP header could not carry it
        raise KvbusError(f"{where} has several lines or an invisible character; give the key alone, in UTF-8")
    return key
