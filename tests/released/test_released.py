"""What has been released keeps working. Things may be added; nothing here may be changed or removed."""

import json
import math
from pathlib import Path

import msgpack
import pytest

import rankcheck
from rankcheck.cli.verdict import Exit
from rankcheck.settings import Settings
from rankcheck.traces.format import MAGIC, read_trace
from tests.released import surface
from tests.reports.conftest import FORMAT_1

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())


def accepts_the_same_calls(old, new):
    positional = [parameter for parameter in old if parameter[1].startswith("POSITIONAL")]
    added = [parameter for parameter in new if parameter not in old]
    optional = all(default is not None or kind.startswith("VAR_") for _, kind, default in added)
    return new[: len(positional)] == positional and all(parameter in new for parameter in old) and optional


def test_names_signatures_and_flags():
    today = surface.names() | surface.flags()
    assert not RELEASED.keys() - today.keys()
    for name, old in RELEASED.items():
        new = today[name]
        assert accepts_the_same_calls(old.get("parameters", []), new.get("parameters", [])), name
        assert all(set(old.get(key, ())) <= set(new.get(key, ())) for key in ("bases", "choices")), name
        assert all(old.get(key) == new.get(key) for key in ("value", "nargs")), name


def test_exit_codes():
    codes = {"CLEAN": 0, "FAILED": 1, "BAD_INPUT": 2, "DESYNC": 3, "UNCHECKED": 4, "TIMEOUT": 5}
    assert {name: Exit[name] for name in codes} == codes


@pytest.mark.parametrize(
    ("variable", "text", "attribute", "value"),
    [
        *(("RANKCHECK", text, "mode", "strict") for text in ("1", "true", "on", "yes", "strict")),
        *(("RANKCHECK", text, "mode", "off") for text in ("0", "false", "off", "no", "")),
        ("RANKCHECK", "watch", "mode", "watch"),
        ("RANKCHECK_DIR", "/reports", "directory", "/reports"),
        *(
            ("RANKCHECK_IGNORE", field, "ignore", {field})
            for field in ("tensors", "shape", "dtype", "device", "layout", "root", "reduce_op", "splits")
        ),
        ("RANKCHECK_IGNORE", "members,label,callsite", "ignore", {"members", "label", "callsite"}),
        ("RANKCHECK_REQUIRED", "1", "required", True),
        ("RANKCHECK_SOCKET_IFNAME", "eth0", "interface", "eth0"),
        ("RANKCHECK_PORTS", "29600-29699", "ports", range(29600, 29700)),
        ("RANKCHECK_WARN_AFTER", "5m", "warn_after", 300),
        ("RANKCHECK_WARN_AFTER", "never", "warn_after", math.inf),
        ("RANKCHECK_CALLSITES", "error", "callsites_must_agree", True),
        ("RANKCHECK_CALLSITES", "note", "callsites_must_agree", False),
        ("RANKCHECK_LOCALS", "0", "collect_locals", False),
        ("RANKCHECK_TRACE", "1", "trace", True),
    ],
)
def test_variables(variable, text, attribute, value):
    settings = Settings.read({variable: text})
    assert getattr(settings, attribute) == value and not settings.complaints


def test_the_plugins_options(pytestconfig):
    assert (pytestconfig.getini("rankcheck_backend"), pytestconfig.getini("rankcheck_timeout")) == ("auto", "300")


def assert_holds(read, saved):
    """Check that every value of a saved record is in what was read from it, under the same name."""
    if isinstance(saved, dict):
        for key, value in saved.items():
            assert_holds(read[key] if isinstance(read, dict) else getattr(read, key), value)
    elif isinstance(saved, list):
        for pair in zip(read, saved, strict=True):
            assert_holds(*pair)
    else:
        assert read == saved


def test_a_report_of_format_1_opens_whole():
    text = (FORMAT_1 / "report.json").read_text()
    assert_holds(json.loads(rankcheck.Report.from_json(text).to_json()), json.loads(text))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_trace_of_format_1_opens_whole(rank):
    data = (FORMAT_1 / f"traces/rank-{rank}.trace").read_bytes()
    unpacker = msgpack.Unpacker(strict_map_key=False)
    unpacker.feed(data.removeprefix(MAGIC))
    trace = read_trace(data)
    assert_holds([trace.header, trace.state], list(unpacker))
