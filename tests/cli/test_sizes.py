import pytest

from mmgp.sizes import GIB, Size, parse_size


@pytest.mark.parametrize(
    ("value", "size"),
    [
        (0, Size(0)),
        (12e9, Size(12_000_000_000)),
        ("4096", Size(4096)),
        ("512 B", Size(512)),
        ("12GiB", Size(12 * GIB)),
        (" 12 gb ", Size(12 * GIB)),
        ("1.5G", Size(3 * GIB // 2)),
        (".5 KiB", Size(512)),
        ("80%", Size(share=0.8)),
    ],
)
def test_sizes_are_read(value, size):
    assert parse_size(value) == size


@pytest.mark.parametrize(
    "value", ["", "GiB", "-1GiB", "12 parsecs", "1,5G", "9" * 400, "9" * 400 + "%", 10**400, -1, 0.8, 1e999, True, None]
)
def test_other_values_are_refused(value):
    with pytest.raises(ValueError, match="size"):
        parse_size(value)
