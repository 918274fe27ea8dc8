"""What users' code and other processes depend on."""

import pickle
from pathlib import Path

import public_api
from isolation import python
from mmgp.allocator import sharing

HANDLE = b"\xffmmgp-handle"
# This is how mmgp 0.5.0 pickles the IPC handle of a tensor that it sends to another process.
PICKLED_BY_0_5_0 = (
    b"\x80\x04\x95@\x00\x00\x00\x00\x00\x00\x00\x8c\x16mmgp.allocator.sharing\x94\x8c\x0e"
    b"receive_ticket\x94\x93\x94C\x0c\xffmmgp-handle\x94\x85\x94R\x94."
)


def test_the_public_api_is_the_listed_one() -> None:
    """A line that disappears breaks users. public_api.py says how to record a deliberate change."""
    listed = set(Path(__file__).with_name("public_api.txt").read_text(encoding="utf-8").splitlines())
    found = set(public_api.lines())
    assert sorted(listed - found) == [], "these are gone"
    assert sorted(found - listed) == [], "these are new"


def test_a_handle_that_0_5_0_pickled_prepares_a_new_process_to_open_it() -> None:
    script = (
        "import pickle, torch; before = torch.UntypedStorage._new_shared_cuda; "
        f"handle = pickle.loads({PICKLED_BY_0_5_0!r}); "
        "print(bytes(handle), torch.UntypedStorage._new_shared_cuda is not before)"
    )
    result = python("-c", script)
    assert result.stdout == f"{HANDLE!r} True\n", result.stderr


def test_a_handle_is_still_pickled_as_0_5_0_expects() -> None:
    assert pickle.dumps(sharing.Ticket(HANDLE), protocol=4) == PICKLED_BY_0_5_0
