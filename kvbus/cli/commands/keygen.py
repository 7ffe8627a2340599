import os
from pathlib import Path
from typing import Annotated

from typer import Argument

from kvbus.base.errors import KvbusError


def run(name: Annotated[Path, Argument(help="The path of the two files, without an extension.")]) -> None:
    """Make a CURVE key pair for the ZMQ bus: NAME.key to hand out, and NAME.key_secret to keep.

    Example: kvbus keygen keys/bridge
    """
    from zmq.auth import create_certificates

    if taken := [path for path in (Path(f"{name}.key"), Path(f"{name}.key_secret")) if path.exists()]:
        raise KvbusError(f"{taken[0]} exists; choose another name, or remove it first")
    try:
        name.parent.mkdir(parents=True, exist_ok=True)
        os.umask(0o077)
        public, secret = create_certificates(name.parent, name.name)
        os.chmod(public, 0o644)
    except OSError as error:
        raise KvbusError(f"cannot write in {name.parent}: {error.strerror}; choose another folder") from None
    print(f"public: {public}\nsecret: {secret}")
