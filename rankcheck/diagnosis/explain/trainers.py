"""What a trainer was doing. It makes most calls under the user's one line, `fit()` or `train()`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from rankcheck.model import Frame


class Phase(NamedTuple):
    """Matches a stack with a frame in `module` and `function`."""

    module: str
    function: str
    words: str
    is_a_step: bool | None = None  # False if the epoch's training steps are over; None if that is open


LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_IN_LIGHTNING = (
    Phase("trainer.trainer", "_run_sanity_check", "in Lightning's sanity check"),
    Phase("loops.evaluation_loop", "_evaluation_step", "in Lightning's evaluation step", False),
    Phase("loops.evaluation_loop", "", "in Lightning's evaluation", False),
    Phase("loops.prediction_loop", "", "in Lightning's prediction"),
    Phase("loops.training_epoch_loop", "advance", "in Lightning's training step", True),
    Phase("loops.training_epoch_loop", "", "between Lightning's training steps"),
    Phase("loops.fit_loop", "on_advance_end", "as Lightning ends an epoch", False),
    Phase("loops.fit_loop", "on_advance_start", "as Lightning starts an epoch"),
    Phase("loops.fit_loop", "on_run_end", "as Lightning ends training", False),
    Phase("loops.fit_loop", "", "as Lightning starts training"),
    Phase("trainer.trainer", "_teardown", "in Lightning's teardown"),
    Phase("trainer.trainer", "_run", "in Lightning's setup"),
)
_TRAINER = "transformers.trainer"
# The first that matches wins.
PHASES = (
    *(phase._replace(module=f"{package}.{phase.module}") for package in LIGHTNING for phase in _IN_LIGHTNING),
    Phase("transformers.generation", "", "in generate()"),
    Phase(_TRAINER, "evaluation_loop", "in Trainer's evaluation"),
    Phase(_TRAINER, "training_step", "in Trainer's training step", True),
    Phase(_TRAINER, "get_batch_samples", "in Trainer's training step", True),
    Phase(_TRAINER, "_finalize_training", "as Trainer ends training", False),
    Phase(_TRAINER, "_prepare_for_training", "as Trainer starts training"),
    Phase(_TRAINER, "_load_from_checkpoint", "as Trainer resumes"),
    Phase(_TRAINER, "train", "in Trainer's loop"),
)
_CALLS_A_HOOK = ("_call_callback_hooks", "_call_lightning_module_hook", "call_event")


def _phase(frames: Sequence[Frame]) -> Phase | None:
    places = {(frame.module, frame.function) for frame in frames if not frame.user}
    for phase in PHASES:
        if any(module.startswith(phase.module) and phase.function in ("", function) for module, function in places):
            return phase
    return None


def word_phase(frames: Sequence[Frame]) -> str:
    """Name a trainer's phase, and the hook if the call is in one of the trainer's own."""
    hooks = (inner.function for inner, outer in pairwise(frames) if outer.function in _CALLS_A_HOOK)
    hook = next((name for name in hooks if name.startswith("on_") or name in ("setup", "teardown")), "")
    phase = _phase(frames)
    return " ".join(filter(None, [hook and f"in {hook}", phase and phase.words])).replace(" in ", ", in ")


def in_a_training_step(frames: Sequence[Frame]) -> bool | None:
    phase = _phase(frames)
    return phase.is_a_step if phase else None
