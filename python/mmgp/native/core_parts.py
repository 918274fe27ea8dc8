"""The calls on one allocator, grouped by job. `Core` has one object of each class.

components/vmm_alloc/api/vmm_alloc.h documents each call. A call that fails raises an exception.
"""

import ctypes
from ctypes import c_int32, c_uint64, c_void_p
from typing import NamedTuple

from mmgp.native import abi, paging_abi


class _Part:
    def __init__(self, functions: ctypes.CDLL, handle: c_void_p) -> None:
        self._c, self._handle = functions, handle


class Limits(_Part):
    """Caps on the VRAM that the allocator reserves."""

    def set_limit(self, nbytes: int, share: float) -> None:
        self._c.mmgp_set_limit(self._handle, nbytes, share)

    def set_headroom(self, nbytes: int) -> None:
        self._c.mmgp_set_headroom(self._handle, nbytes)

    def set_fraction(self, device: int, fraction: float) -> None:
        self._c.mmgp_set_fraction(self._handle, device, fraction)

    def fraction(self, device: int) -> float:
        self._c.mmgp_get_fraction(self._handle, device, fraction := ctypes.c_double())
        return fraction.value


class Pressure(_Part):
    """What the allocator does when VRAM is short. The caller must keep each callback alive while it might run."""

    def set_callback(self, callback: abi.FunctionPointer | None) -> None:
        self._c.mmgp_set_pressure_callback(self._handle, callback or abi.PressureCallback())

    def add_reclaim_hook(self, hook: abi.FunctionPointer) -> None:
        self._c.mmgp_add_reclaim_hook(self._handle, hook)

    def remove_reclaim_hook(self, hook: abi.FunctionPointer) -> None:
        self._c.mmgp_remove_reclaim_hook(self._handle, hook)

    def set_spill(self, mode: abi.Spill) -> None:
        self._c.mmgp_set_spill(self._handle, mode)

    def unspill(self, device: int) -> int:
        """Returns the bytes that moved back to VRAM."""
        self._c.mmgp_unspill(self._handle, device, moved := c_uint64())
        return moved.value


class Site(NamedTuple):
    """A reason for which storages are fixed in place, and those that it has fixed now."""

    device: int
    reason: str
    line: str
    storages: int
    nbytes: int


class Paging(_Part):
    """What the pager reports. components/vmm_alloc/api/paging.h documents these calls."""

    def stats(self, device: int) -> paging_abi.PagingStats:
        self._c.mmgp_get_paging_stats(self._handle, device, stats := paging_abi.PagingStats())
        return stats

    def sites(self) -> list[Site]:
        found = []

        def visit(device: int, reason: bytes, line: bytes, storages: int, nbytes: int) -> None:
            found.append(Site(device, reason.decode(errors="replace"), line.decode(errors="replace"), storages, nbytes))

        self._c.mmgp_list_sites(self._handle, paging_abi.SiteVisitor(visit))
        return found


class Regions(_Part):
    """Groups of blocks that give up their VRAM together. Region 0 means no region."""

    def swap_current(self, region: int) -> int:
        """Puts this thread's new blocks in `region`, and returns the region that they went to before."""
        self._c.mmgp_set_region(self._handle, region, before := c_uint64())
        return before.value

    def sleep(self, region: int, keep: bool) -> int:
        """Returns the bytes of VRAM that were freed."""
        self._c.mmgp_sleep(self._handle, region, keep, freed := c_uint64())
        return freed.value

    def wake(self, region: int) -> int:
        """Returns the bytes of VRAM that were taken."""
        self._c.mmgp_wake(self._handle, region, taken := c_uint64())
        return taken.value


