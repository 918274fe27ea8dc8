"""Reads a report's JSON."""

import json
from pathlib import Path

from mmgp._analysis.report import FORMAT, VERSION, Report
from mmgp.sizes import GIB, in_words

_MOST_BYTES = GIB
_MOST_DIGITS = 20  # This many hold any integer of 64 bits. Far longer ones overflow a float.


def read(path: Path) -> Report:
    """Raises ValueError for a file that is not a report, and OSError for one that cannot be read."""
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} is larger than {in_words(_MOST_BYTES)}, which is the limit for a report")
    try:
        report = json.loads(path.read_bytes(), parse_int=_integer)
    except OverflowError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    except MemoryError:
        raise ValueError(f"this machine has too little RAM to read {path}") from None
    except (ValueError, RecursionError) as error:
        hint = " Give the .json file, not the Markdown beside it." * (path.suffix.lower() == ".md")
        raise ValueError(f"{path} is not a whole JSON file: {error}.{hint}") from None
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise ValueError(f"{path} is not a report of mmgp's")
    if report.get("version") != VERSION:
        raise ValueError(f"{path} has format version {report.get('version')!r}, and this mmgp reads version {VERSION}")
    if not isinstance(report.get("simulated"), bool):
        raise ValueError(f'{path} is damaged: "simulated" must be true or false')
    return report


def _integer(text: str) -> int:
    if len(text) > _MOST_DIGITS:
        raise OverflowError(f"the number {text[:_MOST_DIGITS]}... is too large")
    return int(text)
