"""Pinning RAM, a region's sleep, and a token table that is read in place."""

import statistics
from typing import Any

import torch

import mmgp
from benchmarks import workloads
from benchmarks.harness import Bench, give_all_back, gpu_seconds, in_turns, print_table, resident_ram
from mmgp import mapped, pinned, runtime
from mmgp.sizes import GIB, MIB

_TENSOR, _TENSORS = 129 * MIB + MIB // 2, 64
_TABLE = (128_256, 4096)
_DECODED = 40


def _pin(ours: bool) -> tuple[float, float]:
    """The seconds for 8 GiB, and the growth of resident memory over that size."""
    source, kept = torch.ones(_TENSOR, dtype=torch.uint8), list[torch.Tensor]()
    before = resident_ram()
    seconds = gpu_seconds(
        lambda: kept.extend(pinned.pin(source) if ours else source.pin_memory() for _ in range(_TENSORS))
    )
    growth = (resident_ram() - before) / (_TENSOR * _TENSORS)
    kept.clear()
    torch._C._host_emptyCache()  # type: ignore[attr-defined,unused-ignore]
    return seconds, growth


def _sleep(cycles: int) -> dict[str, float]:
    """Llama 1B's weights. Each rate is over that of one pinned copy of their size in the same direction."""
    with mmgp.region("weights"):
        model = workloads.build(workloads.llama)
    torch.cuda.empty_cache()
    size = sum(each.nbytes for each in model.parameters())
    on_host, on_gpu = pinned.empty(size, torch.uint8), torch.empty(size, dtype=torch.uint8, device="cuda")
    times: dict[str, list[float]] = {"out": [], "in": [], "sleep": [], "wake": []}
    for _ in range(cycles + 1):
        times["out"].append(gpu_seconds(lambda: on_host.copy_(on_gpu, non_blocking=True)))
        times["in"].append(gpu_seconds(lambda: on_gpu.copy_(on_host, non_blocking=True)))
        awake = mmgp.allocator.room()
        times["sleep"].append(gpu_seconds(lambda: mmgp.sleep("weights")))
        freed = mmgp.allocator.room() - awake
        times["wake"].append(gpu_seconds(lambda: mmgp.wake("weights")))
    later = {name: statistics.median(each[1:]) for name, each in times.items()}
    return {
        "GiB": size / GIB,
        "first sleep, s": times["sleep"][0],
        "pinned copy out, GB/s": size / later["out"] / 1e9,
        "pinned copy in, GB/s": size / later["in"] / 1e9,
        "sleep, of that rate": later["out"] / later["sleep"],
        "wake, of that rate": later["in"] / later["wake"],
        "VRAM freed, of its size": freed / size,
    }


class _Decoder:
    """Llama 1B, with a head of its own, behind a wide table and a projection."""

    def __init__(self, body: Any, in_ram: bool) -> None:
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        self.table = workloads.build(lambda: torch.nn.Embedding(*_TABLE))
        if in_ram:
            runtime.map_in_ram(self.table)
            mapped.map_parameters({"table": self.table}, 0, verboseLevel=0)
        torch.cuda.empty_cache()
        self.vram = torch.cuda.memory_reserved() - before
        self.body, self.projection = body, workloads.build(lambda: torch.nn.Linear(_TABLE[1], body.config.hidden_size))
        self.token = torch.ones(1, 1, dtype=torch.int64, device="cuda")
        self.mask = torch.zeros(1, 1, 1, 1, dtype=torch.bfloat16, device="cuda")
        self.step()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.step()

    def step(self) -> None:
        """With no cache to attend to, so that the table has the largest share of the time that it can."""
        hidden = self.projection(self.table(self.token))
        output = self.body(inputs_embeds=hidden, attention_mask=self.mask, position_ids=self.token * 0, use_cache=False)
        self.token.copy_(output.logits.argmax(-1))

    def decode(self, in_graph: bool) -> tuple[float, list[int]]:
        tokens = [self.token.fill_(1).clone()]

        def work() -> None:
            for _ in range(_DECODED):
                self.graph.replay() if in_graph else self.step()
                tokens.append(self.token.clone())

        return gpu_seconds(work) / _DECODED, torch.cat(tokens).flatten().tolist()


@torch.no_grad()
def _decode(rounds: int) -> dict[str, float]:
    body = workloads.build(workloads.llama).eval()
    decoders = [_Decoder(body, in_ram) for in_ram in (False, True)]
    result: dict[str, float] = {"MiB of VRAM, resident": decoders[0].vram / MIB, "mapped": decoders[1].vram / MIB}
    for way in ("eager", "graph"):
        runs: list[list[tuple[float, list[int]]]] = [[], []]
        for turn in range(2 * rounds):
            for index in in_turns((0, 1), turn):
                runs[index].append(decoders[index].decode(way == "graph"))
        resident, in_ram = (statistics.median(seconds for seconds, _ in each) for each in runs)
        result[f"{way}: ms a step, resident"] = resident * 1e3
        result[f"{way}: mapped, over that"] = in_ram / resident
        result[f"{way}: different sequences"] = len({tuple(tokens) for each in runs for _, tokens in each})
    return result


def compare(bench: Bench) -> dict[str, Any]:
    pins: dict[str, list[tuple[float, float]]] = {"default": [], "mmgp": []}
    for turn in range(bench.rounds):
        for name in in_turns(list(pins), turn):
            pins[name].append(bench.run(name, _pin, name == "mmgp"))
    rows = [[name, *(f"{statistics.median(column):.3f}" for column in zip(*pins[name], strict=True))] for name in pins]
    print_table("Pinning 8 GiB in tensors of 129.5 MiB", ["", "seconds", "RAM, over their size"], rows)
    results: dict[str, Any] = {"pin": pins}
    for title, job in (("A region's sleep", _sleep), ("A token table in RAM", _decode)):
        figures = results[title] = bench.run("mmgp", job, bench.rounds)
        bench.run("mmgp", give_all_back)
        print_table(title, ["", "mmgp"], [[name, f"{value:.3f}"] for name, value in figures.items()])
    return results