class Pools(_Part):
    """Private pools, and the routes that send allocations to them."""

    def open_route(self, device: int, pool: abi.Pool, route: abi.Route) -> None:
        self._c.mmgp_open_route(self._handle, device, pool, route)

    def close_route(self, device: int, pool: abi.Pool) -> None:
        self._c.mmgp_close_route(self._handle, device, pool)

    def release(self, device: int, pool: abi.Pool) -> None:
        self._c.mmgp_release_pool(self._handle, device, pool)

    def count_blocks(self, device: int, pool: abi.Pool) -> int:
        self._c.mmgp_count_blocks(self._handle, device, pool, count := c_uint64())
        return count.value


class Graphs(_Part):
    """Captures of CUDA graphs, their warm-ups, and the inputs that lend them memory."""

    def expect_hidden_captures(self) -> None:
        self._c.mmgp_expect_hidden_captures(self._handle)

    def is_capturing(self, stream: abi.Stream) -> bool:
        self._c.mmgp_is_capturing(self._handle, stream, answer := c_int32())
        return bool(answer.value)

    def begin_warmup(self, pool: abi.Pool, stream: abi.Stream) -> int:
        """Returns the id to pass to `end_warmup`."""
        self._c.mmgp_begin_warmup(self._handle, pool, stream, warmup := c_uint64())
        return warmup.value

    def end_warmup(self, device: int, warmup: int) -> None:
        self._c.mmgp_end_warmup(self._handle, device, warmup)

    def suspend_warmups(self) -> int:
        """Returns the state to pass to `resume_warmups`."""
        self._c.mmgp_suspend_warmups(self._handle, before := c_uint64())
        return before.value

    def resume_warmups(self, before: int) -> None:
        self._c.mmgp_resume_warmups(self._handle, before)

    def has_other_streams(self, device: int, address: int) -> bool:
        self._c.mmgp_has_other_streams(self._handle, device, address, answer := c_int32())
        return bool(answer.value)

    def wait_for_other_streams(self, address: int, stream: abi.Stream) -> None:
        self._c.mmgp_wait_for_other_streams(self._handle, address, stream)

    def compare_memory(self, device: int, first: tuple[int, int], second: tuple[int, int]) -> abi.Likeness:
        """Compares the physical memory behind two ranges, each an address and a size."""
        self._c.mmgp_compare_memory(self._handle, device, *first, *second, likeness := c_int32())
        return abi.Likeness(likeness.value)

    def watch_input(self, address: int, size: int, stream: abi.Stream) -> tuple[int, int | None]:
        """Returns an id for `end_watch`, and the address of a DLManagedTensor, or None if the block cannot be lent."""
        self._c.mmgp_watch(self._handle, address, size, stream, watch := c_uint64(), dlpack := c_void_p())
        return watch.value, dlpack.value

    def end_watch(self, device: int, watch: int) -> bool:
        """Returns whether the block was lent."""
        self._c.mmgp_end_watch(self._handle, device, watch, lent := c_int32())
        return bool(lent.value)


class OutputPlans(_Part):
    """The calls behind `mmgp.allocator.OutputPlan`."""

    def open(self, device: int, pool: abi.Pool) -> int:
        """Returns the plan's id."""
        self._c.mmgp_open_plan(self._handle, device, pool, plan := c_uint64())
        return plan.value

    def pause(self, device: int, plan: int) -> None:
        self._c.mmgp_pause_plan(self._handle, device, plan)

    def bind_output(self, device: int, plan: int, address: int) -> None:
        self._c.mmgp_bind_output(self._handle, device, plan, address)

    def follow(self, device: int, plan: int) -> None:
        self._c.mmgp_follow_plan(self._handle, device, plan)

    def finish(self, device: int, plan: int) -> bool:
        """Returns whether the capture allocated in the same order as the warm-up."""
        self._c.mmgp_finish_plan(self._handle, device, plan, same_order := c_int32())
        return bool(same_order.value)

    def close(self, device: int, plan: int) -> None:
        self._c.mmgp_close_plan(self._handle, device, plan)


