"""The pytest plugin: the whole time of a marked test after the first, and the plugin's cost when unused."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.figures import Figure

RANKS = 4
MARKED_TESTS = 20
PLAIN_TESTS = 1000
ROUNDS = 7

MARKED = """
import pytest
import {module} as dist

@pytest.mark.ranks({ranks}, backend="{backend}")
@pytest.mark.parametrize("number", range({count}))
def test_barrier(number):
    dist.barrier()
"""
PLAIN = """
import pytest

@pytest.mark.parametrize("number", range({count}))
def test_nothing(number):
    assert number >= 0
"""


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_pytest(source: str, *options: str) -> tuple[float, list[float]]:
    """Return pytest's processor time, and each test's wall time. No plugin loads unless it is named."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text(source)
        environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", "pytest", "-q", "--junitxml=times.xml", *options]
        before = processor_seconds()
        subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
        seconds = processor_seconds() - before
        cases = ElementTree.parse(Path(folder, "times.xml")).iter("testcase")
        return seconds, [float(case.attrib["time"]) for case in cases]


def measure() -> list[Figure]:
    plugin, figures = ("-p", "rankcheck.testing.plugin"), []
    for title, module, backend, target in (
        ("with torch", "torch.distributed", "gloo", 1.0),
        ("without torch", "rankcheck.distributed", "embedded", 0.2),
    ):
        source = MARKED.format(module=module, ranks=RANKS, backend=backend, count=1 + MARKED_TESTS)
        _, (_, *later) = run_pytest(source, *plugin)
        figures.append(Figure(f"a marked test after the first, {RANKS} ranks, {title}", later, "s", target))
    plain = PLAIN.format(count=PLAIN_TESTS)
    ratios = [run_pytest(plain, *plugin)[0] / run_pytest(plain)[0] for _ in range(ROUNDS)]
    return [*figures, Figure(f"{PLAIN_TESTS} unmarked tests, CPU with the plugin over without", ratios, "x", 1.05)]
