"""A process has one allocator for good, so each test that installs one runs in a process of its own.

The body of a test marked `@in_child(...)` runs there, with its parameters. It takes no fixtures.
"""

import functools
import importlib.util
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fork_server
import mmgp

ROOT = Path(__file__).resolve().parents[2]
# Children import the checkout's packages, unless an installed mmgp is under test.
PACKAGES = [str(ROOT / "python"), str(ROOT / "dashboard")] * Path(mmgp.__file__).is_relative_to(ROOT / "python")
MACHINES = ["simulated", pytest.param("gpu", marks=pytest.mark.gpu)]


def environment(**extra):
    kept = {name: value for name, value in os.environ.items() if not name.endswith("ALLOC_CONF")}
    path = [
        *PACKAGES,
        str(ROOT / "tests/support"),
        str(ROOT),
        *filter(None, [os.environ.get("PYTHONPATH")]),
    ]
    return {**kept, "PYTHONPATH": os.pathsep.join(path), **{name: str(value) for name, value in extra.items()}}


def python(*arguments, env=None, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=env or environment(), capture_output=True, text=True, timeout=600, **options)


@functools.cache
def has_gpu():
    from mmgp._torch import driver_probe

    return bool(driver_probe.probe().names)


def environment_for(machine, **extra):
    """`machine` is "simulated", "gpu", or "any" for a test that needs no GPU."""
    if machine == "gpu" and not has_gpu():
        pytest.skip("there is no NVIDIA GPU")
    if machine == "simulated":
        import stand_in

        extra = {"LD_PRELOAD": stand_in.build(), **extra}
    return environment(**extra)


def in_child(machine=None, both_bindings=False, **variables):
    """With no `machine`, the test runs on both the simulated GPU and a real one, and must launch no kernel.

    With `both_bindings` it belongs to the contract that the backend and the plug-in share.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(machine=machine, binding="", **parameters):
            own = {"MMGP_BINDING": binding, **variables, **parameters.get("variables", {})}
            env = environment_for(machine, **own)
            arguments = [inspect.getfile(body), body.__name__, machine, json.dumps(parameters)]
            if all(name.startswith(("MMGP_", "STAND_IN_")) for name in own):
                status, output = _fork_server(machine).run(arguments, env)
            else:  # PyTorch may read these as it is imported.
                result = python(__file__, *arguments, env=env)
                status, output = result.returncode, result.stdout + result.stderr
            assert status == 0, output

        if machine is None:
            _vary(test, "machine", MACHINES)
        if both_bindings:
            _vary(test, "binding", ["backend", "plugin"])
        return pytest.mark.gpu(test) if machine == "gpu" else test

    return decorate


@functools.cache
def _fork_server(machine):
    return fork_server.Client([sys.executable, __file__], environment_for(machine))


def _vary(test, name, values):
    signature = inspect.signature(test)
    extra = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
    test.__signature__ = signature.replace(parameters=[*signature.parameters.values(), extra])
    pytest.mark.parametrize(name, values)(test)


def _run_body(file, name, machine, parameters):
    sys.path.insert(0, os.path.dirname(file))
    module = importlib.import_module(Path(file).stem)
    getattr(module, name).__wrapped__(**json.loads(parameters))
    if machine == "simulated":
        import stand_in

        violation = stand_in.controls().stand_in_first_violation()
        assert not violation, violation


if __name__ == "__main__":
    _run_body(*(sys.argv[1:] or fork_server.serve()))