class Sharing(_Part):
    """Access to memory from other processes and other GPUs. A ticket is mmgp's IPC handle."""

    def open_ticket(self, device: int, ticket: bytes) -> int:
        """Maps another process's block, and returns its address."""
        self._c.mmgp_open_ticket(self._handle, device, ticket, len(ticket), address := c_uint64())
        return address.value

    def close_ticket(self, device: int, address: int) -> None:
        self._c.mmgp_close_ticket(self._handle, device, address)

    def grant_peer(self, device: int, accessor: int) -> None:
        self._c.mmgp_grant_peer(self._handle, device, accessor)


class Host(_Part):
    """Pinned RAM. All of a process's allocators share its cap, its accounts and its reclaim hook."""

    def pin(self, device: int, owner: str, size: int) -> abi.Pinned:
        self._c.mmgp_pin(self._handle, device, owner.encode(), size, block := abi.Pinned())
        return block

    def unpin(self, on_host: int, may_wait: bool) -> None:
        self._c.mmgp_unpin(self._handle, on_host, may_wait)

    def collect(self) -> None:
        """Frees the blocks whose `unpin` was not allowed to wait for the GPUs."""
        self._c.mmgp_collect_pinned(self._handle)

    def release_cache_if_ram_is_short(self) -> None:
        """That is the cache behind PyTorch's own pinned tensors."""
        self._c.mmgp_host_release(self._handle, 1)

    def set_cap(self, nbytes: int) -> None:
        self._c.mmgp_set_ram_cap(self._handle, nbytes)

    def set_reclaim_hook(self, function: abi.FunctionPointer | None) -> None:
        self._c.mmgp_set_ram_relief(self._handle, function)

    def pinned_by_owner(self) -> dict[str, tuple[int, int]]:
        """Returns `{owner: (blocks, bytes)}`."""
        found: dict[str, tuple[int, int]] = {}
        visit = abi.OwnerVisitor(lambda owner, blocks, nbytes: found.update({owner.decode(): (blocks, nbytes)}))
        self._c.mmgp_list_owners(self._handle, visit)
        return found

    def total_ram(self) -> int:
        self._c.mmgp_get_ram_total(self._handle, total := c_uint64())
        return total.value


class Stats(_Part):
    """A device's counters."""

    def counters(self, device: int) -> abi.Counters:
        self._c.mmgp_get_counters(self._handle, device, counters := abi.Counters())
        return counters

    def reset_peaks(self, device: int) -> None:
        self._c.mmgp_reset_peaks(self._handle, device)

    def reset_totals(self, device: int) -> None:
        self._c.mmgp_reset_totals(self._handle, device)

    def reset_mark(self, device: int) -> None:
        self._c.mmgp_reset_mark(self._handle, device)


class Telemetry(_Part):
    """What the allocator reports to the event log, the debug mode, the dashboard and a trace."""

    def set_listener(self, listener: abi.FunctionPointer | None) -> None:
        self._c.mmgp_set_listener(self._handle, listener or abi.Listener())

    def explain_failure(self, text: str) -> None:
        """Adds to the message of the out-of-memory error that this thread's listener is being told of."""
        self._c.mmgp_explain_failure(text.encode(errors="replace"))

    def set_ledger(self, ledger: c_void_p | None) -> None:
        self._c.mmgp_set_ledger(self._handle, ledger)

    def set_tracing(self, on: bool) -> None:
        self._c.mmgp_set_tracing(self._handle, on)

    def take_trace(self) -> bytes:
        """Returns the trace's lines since the last call."""
        self._c.mmgp_take_trace(self._handle, lines := abi.Bytes())
        return lines.read()

    def page_map(self, device: int, most_cells: int) -> tuple[int, str]:
        """Returns the bytes that one cell of the map stands for, and the cells."""
        self._c.mmgp_map_pages(self._handle, device, most_cells, cell_size := c_uint64(), cells := abi.Bytes())
        return cell_size.value, cells.read().decode()
