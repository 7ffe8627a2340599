import subprocess
import sys

import pytest

from support.engine_urls import TOY


@pytest.fixture(scope="session")
def toy_site(tmp_path_factory):
    site = tmp_path_factory.mktemp("toy")
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--quiet", "--target", site, TOY], check=True)
    return site


@pytest.fixture
def toy_installed(toy_site, monkeypatch):
    """For the programs that a test starts."""
    monkeypatch.setenv("PYTHONPATH", str(toy_site))
