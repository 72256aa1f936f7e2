"""Which frames of a stack count as the user's."""

import runpy
import sys
import sysconfig

from rankcheck.capture.frames import describe_frames, walk

SITE = "/env/lib/site-packages"


def users_files(*callers):
    """Make a call through these (file, module) frames, outermost first, and return the files blamed for it."""

    def innermost():
        frames = list(walk(sys._getframe(1)))[: len(callers)]
        return [frame.file for frame in describe_frames((frame, 1) for frame in frames) if frame.user]

    call = innermost
    for file, module in reversed(callers):
        call = eval(compile("lambda: inner()", file, "eval"), {"__name__": module, "inner": call})
    return call()


def test_an_installed_package_yields_to_the_users_script():
    assert users_files(("/job/train.py", "__main__"), (f"{SITE}/hydra/main.py", "hydra.main")) == ["/job/train.py"]


def test_a_framework_is_a_library_even_in_a_checkout():
    stack = ("/job/train.py", "__main__"), ("/src/transformers/trainer.py", "transformers.trainer")
    assert users_files(*stack) == ["/job/train.py"]


def test_a_console_script_does_not_hide_the_users_installed_package():
    script, package = f"{sysconfig.get_path('scripts')}/train", f"{SITE}/mine/loop.py"
    assert users_files((script, "__main__"), (package, "mine.loop"), (f"{SITE}/torch/x.py", "torch.x"))[0] == package


def test_the_launcher_is_not_the_users(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import traceback\nframes = describe_frames(traceback.walk_stack(here()))\n")
    tools = {"describe_frames": describe_frames, "here": lambda: sys._getframe(1)}
    assert [frame.file for frame in runpy.run_path(str(script), tools)["frames"]] == [str(script)]
