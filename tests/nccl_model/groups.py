"""Torch's NCCL backends. A method that may block the host is a generator, and yields the marks that it waits for."""

import collections
import itertools
import os
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from tests.nccl_model.collectives import DIRECT, RING, Launch
from tests.nccl_model.device import Device, shim

_device = None
_backends = []  # torch keeps only their C++ half alive
_uses_of_name = collections.Counter()  # a second init_process_group uses the same names again


class Launched(NamedTuple):
    """What the shim makes a `Work` of."""

    end: int
    is_barrier: bool
    wait_blocks: bool
    timeout: timedelta


class Communicator:
    def __init__(self, name, rank, members):
        self.name, self.rank, self.members = name, rank, members
        self.stream, self.last, self.connected, self.splits = _device.new_stream(), 0, set(), itertools.count()

    def meet(self, *topic):
        return _device.meet([(self.name, topic, self.rank)], [(self.name, topic, rank) for rank in self.members])

    def connect(self, launch):
        """Wait for the other end of each connection that this launch is the first to use."""
        ends = [(route, "send") for route, *_ in launch.sends] + [(route, "recv") for route, *_ in launch.receives]
        if RING not in self.connected and any(route[0] == RING for route, _ in ends):
            self.connected.add(RING)
            yield self.meet(RING)
        new = [(self.name, route, side) for route, side in ends if route[0] == DIRECT]
        if new := [end for end in new if end not in self.connected]:
            self.connected.update(new)
            yield _device.meet(new, [(*end[:2], "recv" if end[2] == "send" else "send") for end in new])

    def launch(self, launch, on_own_stream):
        stream = current = shim.current_stream()
        step = ("communicate", self.name, launch.sends, launch.receives, launch.reductions)
        if torch.sim.is_current_stream_capturing():
            return _device.put(current, *step)
        if on_own_stream:
            _device.follow(stream := self.stream, _device.memory.end_of(current))
        _device.follow(stream, self.last)
        self.last = _device.put(stream, *step)
        return self.last


class Group:
    def __init__(self, kind, rank, size, options):
        _uses_of_name[options.group_name] += 1
        self.name = options.group_name, _uses_of_name[options.group_name]
        self.kind, self.rank, self.size, self.options = kind, rank, size, options
        self.communicators, self.batch, self.batch_is_async = {}, None, False
        self.has_pairs, self.is_aborted = kind != "nccl2", False
        self.wait_blocks = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1"

    def backend_name(self):
        return self.kind

    def set_timeout(self, timeout):
        self.options._timeout = timeout
        return True

    # Connecting.

    def _communicator(self, pair=None):
        if self.is_aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")
        if pair not in self.communicators:
            made = Communicator((self.name, pair), self.rank, pair or range(self.size))
            if pair is None and self.options.split_from:
                made.name = yield from self.options.split_from.group.join_split(self.options.split_color)
            else:
                yield made.meet("init")
            self.communicators[pair] = made
        return self.communicators[pair]

    def connect_eagerly(self):
        self.has_pairs = self.kind == "nccl-lazy"
        yield from self._communicator()

    def join_split(self, color):
        """Every rank of the parent takes part in its nth split. Those that give one color get one communicator."""
        parent = yield from self._communicator()
        count = next(parent.splits)
        yield parent.meet("split", count)
        return parent.name, count, color

    def stay_out_of_split(self):
        yield from self.join_split(None)

    def split(self, ranks, name, timeout):
        if self.rank not in ranks:
            return (yield from self.stay_out_of_split())
        options = Options(name, timeout)
        options.split_from, options.split_color = next(b for b in _backends if b.group is self), ranks[0]
        made = _CLASSES[self.kind](None, ranks.index(self.rank), len(ranks), options)
        yield from made.group.connect_eagerly()
        return made

    # Calls.

    def _new_launch(self):
        return Launch(_device.memory, self.rank, self.size)

    def _launch(self, launch, is_async, pair=None, is_barrier=False):
        communicator = yield from self._communicator(pair)
        if launch is self.batch:
            self.batch_is_async = is_async
            return None if self.kind == "nccl" else Launched(0, False, False, self.options._timeout)
        yield from communicator.connect(launch)
        end = communicator.launch(launch, is_async)
        if not self.wait_blocks:
            _device.tell("watch", end, self.options._timeout.total_seconds())
        if is_async or self.kind != "nccl":
            return Launched(end, is_barrier, self.wait_blocks, self.options._timeout)
        if is_barrier:
            yield end
        return None

    def collective(self, name, is_async, *arguments):
        getattr(launch := self.batch or self._new_launch(), name)(*arguments)
        return self._launch(launch, is_async)

    def barrier(self, is_async):
        (launch := self._new_launch()).all_reduce([torch.empty(1, device="sim")], 0)
        return self._launch(launch, is_async and self.kind == "nccl", is_barrier=True)

    def transfer(self, is_send, tensor, peer):
        launch = self.batch or self._new_launch()
        (launch.send if is_send else launch.receive)(tensor, peer)
        pair = tuple(sorted((self.rank, peer))) if self.has_pairs and not self.batch else None
        return self._launch(launch, True, pair)

    def start_batch(self):
        self.batch = self._new_launch()
        return True

    def end_batch(self):
        batch, self.batch = self.batch, None
        if batch and (batch.sends or batch.receives):
            return (yield from self._launch(batch, self.batch_is_async))
        return None

    # Ending.

    def shutdown(self):
        for communicator in self.communicators.values():
            yield communicator.last

    def abort(self):
        self.is_aborted = True
        for communicator in self.communicators.values():
            _device.tell("abort", communicator.name)
        return True


