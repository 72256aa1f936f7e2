"""Run `program(rank, device)` as a job on the model of NCCL, or on a GPU."""

import functools
import os

import pytest

from tests.jobs import ROOT, write_program
from tests.nccl_model import build

# With this variable set, the GPU's tests run on CPU tensors. That tests the programs and these fixtures, not NCCL.
REHEARSAL = bool(os.environ.get("REHEARSE_ON_GLOO"))
_MAIN = """
if __name__ == "__main__":
    sys.path.append({root!r})
    from tests.gpu.kit import compute, connect, large, set_up, small
    {name}(*set_up({backend!r}, {eager}, {timeout}))
    if dist.is_initialized():
        dist.destroy_process_group()
"""
# NCCL refuses two ranks on one card unless it takes them to be on different hosts, so each gets a NCCL_HOSTID too.
_ON_ONE_CARD = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MAX_CTAS": "2",
    "NCCL_DEBUG": "WARN",
}


class Launcher:
    """Call it to run a job to its end, or use `start`.

    A program can use the names in `tests.jobs.PREAMBLE`, and `small`, `large`, `compute` and `connect` of kit.py.
    `eager` passes `device_id=`. With `backend=None` the program makes its own default group. `mode="0"` is unchecked.
    """

    def __init__(self, start, folder, device):
        self._start, self._folder, self.device = start, folder, device
        self.time_to_connect = 5 if device == "cuda:0" else 1  # seconds, for all of a small program's communicators

    def __call__(self, *args, **options):
        return self.start(*args, **options).wait()

    def start(self, program, ranks=2, backend="nccl", eager=False, timeout=30, mode="1", env=None, on_gloo=True):
        env = {"RANKCHECK": mode, "TEST_DEVICE": self.device, **(env or {})}
        if self.device == "cpu":
            if not on_gloo:
                pytest.skip("Gloo has nothing like this")
            backend, eager = "gloo", False
        elif self.device == "cuda:0":
            if reason := _why_not_on_gpu(backend):
                pytest.skip(reason)
            env = _ON_ONE_CARD | env
        for mark in self._folder.glob("began-*"):
            mark.unlink()
        script = write_program(self._folder, program, init=False)
        backend = backend and backend.format(device=self.device.partition(":")[0])
        main = _MAIN.format(root=str(ROOT), name=program.__name__, backend=backend, eager=eager, timeout=timeout)
        script.write_text(script.read_text().rpartition("\nif __name__")[0] + main)
        return self._start(script, ranks, env=env, env_of=lambda rank: {"NCCL_HOSTID": f"rank{rank}", "LOCAL_RANK": 0})


@functools.cache
def _why_not_on_gpu(backend):
    import torch

    if not (torch.cuda.is_available() and torch.distributed.is_nccl_available()):
        return "needs a GPU and a build of torch with CUDA and NCCL"
    if backend in ("nccl2", "nccl-lazy", "nccl-legacy") and not hasattr(torch.distributed, "ProcessGroupNCCL2"):
        return f"torch {torch.__version__} has no backend {backend}"
    return ""


@pytest.fixture
def on_model(start, tmp_path):
    if reason := build.why_not():
        pytest.skip(reason)
    build.shim_path()
    return Launcher(start, tmp_path, "sim:0")


@pytest.fixture(params=["model", pytest.param("gpu", marks=pytest.mark.gpu)])
def on_devices(request, start, tmp_path):
    """The test runs on the model under `make test`, and on a GPU under `make test-gpu`."""
    if request.param == "model":
        return request.getfixturevalue("on_model")
    return Launcher(start, tmp_path, "cpu" if REHEARSAL else "cuda:0")
