"""Puts the page's markup, style and scripts together as one HTML document."""

from base64 import b64encode
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, distribution
from importlib.resources import files
from pathlib import Path
from string import Template

import msgspec

from kvbus.analytics import wording
from kvbus.analytics.audit.findings import Findings
from kvbus.analytics.report import Report
from kvbus.base.errors import KvbusError

CHART_LIBRARY = "ui/plotly.min.js"  # relative, so that the page also works behind a proxy's path prefix
_SCRIPTS = ("elements", "figures", "charts", "causes", "report", "audit", "main")


def live_page() -> str:
    """The page that polls the router's /report. It holds no figures, so it can be served without the token."""
    script = _own_script()
    policy = f"script-src 'self' {_allowed(script)}; connect-src 'self'"
    return _document(f'<script src="{CHART_LIBRARY}"></script>', script, policy, saved=None)


def saved_page(figures: Report | Findings) -> str:
    """The page with these figures and all its scripts in it, so that it needs no server."""
    script = _own_script()
    library = chart_library().decode() if isinstance(figures, Report) else ""
    policy = f"script-src {_allowed(library)} {_allowed(script)}"
    return _document(f"<script>{library}</script>", script, policy, saved=figures)


def chart_library() -> bytes:
    """Plotly.js, from the Python package that ships it. The package's own code is never imported."""
    try:
        return Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js"))).read_bytes()
    except (PackageNotFoundError, OSError):
        raise KvbusError("the page's chart library is missing; run: pip install plotly") from None


def _document(library_element: str, script: str, script_policy: str, saved: Report | Findings | None) -> str:
    data = {
        "saved": saved,
        "causes": wording.CAUSE_WORDS,
        "wastes": wording.WASTE_WORDS,
        "setAside": wording.SET_ASIDE_WORDS,
        "waits": wording.WAIT_WORDS,
        "parts": wording.PART_WORDS,
    }
    return Template(_read("page.html")).substitute(
        # The browser itself then refuses anything from outside, and any script but these.
        policy=f"default-src 'none'; {script_policy}; style-src 'unsafe-inline'; img-src data:; "
        "base-uri 'none'; form-action 'none'",
        style=_read("page.css"),
        curve_limit=wording.CURVE_LIMIT,
        # With no "<" in it, no name can end the element.
        data=msgspec.json.encode(data).decode().replace("<", "\\u003c"),
        library=library_element,
        script=script,
    )


def _own_script() -> str:
    return '"use strict";\n' + "\n".join(_read(f"scripts/{name}.js") for name in _SCRIPTS)


def _allowed(script: str) -> str:
    return f"'sha256-{b64encode(sha256(script.encode()).digest()).decode()}'"


def _read(name: str) -> str:
    return files("kvbus.analytics.page").joinpath(name).read_text(encoding="utf-8")
