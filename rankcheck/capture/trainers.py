"""Read the state of the trainer that a thread works under, so that the ranks' can be compared."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from types import FrameType
from typing import Any, NamedTuple

from rankcheck.capture.frames import is_users, module_of
from rankcheck.model import Origin, Scope, origin_of


class Trainer(NamedTuple):
    """A framework's class, and what to read from its instance. None of it may communicate."""

    framework: str
    packages: tuple[str, ...]
    kind: str
    state: Mapping[str, str | Callable[[Any], object]]  # by the name to show: an attribute's path, or a function
    plugins: Callable[[Any], Sequence[object]] = lambda trainer: ()  # objects whose classes the user may have written
    when_idle: bool = True  # read it from a variable of the user's too, though the call is not its own


def _synced_keys(trainer: Any) -> dict[str, None]:
    loops = (trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop, trainer._active_loop)
    logged = (each for loop in loops for each in list(getattr(loop, "_results", {}).values()))
    synced = (each for each in logged if not each.is_tensor or each.meta.sync.should)
    return dict.fromkeys(sorted(each.meta.name for each in synced if not each.meta.sync.rank_zero_only))


def _unlogged_monitors(trainer: Any) -> dict[str, None]:
    logged = trainer._logger_connector._callback_metrics  # the public property would reduce them
    monitors = (vars(callback).get("monitor") for callback in trainer.callbacks)
    return dict.fromkeys(name for name in monitors if name and name not in logged)


def _monitoring_callbacks(trainer: Any) -> dict[str, None]:
    """Name the callbacks that communicate. Others, such as a progress bar, may rightly differ."""
    return dict.fromkeys(
        type(each).__name__ for each in trainer.checkpoint_callbacks + trainer.early_stopping_callbacks
    )


_CHECKPOINT = ("dirpath", "monitor", "save_top_k", "save_last", "every_n_epochs")
_CONTROL = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")
_TRAINERS = (
    Trainer(
        "Lightning",
        ("lightning.pytorch.", "pytorch_lightning."),
        "Trainer",
        {
            **{name: name for name in ("should_stop", "global_step", "current_epoch", "ckpt_path", "max_epochs")},
            **{name: name for name in ("max_steps", "num_training_batches", "num_val_batches")},
            "synced keys": _synced_keys,
            "monitored but not logged": _unlogged_monitors,
            "callbacks": _monitoring_callbacks,
            **{f"ModelCheckpoint.{name}": f"checkpoint_callback.{name}" for name in _CHECKPOINT},
        },
        lambda trainer: [trainer.lightning_module, *trainer.callbacks],
    ),
    Trainer(
        "Trainer",
        ("transformers.",),
        "Trainer",
        {
            **{name: f"control.{name}" for name in _CONTROL},
            **{name: f"state.{name}" for name in ("global_step", "epoch", "max_steps")},
            "gradient_accumulation_steps": "args.gradient_accumulation_steps",
        },
        lambda trainer: [trainer, *trainer.callback_handler.callbacks],
    ),
    Trainer(
        "Accelerate",
        ("accelerate.",),
        "Accelerator",
        {
            "accelerator.step": "step",
            "gradient_accumulation_steps": "gradient_accumulation_steps",
            "sync_gradients": "gradient_state.sync_gradients",
            "end_of_dataloader": "gradient_state.end_of_dataloader",
        },
    ),
    Trainer("torchmetrics", ("torchmetrics.",), "Metric", {"update_count": "_update_count"}, when_idle=False),
)


def trainer_scopes(frames: Sequence[FrameType], word: Callable[[str, object], str | None]) -> Iterator[Scope]:
    for row in _TRAINERS:
        if any(package[:-1] in sys.modules for package in row.packages):
            for trainer in _candidates(row, frames):
                if any(k.__name__ == row.kind and k.__module__.startswith(row.packages) for k in type(trainer).__mro__):
                    values = _read(row, trainer, word)
                    yield Scope(row.kind, values, framework=row.framework, plugins=_files(row, trainer))
                    break


def _candidates(row: Trainer, frames: Sequence[FrameType]) -> Iterator[object]:
    yield from (frame.f_locals.get("self") for frame in frames if module_of(frame).startswith(row.packages))
    if row.when_idle:
        yield from (value for frame in frames if is_users(frame) for value in list(frame.f_locals.values()))


def _read(row: Trainer, trainer: object, word: Callable[[str, object], str | None]) -> dict[str, str]:
    values = {}
    for name, read in row.state.items():
        with contextlib.suppress(Exception):  # another release, or a stage in which it is not set
            if (text := word(name, (attrgetter(read) if isinstance(read, str) else read)(trainer))) is not None:
                values[name] = text
    return values


def _files(row: Trainer, trainer: object) -> tuple[str, ...]:
    try:
        modules = dict.fromkeys(type(plugin).__module__ for plugin in row.plugins(trainer))
    except AttributeError:
        return ()
    files = ((getattr(sys.modules.get(module), "__file__", None), module) for module in modules)
    return tuple(file for file, module in files if file and origin_of(file, module) is Origin.USER)