class Options(shim.Options):
    split_from = split_color = None

    def __init__(self, name="", timeout=timedelta(minutes=10)):
        super().__init__()
        self.group_name, self._timeout = name, timeout

    def __deepcopy__(self, _):
        return Options(self.group_name, self._timeout)


class _Backend(shim.Backend):
    Options, options = Options, None

    def __init__(self, store, rank, size, options):
        group = Group(self.kind, rank, size, options)
        super().__init__(rank, size, group)
        self.group, self.options = group, options
        _backends.append(self)
        if store is not None and self.kind != "nccl":
            shim.drive(group.connect_eagerly())


class ProcessGroupNCCL(_Backend):
    kind = "nccl"


class ProcessGroupNCCL2(_Backend):
    kind = "nccl2"


class ProcessGroupNCCLLazy(_Backend):
    kind = "nccl-lazy"


_CLASSES = {backend.kind: backend for backend in (ProcessGroupNCCL, ProcessGroupNCCL2, ProcessGroupNCCLLazy)}


def _register(name, backend):
    def create(given, _):
        options = Options(given.group_id, given.timeout)
        if dist.is_initialized() and dist.group.WORLD.bound_device_id:
            options.split_from = dist.group.WORLD._get_backend(torch.device("sim"))
            options.split_color = tuple(given.global_ranks_in_group)
        return backend(given.store, given.group_rank, given.group_size, options)

    dist.Backend.register_backend(name, create, extended_api=True, devices=["sim"])


def _one_shot_all_reduce_out(tensor, reduce_op, group_name, out):
    """A kernel of symmetric memory: it meets its peers on the current stream, and NCCL has no part in it."""
    group = dist.distributed_c10d._resolve_process_group(group_name)
    (launch := Launch(_device.memory, group.rank(), group.size())).all_reduce([out.copy_(tensor)], 0)
    step = ("communicate", ("symmetric", group_name), launch.sends, launch.receives, launch.reductions)
    _device.put(shim.current_stream(), *step)
    return out


def _one_shot_all_reduce(tensor, reduce_op, group_name):
    return _one_shot_all_reduce_out(tensor, reduce_op, group_name, torch.empty_like(tensor))


def start():
    """Give this rank the device "sim", and the backends for it."""
    global _device
    _device = Device()
    c10d = dist.distributed_c10d
    c10d.is_nccl_available = dist.is_nccl_available = lambda: True
    torch.cuda.nccl.version = lambda: (2, 28, 9)  # torch logs it with each error
    c10d.ProcessGroupNCCL = ProcessGroupNCCL
    dist.Backend.backend_capability["nccl"], dist.Backend.default_device_backend_map["sim"] = ["sim"], "nccl"
    _register("nccl-legacy", ProcessGroupNCCL)
    _register("nccl2", ProcessGroupNCCL2)
    _register("nccl-lazy", ProcessGroupNCCLLazy)
    torch.library.impl("symm_mem::one_shot_all_reduce", "PrivateUse1", _one_shot_all_reduce)
    torch.library.impl("symm_mem::one_shot_all_reduce_out", "PrivateUse1", _one_shot_all_reduce_out)
