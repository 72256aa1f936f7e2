"""A rank's side of the device "sim": it queues steps in the fabric, and is `torch.sim`."""

import contextlib
import importlib.util
import itertools
import os
import pickle
import socket
import threading
import time
import traceback
from multiprocessing.connection import Client
from multiprocessing.reduction import send_handle

import torch

from tests.nccl_model import build, fabric
from tests.nccl_model.memory import (
    CAPACITY,
    COUNTERS_SIZE,
    IS_CAPTURING,
    QUEUED,
    Memory,
    convert,
    run_on_cpu,
    tensors_in,
)

# The host cannot go on without these ops' values. Random ones run on the host, so that its seed counts.
_NEED_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded}

_spec = importlib.util.spec_from_file_location("shim", build.shim_path())
shim = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(shim)


class Device:
    """The ranks of a job find one another by their working folder and MASTER_PORT."""

    def __init__(self):
        self._connection = _reach_fabric(f"fabric-{os.environ['MASTER_PORT']}.socket")
        descriptor = os.memfd_create("sim")
        os.ftruncate(descriptor, CAPACITY)
        self._connection.send(os.getpid())
        send_handle(self._connection, descriptor, None)
        self.memory, self.graph = Memory(descriptor), None
        self._lock, self._ids, self._streams = threading.RLock(), itertools.count(1), [0]
        torch.utils.rename_privateuse1_backend("sim")
        torch.utils.generate_methods_for_privateuse1_backend()
        torch._register_device_module("sim", _Module(self))
        shim.attach(self, self.memory.address, CAPACITY, COUNTERS_SIZE)
        self._library = torch.library.Library("_", "IMPL")
        self._library.fallback(self._run, "PrivateUse1")

    def put(self, stream, *step):
        """Queue a step, and return the mark at its end."""
        if self.memory.counters[stream, IS_CAPTURING]:
            self.graph.steps.append(step)
            return 0
        with self._lock:
            self.tell(*step, stream=stream)
            self.memory.counters[stream, QUEUED] += 1
            return self.memory.end_of(stream)

    def tell(self, *message, stream=None):
        with self._lock:
            self._connection.send_bytes(pickle.dumps((stream, *message)))

    def meet(self, given, needed):
        """Return a mark that passes once other hosts have given the `needed` signals."""
        return self.put(next(self._ids), "meet", given, needed)

    # The shim calls these.

    def new_stream(self):
        self._streams.append(stream := next(self._ids))
        return stream

    def ends(self):
        return [self.memory.end_of(stream) for stream in self._streams]

    def follow(self, stream, mark):
        return self.put(stream, "follow", mark)

    def note_query(self):
        """As in CUDA's default mode, a query by any thread spoils a capture."""
        if graph := self.graph:
            graph.is_spoiled = True
            raise RuntimeError("operation not permitted when stream is capturing")
        return True

    def copy(self, source, target, non_blocking):
        carried = self.memory.view(source) if self.memory.holds(source) else source.detach().clone()
        if not self.memory.holds(target):
            yield self.memory.end_of(shim.current_stream())
            target.copy_(self.memory.tensor(carried))
            return
        end = self.put(shim.current_stream(), "run", "aten.copy_.default", (self.memory.view(target), carried), {}, [])
        if (source.is_cpu or target.is_cpu) and not non_blocking:
            yield end

    def _run(self, op, *arguments, **keywords):
        """Run the op on copies, whose values may be stale, to learn its outputs' shapes. Then queue it."""
        stream, at_once = shim.current_stream(), not _NEED_VALUES.isdisjoint(op.tags)
        if at_once:
            shim.drive(mark for mark in [self.memory.end_of(stream)])
        originals = {}

        def stand_in(tensor):
            if tensor.is_cpu:
                return tensor
            copy = self.memory.tensor(self.memory.view(tensor)).clone()
            originals[id(copy)] = tensor, copy
            return copy

        def on_device(result):
            return originals[id(result)][0] if id(result) in originals else torch.empty_like(result, device="sim")

        given = convert((arguments, keywords), torch.device, lambda _: torch.device("cpu"))
        trial_arguments, trial_keywords = convert(given, torch.Tensor, stand_in)
        trial = run_on_cpu(op, trial_arguments, trial_keywords)
        for tensor, copy in originals.values():
            if tensor.shape != copy.shape:  # an `out=`
                tensor.resize_(copy.shape)
        results = convert(trial, torch.Tensor, on_device)
        if at_once:
            for result, value in zip(tensors_in(results), tensors_in(trial)):
                self.memory.tensor(self.memory.view(result)).copy_(value)
        else:
            pairs = zip(tensors_in(results), tensors_in(trial))
            outputs = [None if id(value) in originals else self.memory.view(result) for result, value in pairs]
            views = convert(given, torch.Tensor, lambda t: t.detach() if t.is_cpu else self.memory.view(t))
            self.put(stream, "run", str(op), *views, outputs)
        return results


class Graph:
    """Like `torch.cuda.CUDAGraph`, for work on one stream."""

    device = None

    def __init__(self):
        self.steps, self.is_spoiled = [], False

    def capture_begin(self):
        self.device.graph, self.device.memory.counters[shim.current_stream(), IS_CAPTURING] = self, 1

    def capture_end(self):
        self.device.graph, self.device.memory.counters[shim.current_stream(), IS_CAPTURING] = None, 0

    def reset(self):
        self.steps = []

    def replay(self):
        for step in self.steps:
            self.device.put(shim.current_stream(), *step)


class _Module:
    """What torch and the tests' programs use of `torch.cuda`."""

    Stream, Event, CUDAGraph = torch.Stream, torch.Event, Graph
    current_stream = staticmethod(torch.accelerator.current_stream)
    set_stream = staticmethod(torch.accelerator.set_stream)
    synchronize = staticmethod(torch.accelerator.synchronize)
    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    set_device = manual_seed_all = staticmethod(lambda _: None)
    get_rng_state = staticmethod(lambda _=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, _=None: torch.set_rng_state(state))
    stream = staticmethod(lambda stream: stream or contextlib.nullcontext())

    def __init__(self, device):
        self._device = Graph.device = device

    def compute(self, seconds):
        """Queue a kernel that takes this long."""
        self._device.put(shim.current_stream(), "compute", seconds)

    def is_current_stream_capturing(self):
        return bool(self._device.memory.counters[shim.current_stream(), IS_CAPTURING])

    @contextlib.contextmanager
    def graph(self, graph):
        self.synchronize()
        with torch.Stream():
            graph.capture_begin()
            try:
                yield
            finally:
                graph.capture_end()
        if graph.is_spoiled:
            raise RuntimeError("operation failed due to a previous error during capture")


def _reach_fabric(address):
    """The first rank to come starts the fabric."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(address)
        except OSError:
            pass
        else:
            listener.listen()
            _run_detached(lambda: fabric.serve(listener, int(os.environ["WORLD_SIZE"])))
    for _ in range(1000):
        with contextlib.suppress(ConnectionRefusedError):
            return Client(address)
        time.sleep(0.01)
    raise TimeoutError(f"no fabric listens at {address}")


def _run_detached(function):
    """Fork twice, so that the fabric is no child of the rank and outlives it."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        if not os.fork():
            function()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
