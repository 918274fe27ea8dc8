"""Chooses a profile by the RAM and the VRAM that there are."""

from collections.abc import Mapping

from mmgp.offload.options import MAIN_IDS, profile_type
from mmgp.sizes import in_words

# The activations' size is unknown beforehand, and a model that comes whole cannot make room for them.
_LARGEST_SHARE_TO_COME_WHOLE = 0.4


def choose(sizes: Mapping[str, int], pinnable: int, vram: int) -> tuple[profile_type, str]:
    """Returns the profile for models of these sizes, and a sentence that says why."""
    total, largest = sum(sizes.values()), max(sizes.values())
    comes_whole = largest <= _LARGEST_SHARE_TO_COME_WHOLE * vram
    main = next((sizes[name] for name in MAIN_IDS if name in sizes), None)
    if total > pinnable and main is not None and main <= pinnable:
        chosen = profile_type.LowRAM_HighVRAM if comes_whole else profile_type.LowRAM_LowVRAM
    elif total > pinnable and 2 * pinnable < (main or total):
        chosen = profile_type.VerylowRAM_LowVRAM
    elif total > pinnable and main is not None:  # Most of the main model can still be pinned.
        chosen = profile_type.LowRAM_LowVRAM
    else:
        chosen = profile_type.HighRAM_HighVRAM if comes_whole else profile_type.HighRAM_LowVRAM
    return chosen, (
        f"Auto chose profile {chosen.value}, {chosen.name}. The models take {in_words(total)}, and "
        f"{in_words(max(pinnable, 0))} of RAM may be pinned. The largest takes {in_words(largest)}, and "
        f"{in_words(vram)} of VRAM is free."
    )
