"""Makes PyTorch's ways to a storage that are no operators tell the pager."""

import functools
from collections.abc import Callable
from typing import Any

from mmgp.native.pager import Method, PagerLibrary


def apply(torch: Any, library: PagerLibrary) -> None:
    _watch_addresses(torch, library)
    _watch_exports(torch, library)
    _watch_allocations(torch, library)
    _watch_the_profiler(torch.autograd.profiler, library)


def _watch_addresses(torch: Any, library: PagerLibrary) -> None:
    library.wrap(Method.TENSOR_DATA_PTR, torch.Tensor, "data_ptr")
    if hasattr(torch.Tensor, "const_data_ptr"):
        library.wrap(Method.TENSOR_CONST_DATA_PTR, torch.Tensor, "const_data_ptr")
    library.wrap(Method.STORAGE_DATA_PTR, torch.UntypedStorage, "data_ptr")
    read_from_file = torch.UntypedStorage._set_from_file

    def _set_from_file(storage: Any, *arguments: Any) -> Any:
        return library.call(storage._cdata, functools.partial(read_from_file, storage, *arguments))

    torch.UntypedStorage._set_from_file = _set_from_file


def _watch_exports(torch: Any, library: PagerLibrary) -> None:
    def fixing(function: Callable[..., Any], reason: str) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            for each in [*arguments, *options.values()][:1]:
                with torch._C.DisableTorchFunction():
                    has_storage = isinstance(each, torch.Tensor) and torch._C._has_storage(each)
                    storage = each.untyped_storage() if has_storage else each
                if isinstance(storage, torch.UntypedStorage):
                    library.fix(storage._cdata, reason)
            return function(*arguments, **options)

        return wrapper

    for owner, name in [
        *((torch._C, each) for each in ("_to_dlpack", "_to_dlpack_versioned") if hasattr(torch._C, each)),
        *((each, "to_dlpack") for each in (torch, torch.utils.dlpack)),
    ]:
        setattr(owner, name, fixing(getattr(owner, name), "it was exported through DLPack"))
    storage_class = torch.UntypedStorage
    storage_class._share_cuda_ = fixing(storage_class._share_cuda_, "it was shared with another process")


def _watch_allocations(torch: Any, library: PagerLibrary) -> None:
    """A storage is paged only if it has been watched from its birth."""
    library.wrap(Method.STORAGE_RESIZE, torch.UntypedStorage, "resize_")
    library.wrap(Method.INDUCTOR_EMPTY, torch._C._dynamo.guards, "_empty_strided_cuda")

    def note_new(storage: Any, *arguments: Any, **options: Any) -> None:
        library.note_new(storage._cdata)

    torch.UntypedStorage.__init__ = note_new


def _watch_the_profiler(profiler: Any, library: PagerLibrary) -> None:
    """The library also notices a profiler itself, but only at the first operator that is no view."""
    on_start = profiler._run_on_profiler_start

    def show_and_start() -> None:
        library.show_operators()
        on_start()

    profiler._run_on_profiler_start = show_and_start
