"""Real kernels on mmgp's memory."""

import importlib.util
import random
import re
import threading

import pytest
import torch
from torch import nn

import mmgp
from isolation import environment_for, in_child, python
from mmgp import allocator
from tensors import MIB, empty, filled, holds

TRAINING = """
import hashlib, random, sys, torch, mmgp
from torch import nn
if sys.argv[1] == "mmgp":
    mmgp.install()
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
sizes = random.Random(0)
stem = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 256, 4, 4)).cuda()
body = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, batch_first=True), 3).cuda()
parameters = [*stem.parameters(), *body.parameters()]
optimizer = torch.optim.AdamW(parameters)
for _ in range(25):
    images = torch.randn(16, 3, 4 * sizes.randint(8, 30), 4 * sizes.randint(8, 30), device="cuda")
    body(stem(images).flatten(2).transpose(1, 2))[..., 0].square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
print(hashlib.sha256(b"".join(each.detach().cpu().numpy().tobytes() for each in parameters)).hexdigest())
print(mmgp.allocator.stats()["views"])
"""


@pytest.mark.gpu
def test_training_gives_the_same_bits_as_under_the_default_allocator():
    env = environment_for("gpu", CUBLAS_WORKSPACE_CONFIG=":4096:8")
    results = [python("-c", TRAINING, name, env=env) for name in ("default", "mmgp")]
    assert [result.returncode for result in results] == [0, 0], [result.stderr for result in results]
    (expected, _), (found, views) = (result.stdout.split() for result in results)
    assert found == expected
    assert int(views) > 0


@in_child("gpu")
def test_cudnn_benchmark_runs_with_little_room_for_workspaces():
    mmgp.install(vram_limit="96MiB")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    layer, images = nn.Conv2d(64, 64, 5), torch.randn(16, 64, 56, 56)
    expected = layer(images)
    found = layer.cuda()(images.cuda().requires_grad_())
    found.sum().backward()
    torch.testing.assert_close(found.cpu(), expected, atol=1e-3, rtol=1e-3)


@in_child("gpu")
def test_a_first_matrix_product_finds_a_context_and_compiled_code_runs():
    mmgp.install()
    square = torch.eye(256).cuda()
    assert torch.equal(square @ square, square)
    compiled = torch.compile(lambda x: (x @ x).relu() + 1)
    assert torch.equal(compiled(square), square + 1)


@in_child("gpu", both_bindings=True)
def test_late_streams_never_see_each_others_bytes():
    mmgp.install(vram_limit="160MiB")
    checks, errors = [], []

    def work(seed):
        choices = random.Random(seed)
        streams = [torch.cuda.Stream() for _ in range(3)]
        wrong = {stream: torch.zeros((), dtype=torch.int64, device="cuda") for stream in streams}
        torch.cuda.synchronize()
        live = []
        for value in range(1, 1500):
            own, reader = choices.choice(streams), choices.choice(streams)
            try:
                with torch.cuda.stream(own):
                    words = choices.randint(1, 4 ** choices.randint(6, 12))
                    live.append((torch.full((words,), value, dtype=torch.int32, device="cuda"), value, own))
                while len(live) > choices.randint(2, 12):
                    tensor, expected, origin = live.pop(choices.randrange(len(live)))
                    reader.wait_stream(origin)
                    tensor.record_stream(reader)
                    with torch.cuda.stream(reader):
                        torch.cuda._sleep(choices.choice([0, 0, 2_000_000]))
                        low, high = torch.aminmax(tensor)
                        wrong[reader] += (low != expected) | (high != expected)
                    del tensor
            except torch.OutOfMemoryError:
                live.clear()
            if value % 400 == 0:
                torch.cuda.empty_cache()
        torch.cuda.synchronize()
        checks.extend(int(count) for count in wrong.values())

    threading.excepthook = errors.append
    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (errors, checks) == ([], [0] * 9)
    assert allocator.stats()["recoveries"] > 0


@in_child("gpu")
def test_memory_follows_a_growing_cache():
    mmgp.install()
    weights = empty(1024)
    cache = [torch.zeros(8, 0, 512, dtype=torch.int16, device="cuda") for _ in range(32)]
    for token in range(2000):
        new = torch.full((8, 1, 512), token, dtype=torch.int16, device="cuda")
        for index in range(len(cache)):
            cache[index] = torch.cat([cache[index], new], dim=1)
    assert torch.cuda.max_memory_reserved() < 1.1 * torch.cuda.max_memory_allocated()
    tokens = torch.arange(2000, dtype=torch.int16, device=weights.device)[:, None]
    assert all(bool((layer == tokens).all()) for layer in cache)


@in_child("gpu")
def test_a_request_beyond_the_card_fails_cleanly_and_nvml_knows_the_card():
    from mmgp._torch.devices import Nvml

    mmgp.install()
    total = torch.cuda.mem_get_info()[1]
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\."):
        empty(total / MIB + 1)
    assert holds(filled(3, 1), 1)
    assert 0 < Nvml().free(0) <= total


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="the demo needs transformers")
def test_the_demo_compares_four_allocators():
    result = python("-m", "mmgp", "demo", env=environment_for("gpu"))
    print(result.stdout)
    rows = re.findall(r"^(.+?) +[\d.]+ GiB .* (\d+\.\d+)$", result.stdout, re.MULTILINE)
    assert [name for name, _ in rows] == ["default", "expandable segments", "cudaMallocAsync", "mmgp"]
    assert float(rows[-1][1]) == pytest.approx(float(rows[0][1]), rel=1e-3)
