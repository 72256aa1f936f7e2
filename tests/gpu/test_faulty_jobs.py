"""Faulty NCCL jobs get a report."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import rankcheck


@pytest.mark.parametrize("eager", [False, True], ids=["lazy", "eager"])
def test_a_mismatch_is_stopped_and_the_group_still_works(on_devices, eager):
    def program(rank, device):
        tensor = torch.ones(4 + rank, device=device)
        dist.barrier()  # a device call is held for a moment only, so the ranks must come to it together
        with pytest.raises(rankcheck.MismatchError):
            dist.all_reduce(tensor)  # <-
        dist.all_reduce(tensor[:4])
        assert tensor[:4].tolist() == [2] * 4
        raise SystemExit(3)

    job = on_devices(program, eager=eager)
    job.assert_fault("mismatch", ["shape"])
    assert job.codes == [3, 3], job.output


def test_a_late_rank_is_stopped_and_the_early_one_ends(on_devices):
    def program(rank, device):
        tensor = torch.ones(4 + rank, device=device)
        dist.barrier()
        time.sleep(3 * rank)
        dist.all_reduce(tensor)  # <-
        tensor.sum().item()

    job = on_devices(program)
    job.assert_fault("mismatch", ["shape"])
    assert all(job.codes)


def test_a_mismatch_inside_a_batch(on_devices):
    def program(rank, device):
        dist.barrier()
        transfer = dist.P2POp(dist.irecv if rank else dist.isend, torch.ones(4 + rank, device=device), 1 - rank)
        for handle in dist.batch_isend_irecv([transfer]):  # <-
            handle.wait()
        dist.barrier()

    on_devices(program).assert_fault("mismatch", ["shape"])


def test_a_call_in_backward_is_traced_to_the_users_line(on_devices):
    def program(rank, device):
        model = DDP(nn.Linear(4, 1).to(device))
        loss = model(torch.ones(1, 4, device=device)).sum()
        if rank == 0:
            loss.backward()  # <-
        dist.barrier()

    on_devices(program).assert_fault("mismatch", ["op"], says=["DDP averages a gradient bucket"])


def test_a_rank_that_left_is_named(on_devices):
    def program(rank, device):
        dist.barrier()
        if rank == 1:
            raise SystemExit
        tensor = torch.ones(1, device=device)
        dist.all_reduce(tensor)  # <-
        tensor.item()

    on_devices(program).assert_fault("missing", suspects=[1], aborts=True)


@pytest.mark.slow
def test_the_timeout_is_reported_before_the_watchdog_ends_the_job(on_devices):
    def program(rank, device):
        dist.barrier()
        if rank == 1:
            time.sleep(60)
        tensor = torch.ones(1, device=device)
        dist.all_reduce(tensor, async_op=True).wait()  # <-
        tensor.item()

    job = on_devices.start(program, timeout=3 + 2 * on_devices.time_to_connect)
    job.until(lambda: job.code(0) is not None)
    assert "rankcheck: timeout" in job.output and job.code(0), job.output
