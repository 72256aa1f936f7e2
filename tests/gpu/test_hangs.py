"""Each program of hangs.py does hang, and rankcheck stops it with a report."""

import time

import pytest

from tests.gpu.hangs import HANGS


@pytest.mark.slow
@pytest.mark.parametrize("name", HANGS)
def test_unchecked_it_hangs(on_devices, name):
    program, kind, _, options = HANGS[name]
    job = on_devices.start(program, mode="0", on_gloo=False, **options)
    job.until(lambda: len(list(job.folder.glob("began-*"))) == len(job.pids))
    time.sleep(on_devices.time_to_connect + 1)
    noticed_departure = kind == "missing" and job.code(1) and "NCCL" in job.output  # over sockets, it may
    assert job.code(1) is None or noticed_departure, job.output
