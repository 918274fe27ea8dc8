"""Reads a report's JSON."""

import json
from pathlib import Path
from typing import Any

FORMAT = "mmgp-report"
VERSION = 1

Report = dict[str, Any]


def read(path: Path) -> Report:
    try:
        report = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        hint = " Give the .json file, not the Markdown beside it." * (path.suffix.lower() == ".md")
        raise ValueError(f"{path} is not a whole JSON file: {error}.{hint}") from None
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise ValueError(f"{path} is not a report of mmgp's")
    if report.get("version") != VERSION:
        raise ValueError(f"{path} has format version {report.get('version')!r}, and this mmgp reads version {VERSION}")
    return report
