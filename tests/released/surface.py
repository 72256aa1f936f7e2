"""List what programs can depend on. `python -m tests.released.surface` prints it, to be pinned at a release."""

import argparse
import dataclasses
import enum
import inspect
import json
from importlib import import_module

PUBLIC_MODULES = ("rankcheck", "rankcheck.distributed", "rankcheck.testing")
COMMANDS = ("run", "status", "report", "doctor", "demo")


def parameters(function):
    """Return [name, kind, default] for each parameter. The default is None where one must be given."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _describe(name, value):
    if inspect.isfunction(value):
        yield name, {"parameters": parameters(value)}
    elif not inspect.isclass(value):
        yield name, {}
    elif issubclass(value, BaseException):
        yield name, {"bases": [base.__name__ for base in value.__mro__[1:]]}
    elif issubclass(value, enum.Enum):
        yield name, {}
        yield from ((f"{name}.{member.name}", {"value": member.value}) for member in value)
    else:
        yield name, {"parameters": parameters(value)} if "__init__" in vars(value) else {}
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        for member in sorted({*dir(value), *fields}):
            if not member.startswith("_"):
                found = getattr(value, member, None)
                yield f"{name}.{member}", {"parameters": parameters(found)} if inspect.isroutine(found) else {}


def names():
    modules = map(import_module, PUBLIC_MODULES)
    return dict(
        item for module in modules for name in module.__all__
        for item in _describe(f"{module.__name__}.{name}", getattr(module, name))
    )  # fmt: skip


def flags():
    found = {}
    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        import_module(f"rankcheck.cli.{command}").add_arguments(parser)
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                found[f"{command} {flag}"] = {"nargs": action.nargs, "choices": list(action.choices or ())}
    return found


if __name__ == "__main__":
    rows = [f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in (names() | flags()).items()]
    print("{\n" + ",\n".join(rows) + "\n}")
