"""Every private name of torch that rankcheck uses. `what_is_missing` probes for them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import timedelta
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from rankcheck.capture import walk
from rankcheck.model import implementation_of

OLDEST = (2, 10)
# The innermost Python frame of a call that C++ makes and waits for: in backward(), as DDP does, or inside an op.
AUTOGRAD, FUNCTIONAL = "torch.autograd.graph", "torch._ops"
FUTURE = torch._C.Future
_UNUSED_TAG = 0x7FC0FFEE
_NEEDED = (
    "_C._dispatch_get_all_op_names",
    "_C._dispatch_keyset_full_after",
    "_C.DispatchKeySet.raw_repr",
    "_C.DisableTorchFunction",
    "_C._current_graph_task_id",
    "autograd.Variable._execution_engine.queue_callback",
    "_C._DispatchOperatorHandle.redispatch_boxed",
    "_C.ScriptObject._get_method",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._dynamo.eval_frame._FrameAction",
    "_C._dynamo.eval_frame._FrameExecStrategy",
    "distributed.ProcessGroup.unbox",
    "distributed.ProcessGroup.shutdown",
    "distributed.ProcessGroup.get_group_store",
    "distributed.ProcessGroup._device_types",
    "distributed.ProcessGroup._get_backend",
    "distributed.ProcessGroup._start_coalescing",
    "distributed.ProcessGroup._end_coalescing",
    "distributed.ProcessGroup.split_group",
    "distributed.Work.unbox",
    "distributed.Work._source_rank",
    "distributed.distributed_c10d._new_process_group_helper",
    "distributed.distributed_c10d._resolve_process_group",
    "distributed.distributed_c10d._world.pg_coalesce_state",
    "distributed.distributed_c10d._world.pg_group_ranks",
    "distributed.distributed_c10d._world.pg_backend_config",
    "distributed.distributed_c10d.BackendConfig",
)
_Function = TypeVar("_Function", bound=Callable[..., Any])
_libraries: dict[str, Any] = {}  # unreferenced, they would remove their kernels
known_keysets: dict[int, tuple[Any, bool, bool]] = {}
_reducing_functions: dict[int, CodeType] = {}  # by id: they pass their argument `op` on as it is
_reduce_op_codes: dict[int, int] = {}  # by the id of ReduceOp.SUM and the like, which live for ever


class Operator(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    defaults: tuple[Any, ...]
    redispatch: Callable[..., Any]


class GroupSpec(NamedTuple):
    """A group that is about to connect."""

    name: str
    description: str
    members: list[int]  # empty for the first group of a world
    rank: int | None
    size: int
    backends: dict[str, str]  # by device type
    store: Any
    timeout: float | None
    eager: bool
    is_default: bool


def what_is_missing() -> str:
    """Say why this torch cannot be checked, or return "" if it can."""
    if _release() < OLDEST:
        return f"torch {torch.__version__} is too old: rankcheck needs {OLDEST[0]}.{OLDEST[1]} or newer"
    missing = [name for name in _NEEDED if _look_up(name) is None]
    return f"torch {torch.__version__} lacks torch.{', torch.'.join(missing)}" if missing else ""


def _implementations(backends: Mapping[str, str]) -> dict[str, str]:
    return {device: implementation_of(str(name), _release()) for device, name in backends.items()}


def _look_up(path: str) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), torch)


def _c10d() -> Any:
    return dist.distributed_c10d


# The dispatcher.


def operators() -> Iterator[Operator]:
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("c10d::") and "." not in qualified:
            yield operator("c10d", qualified[6:])


def operator(namespace: str, name: str) -> Operator:
    op = getattr(getattr(torch.ops, namespace), name).default
    names = tuple(argument.name for argument in op._schema.arguments)
    defaults = tuple(argument.default_value for argument in op._schema.arguments)
    return Operator(name, names, defaults, op._handle.redispatch_boxed)


def for_each_op(namespace: str, names: Collection[str], found: Callable[[str], None]) -> None:
    """Call `found` once for each of these ops: now, or just before a module that is imported later defines it."""
    defined = set(torch._C._dispatch_get_all_op_names())
    awaited = {name for name in names if f"{namespace}::{name}" not in defined}
    for name in set(names) - awaited:
        found(name)

    def before(library: Any, schema: Any = "", *_: Any, **__: Any) -> None:
        if library.ns == namespace and (name := str(schema).partition("(")[0].rpartition("::")[2]) in awaited:
            awaited.remove(name)
            found(name)

    patch_method(torch.library.Library, "define", before)


def learn_reducing_functions() -> None:
    for name in ("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"):
        if code := getattr(inspect.unwrap(getattr(_c10d(), name, print)), "__code__", None):
            _reducing_functions[id(code)] = code
    _reduce_op_codes.update((id(op), op.value) for op in dist.ReduceOp.RedOpType.__members__.values())


def register_kernel(name: str, kernel: Callable[..., Any], namespace: str = "c10d") -> None:
    """Have every call of an op pass through `kernel`, just before the backend's own."""
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    _libraries[namespace].impl(name, never_compiled(kernel), "BackendSelect", with_keyset=True)


