"""Sort an optimizer's parameters into sets, by where their replicas are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rankcheck.backends.torch.values import internals
from rankcheck.backends.torch.values.models import DdpModel
from rankcheck.backends.torch.values.names import Names
from rankcheck.checks.values import Basis
from rankcheck.model import Group

_MAX_GROUPS = 8  # on which undeclared replicas are looked for


@dataclass(frozen=True)
class Plan:
    """Parameters that are compared together on one group."""

    group: Group
    basis: Basis
    names: tuple[str, ...]
    positions: tuple[int, ...]  # among the optimizer's parameters. Frozen ones have none, and are found by name.
    model: DdpModel | None = None


def make_plans(
    parameters: Sequence[Any],
    models: Sequence[DdpModel],
    groups: Iterable[Group],
    names: Names,
    checked_group: Callable[[Any], Group | None],
) -> list[Plan]:
    """`models` has the newest first, since wrapping a module again supersedes the earlier wrapper."""
    positions = {id(parameter): position for position, parameter in enumerate(parameters)}
    plans: list[Plan] = []
    named: dict[int, str] = {}
    settled: dict[int, Collection[int]] = {}  # the ranks on which a parameter is declared a replica, or a shard
    for model in models:
        replicated, ignored = model.parameters()
        trained = {n: positions[id(p)] for n, p in replicated.items() if id(p) in positions and id(p) not in named}
        if trained and model.group:
            plans.append(Plan(model.group, Basis.DDP, tuple(trained), tuple(trained.values()), model))
            if frozen := [name for name, p in replicated.items() if not p.requires_grad and id(p) not in positions]:
                plans.append(Plan(model.group, Basis.FROZEN, tuple(frozen), (), model))
            settled |= dict.fromkeys(trained.values(), frozenset(model.group.members))
        named |= {id(parameters[position]): name for name, position in trained.items()}
        positions = {key: position for key, position in positions.items() if key not in ignored or key in named}

    chosen: dict[tuple[Group, Basis], list[int]] = {}
    meshes: dict[int, frozenset[int]] = {}
    for position in positions.values():
        if internals.is_dtensor(parameter := parameters[position]):
            mesh = parameter.device_mesh
            if id(mesh) not in meshes:
                meshes[id(mesh)] = frozenset(mesh.mesh.flatten().tolist())
            settled[position] = meshes[id(mesh)]
            for dimension, placement in enumerate(parameter.placements if mesh.get_coordinate() else ()):
                if placement.is_replicate() and (group := checked_group(mesh.get_group(dimension))):
                    chosen.setdefault((group, Basis.REPLICATE), []).append(position)
    distinct = {group.spans: group for group in reversed(list(groups))}
    for group in list(distinct.values())[-_MAX_GROUPS:]:
        covers = {id(ranks): all(member in ranks for member in group.members) for ranks in _distinct(settled)}
        if rest := [p for p in positions.values() if p not in settled or not covers[id(settled[p])]]:
            chosen[group, Basis.OBSERVED] = rest

    unnamed = {position for each in chosen.values() for position in each if id(parameters[position]) not in named}
    named = names.of([parameters[position] for position in unnamed]) | named
    for (group, basis), each in chosen.items():
        labels = [named.get(id(parameters[position]), f"the optimizer's parameter {position}") for position in each]
        plans.append(Plan(group, basis, _made_unique(labels), tuple(each)))
    return [plan for plan in plans if len(plan.group.members) > 1]


def _distinct(settled: dict[int, Collection[int]]) -> Iterable[Collection[int]]:
    return {id(ranks): ranks for ranks in settled.values()}.values()


def _made_unique(names: Sequence[str]) -> tuple[str, ...]:
    """One optimizer may train several modules whose parameters have the same names."""
    seen = Counter[str]()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return tuple(unique)
