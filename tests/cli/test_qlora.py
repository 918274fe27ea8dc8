"""A real QLoRA script under `accelerate launch`. It needs bitsandbytes."""

import importlib.util
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from isolation import environment_for, python

JOB = Path(__file__).with_name("qlora_job.py")
LAUNCH = ["-m", "accelerate.commands.launch", "--num_processes=1"]


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="bitsandbytes is not installed")
def test_the_losses_are_plain_pytorchs(tmp_path):
    env = environment_for("gpu")
    late = "import mmgp\nassert torch.cuda.is_initialized()\nmmgp.install()\nfolder = "
    (edited := tmp_path / "edited.py").write_text(JOB.read_text().replace("folder = ", late))
    commands = {
        "plain": [*LAUNCH, JOB],
        "switched": ["-m", "mmgp", "run", "accelerate", "launch", "--num_processes=1", JOB],
        "edited": [*LAUNCH, edited],
    }

    def outcome(name):
        result = python(*commands[name], tmp_path / name, env=env)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout.splitlines()[-1])

    with ThreadPoolExecutor() as threads:
        plain, switched, edited = threads.map(outcome, commands)
    assert plain["allocator"] == "native"
    assert plain["losses"][-1] < plain["losses"][0]
    assert switched == edited == {"allocator": "mmgp", "losses": plain["losses"]}
