"""A generated program gives the same tensors, exceptions and exit statuses unchecked and in both modes.

A failure names the folder that has the program, as train.py, and each rank's notes.
"""

import difflib

import pytest

from tests.differential.programs import Program
from tests.jobs import ROOT, Job

QUICK = range(36)
MODES = ("0", "strict", "watch")
_AT_ONCE = 2  # programs, which mostly wait
_CHUNK = 20


def start(program, folder):
    jobs = {}
    for mode in MODES:
        (folder / mode).mkdir(parents=True)
        (script := folder / mode / "train.py").write_text(program.source(ROOT))
        jobs[mode] = Job(folder / mode, script, program.size, {"RANKCHECK": mode})
    return jobs


def outcome(job):
    lines = [f"exit statuses: {job.codes}"]
    for path in sorted(job.folder.glob("notes-*")):
        lines += [f"{path.name} {line}" for line in path.read_text().splitlines()]
    return lines


def problems(program, jobs):
    """Yield what is wrong with the checked runs. Only where a rank dies on its peers may rankcheck speak."""
    plain = jobs["0"]
    if not any(plain.folder.glob("event-end-*")):
        yield f"{plain.folder}: the program did not reach its end\n{plain.output}"
    for job in (jobs[mode] for mode in MODES[1:]):
        changes = list(difflib.unified_diff(outcome(plain), outcome(job), lineterm="", n=0))
        if program.has_fault:
            is_fair = job.report is None or job.report["kind"] == "missing"
        else:
            # A rank that leaves with `os._exit` may not have told the others of its last calls.
            exits_hard = "os._exit" in job.script.read_text()
            is_fair = job.report is None and all(exits_hard and "not compared" in line for line in job.messages)
        if changes or not is_fair or "rankcheck: checking" not in job.output or "unchecked" in job.output:
            yield "\n".join([f"{job.folder}:", *changes[2:22], job.output])


def compare(seeds, folder):
    found, running = [], []

    def finish():
        program, jobs = running[0]
        for job in jobs.values():
            job.wait()
        found.extend(problems(program, jobs))
        running.pop(0)

    try:
        for seed in seeds:
            running.append((program := Program(seed), start(program, folder / f"seed-{seed}")))
            if len(running) == _AT_ONCE:
                finish()
        while running:
            finish()
    finally:
        for job in (job for _, jobs in running for job in jobs.values()):
            job.kill()
    assert not found, "\n\n".join(found)


@pytest.mark.parametrize("first", QUICK[::6])
def test_dozens_of_programs(first, tmp_path):
    compare(range(first, first + 6), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 1000, _CHUNK))
def test_a_thousand_programs(first, tmp_path):
    compare(range(first, first + _CHUNK), tmp_path)


def test_the_dozens_have_every_kind_of_episode():
    assert {kind for seed in QUICK for kind in Program(seed).kinds} == {
        kind for seed in range(1000) for kind in Program(seed).kinds
    }