def around_wait_tensor(make_kernel: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Hook the op with which functional collectives are waited for. `make_kernel` is given its redispatch."""
    if op := _look_up("ops._c10d_functional.wait_tensor.default"):
        register_kernel("wait_tensor", make_kernel(op._handle.redispatch_boxed), "_c10d_functional")


def storage_id(tensor: Any) -> int:
    """Return what torch files a functional collective under: the memory of its output."""
    return int(tensor.untyped_storage()._cdata)


def read_keyset(keyset: Any) -> tuple[Any, bool, bool]:
    """Return the keys to go on with, whether the tensors are real, and whether they have strides."""
    if (raw := keyset.raw_repr()) not in known_keysets:
        keys = torch._C.DispatchKey
        onward = keyset & torch._C._dispatch_keyset_full_after(keys.BackendSelect)
        known_keysets[raw] = onward, not keyset.has(keys.Meta), "Sparse" not in repr(keyset)
    return known_keysets[raw]


def never_compiled(function: _Function) -> _Function:
    """Keep Dynamo out of a function and its callees. `torch.compiler.disable` would take seconds to import."""
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def reduce_op_code(boxed: Any, caller: FrameType | None = None) -> int:
    """Read a call's reduce op. Torch's own function has it at hand, at a quarter of the cost."""
    if caller is not None and id(caller.f_code) in _reducing_functions:
        known = _reduce_op_codes.get(id(caller.f_locals.get("op")))
        if known is not None:
            return known
    code: int = boxed._get_method("op")()  # a third quicker than `boxed.op()`
    return code


def shape_without_hooks(tensor: Any) -> list[int]:
    with torch._C.DisableTorchFunction():
        return list(tensor.shape)


def is_leaf_without_hooks(tensor: Any) -> bool:
    with torch._C.DisableTorchFunction():
        return bool(tensor.requires_grad and tensor.is_leaf)


# Who is calling.


def transfer_style(frame: FrameType | None) -> str:
    """Tell "blocking", "batched" and "async" sends and receives apart, which only the callers show."""
    outer = frame.f_back if frame else None
    if outer and outer.f_globals is vars(_c10d()):
        return {"send": "blocking", "recv": "blocking", "batch_isend_irecv": "batched"}.get(
            outer.f_code.co_name, "async"
        )
    return "async"


def current_backward() -> int:
    """Return a number for the backward pass that this thread is in, or -1."""
    return torch._C._current_graph_task_id()  # type: ignore[no-any-return]


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Hooks.


def patch_method(owner: Any, name: str, before: Callable[..., None]) -> None:
    original = getattr(owner, name)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        before(self, *args, **kwargs)
        return original(self, *args, **kwargs)

    # By this name pybind11 knows that a Python subclass's call has come back up, and does not recurse.
    method.__code__ = method.__code__.replace(co_name=name)
    setattr(owner, name, functools.wraps(original)(never_compiled(method)))


def around_batches(opened: Callable[[Any, Any], None], close: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """Call `opened(group, device)` as a batch begins, and let `close(group, end)` end it."""
    patch_method(dist.ProcessGroup, "_start_coalescing", opened)
    original = dist.ProcessGroup._end_coalescing

    @functools.wraps(original)
    @never_compiled
    def end_batch(self: Any, *args: Any, **kwargs: Any) -> Any:
        def _end_coalescing(self: Any) -> Any:  # see `patch_method` for why it has this name
            return original(self, *args, **kwargs)

        return close(self, functools.partial(_end_coalescing, self))

    dist.ProcessGroup._end_coalescing = end_batch


def on_timeout_extended(extended: Callable[..., None]) -> None:
    """Inductor extends the watchdog's timeout while it compiles."""
    if _look_up("distributed.ProcessGroupNCCL._add_ephemeral_timeout"):
        patch_method(dist.ProcessGroupNCCL, "_add_ephemeral_timeout", extended)


def on_time_estimate(began: Callable[..., None], ended: Callable[..., None]) -> None:
    """Between these, NCCL only simulates the calls that it is given."""
    if _look_up("distributed.ProcessGroupNCCL._start_time_estimate"):
        patch_method(dist.ProcessGroupNCCL, "_start_time_estimate", began)
        patch_method(dist.ProcessGroupNCCL, "_end_time_estimate", ended)


def close_batch(group: Any, device: Any) -> None:
    _c10d()._world.pg_coalesce_state.pop(group, None)
    group._end_coalescing(device)


def around_group_creation(hook: Callable[[GroupSpec, Callable[[], Any]], Any]) -> None:
    """Call `hook(spec, make)` for each group, on non-members too. `make` returns (group, store)."""
    original = _c10d()._new_process_group_helper
    signature = inspect.signature(original)

    @functools.wraps(original)
    @never_compiled
    def create(*args: Any, **kwargs: Any) -> Any:
        make = functools.partial(original, *args, **kwargs)
        try:
            given = signature.bind(*args, **kwargs).arguments
            spec = GroupSpec(
                str(given["group_name"]),
                given.get("group_desc") or "",
                list(map(int, given["global_ranks_in_group"])),
                None if given["group_rank"] is None else int(given["group_rank"]),
                int(given["group_size"]),
                _implementations(_c10d().BackendConfig(given["backend"]).get_device_backend_map()),
                given["store"],
                given["timeout"].total_seconds(),
                given.get("device_id") is not None,
                _is_in_init_process_group(),
            )
        except (TypeError, ValueError, KeyError, AttributeError):
            return make()  # torch will say what is wrong with these arguments
        return hook(spec, make)

    _c10d()._new_process_group_helper = create


def _is_in_init_process_group() -> bool:
    """Libraries copy that function, name and all, to make a second world."""
    return any(
        f.f_globals is vars(_c10d()) and f.f_code.co_name == "init_process_group" for f in walk(sys._getframe(1))
    )


def around_split(hook: Callable[..., Any]) -> None:
    """Call `hook(parent, part, parts, device types, make)` for each `split_group`. A non-member gets any `part`."""
    original = dist.ProcessGroup.split_group

    @never_compiled
    def split_group(parent: Any, ranks: Any, *args: Any, **kwargs: Any) -> Any:
        parts = sys._getframe(1).f_locals.get("split_ranks") if sys._getframe(1).f_globals is vars(_c10d()) else None
        devices = [device.type for device in kwargs.get("device_types") or ()]
        return hook(parent, ranks, parts or [ranks], devices, lambda: original(parent, ranks, *args, **kwargs))

    dist.ProcessGroup.split_group = functools.wraps(original)(split_group)


def device_that_splits(spec: GroupSpec) -> str:
    """Name the type of device on which a new group is split off the default group, if that is certain."""
    default = dist.group.WORLD
    device = getattr(default.bound_device_id, "type", "")
    # What later releases do for local synchronization is unread.
    is_local = not spec.name.isdigit() and _release() > (2, 13)
    alike = device in spec.backends and spec.backends[device] == backend_names(default).get(device)
    return device if alike and not is_local and default._get_backend(default.bound_device_id).supports_splitting else ""


def around_store_creation(hook: Callable[[dict[str, Any], Callable[[], Any]], Any]) -> None:
    """Call `hook(arguments, make)` when `init_process_group` is about to host its store."""
    module = sys.modules.get("torch.distributed.rendezvous")
    original = getattr(module, "_create_c10d_store", None)
    if module is None or original is None or not hasattr(module, "_torchelastic_use_agent_store"):
        return

    @functools.wraps(original)
    def create(*args: Any, **kwargs: Any) -> Any:
        make = functools.partial(original, *args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        hosting = given.get("rank") == 0 and not module._torchelastic_use_agent_store()
        return hook(given, make) if hosting and sys._getframe(2).f_code.co_name == "init_process_group" else make()

    module._create_c10d_store = create  # type: ignore[attr-defined]


# Groups and handles.


def global_ranks(group: Any) -> list[int] | None:
    """Return a group's members in group order, or None if torch's registry does not hold it."""
    positions = _c10d()._world.pg_group_ranks.get(group)
    return None if positions is None else list(map(int, sorted(positions, key=positions.get)))


def group_named(name: Any) -> Any:
    try:
        return _c10d()._resolve_process_group(name) if isinstance(name, str) else name
    except RuntimeError:
        return None


def common_name(group: Any) -> str:
    """Name a group alike on all members. Torch's hashed names differ, so those are replaced by a count."""
    if group.group_name.isdigit():
        return str(group.group_name)
    known = _c10d()._world.pg_group_ranks
    alike = [other for other in known if known[other] == known[group] and not other.group_name.isdigit()]
    return f"{sorted(map(int, known[group]))}/{alike.index(group)}"


def backend_names(group: Any) -> dict[str, str]:
    config = _c10d()._world.pg_backend_config.get(group)
    if config:
        return _implementations(dict(pair.split(":", 1) for pair in config.split(",")))
    return _implementations({device.type: group._get_backend(device).name() for device in group._device_types})


def timeout_of(group: Any) -> float | None:
    """Read the backend's timeout, which a program may change at any time."""
    for device in group._device_types:
        with contextlib.suppress(AttributeError, RuntimeError, TypeError):
            return float(group._get_backend(device).options._timeout.total_seconds())
    return None


def source_rank(work: Any) -> int:
    return int(work._source_rank())


def wake_by_timeout(group: Any, wait: Callable[..., Any]) -> None:
    """Fail every call stuck on a Gloo group. Only a receive that times out does that; `abort` does not."""
    backend = group._get_backend(torch.device("cpu"))
    for peer in [peer for peer in range(group.size()) if peer != group.rank()][:16]:
        try:
            wait(backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG), timedelta(milliseconds=10))
        except RuntimeError as error:
            if "imed out" in str(error):  # otherwise this one connection was closed already
                return


def _release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", str(torch.__version__))[:2]))
