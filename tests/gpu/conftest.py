import os

import pytest

from tests.jobs import write_program

# With this variable set, the same programs run on CPU tensors. That tests the programs, not NCCL.
REHEARSAL = bool(os.environ.get("REHEARSE_ON_GLOO"))
_MAIN = """
if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    device = torch.device({device!r}, rank if {device!r} == "cuda" else None)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group({backend!r}, timeout=timedelta(seconds={timeout}), device_id=device if {eager} else None)
    {name}(rank, device)
    dist.destroy_process_group()
"""


def _why_not(ranks, rehearsable):
    if REHEARSAL:
        return "" if rehearsable else "Gloo has nothing like this"
    import torch

    if not (torch.cuda.is_available() and torch.distributed.is_nccl_available()):
        return "needs a GPU and a build of torch with CUDA and NCCL"
    return f"needs {ranks} GPUs: NCCL refuses two ranks on one" if torch.cuda.device_count() < ranks else ""


@pytest.fixture
def on_gpus(start, tmp_path):
    """Run `program(rank, device)` with a GPU for each rank."""

    def on_gpus(program, ranks=2, backend="nccl", eager=False, timeout=120, mode="1", rehearsable=True):
        if reason := _why_not(ranks, rehearsable):
            pytest.skip(reason)
        script = write_program(tmp_path, program, init=False)
        where = {"device": "cuda", "backend": backend, "eager": eager}
        if REHEARSAL:
            where = {"device": "cpu", "backend": "gloo", "eager": False}
        definitions = script.read_text().rpartition("\nif __name__")[0]
        script.write_text(definitions + _MAIN.format(name=program.__name__, timeout=timeout, **where))
        env = {"RANKCHECK": mode, "NCCL_SOCKET_IFNAME": "lo"}
        return start(script, ranks, env=env, fresh=not REHEARSAL).wait(300)

    return on_gpus
