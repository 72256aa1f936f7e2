"""Run a real DDP job that has a bug, and show the report. The exit status is 0 only if the bug was caught."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent
SCRIPT = "skipped_step.py"
LIMIT_SECONDS = 180


def launch(folder):
    """Run the script under torchrun, on loopback. Return its exit status and all that it printed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RANKCHECK")}
    environment |= {"RANKCHECK": "1", "RANKCHECK_DIR": folder, "OMP_NUM_THREADS": "1"}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*torchrun, "--master-addr=127.0.0.1", f"--master-port={port}", SCRIPT]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=EXAMPLES, env=environment, text=True, **pipes) as job:
        try:
            output = job.communicate(timeout=LIMIT_SECONDS)[0]
        except subprocess.TimeoutExpired:
            job.terminate()  # torchrun passes this on to its ranks
            output = job.communicate()[0]
    return job.returncode, output


def main():
    print(f"In examples/{SCRIPT}, one rank meets a corrupt sample and skips backward(). Running it on 2 ranks:\n")
    print(f"  RANKCHECK=1 torchrun --nproc-per-node 2 examples/{SCRIPT}\n", flush=True)
    folder = tempfile.mkdtemp(prefix="rankcheck-demo-")
    status, output = launch(folder)
    report, log = Path(folder, "report.json"), Path(folder, "job.log")
    log.write_text(output)
    if status == 0 or not report.exists() or json.loads(report.read_text())["kind"] != "mismatch":
        print(f"{output}\nThe bug was NOT caught: torchrun's status was {status}. Try `rankcheck doctor`.")
        return 1
    subprocess.run([sys.executable, "-m", "rankcheck", "report", report], check=True)
    print(f"\nThe job failed on purpose, and the bug was caught. Its tracebacks are in {log}")
    print("Add --fix to the command above to see it pass.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
