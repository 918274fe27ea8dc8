"""The one thing that the design assumes of the hardware beyond NVIDIA's documentation."""

import shutil
import subprocess
from pathlib import Path

import pytest

from isolation import has_gpu


@pytest.mark.gpu
@pytest.mark.skipif(not has_gpu() or not shutil.which("nvcc"), reason="it needs a GPU and nvcc")
def test_a_kernel_may_use_one_page_through_two_addresses(tmp_path):
    program = tmp_path / "aliases"
    source = Path(__file__).with_name("aliases.cu")
    subprocess.run(["nvcc", "-O2", "-arch=native", source, "-lcuda", "-o", program], check=True)
    assert subprocess.check_output([program], text=True).splitlines() == [
        "stream, plain: 0",
        "stream, dependent launch: 0",
        "graph, plain: 0",
        "graph, dependent launch: 0",
    ]
