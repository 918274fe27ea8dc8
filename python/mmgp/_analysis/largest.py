"""Names a moment's largest holders in a sentence, for the out-of-memory message."""

from collections import Counter

from mmgp._analysis.breakdown import ROLES, UNKNOWN, folded
from mmgp._analysis.moments import Moment, Origin, Origins
from mmgp.sizes import in_words

_NAMED = 3
_LONGEST_NAME = 200


def sentence(moment: Moment, origins: Origins) -> str:
    """Counts only what is in VRAM, because freeing the rest would not help."""
    held: Counter[str] = Counter()
    for group in moment.groups():
        held[_name_of(origins.get(group.origin, UNKNOWN))] += group.bytes - group.away
    named = [f"{_one_line(name)} ({in_words(nbytes)})" for name, nbytes in (+held).most_common(_NAMED)]
    return f"The largest holders of VRAM: {'; '.join(named)}." if named else ""


def _name_of(origin: Origin) -> str:
    if origin.role in ROLES and origin.model:
        return f"{ROLES[origin.role]} of {origin.model}"
    inside = ".".join(filter(None, (origin.model, folded(origin.module))))
    return f"{ROLES.get(origin.role, 'tensors')} from {origin.line}" + f", in {inside}" * bool(inside)


def _one_line(name: str) -> str:
    return "".join(each if each.isprintable() else " " for each in name[:_LONGEST_NAME])
