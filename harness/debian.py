"""Programs from Debian's packages, unpacked under build/ with no need for root: python -m harness.debian NAME"""

import subprocess
import sys
import tempfile
from pathlib import Path

from harness import BUILD


def unpack(package, into):
    with tempfile.TemporaryDirectory() as folder:

        def run(*command):
            subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=100)

        try:
            run("apt-get", "download", package)
        except subprocess.CalledProcessError:  # the package lists are missing or old
            Path(folder, "lists/partial").mkdir(parents=True)
            apt = ["apt-get", "-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}"]
            run(*apt, "update")
            run(*apt, "download", package)
        run("dpkg-deb", "-x", next(Path(folder).glob("*.deb")), into)


if __name__ == "__main__":
    unpack(sys.argv[1], BUILD / sys.argv[1])
