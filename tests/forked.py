"""Python processes that are forked from a server which has imported the libraries, since importing takes seconds."""

import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

CLI_SCRIPT = Path(__file__).parents[1] / "pipeline" / "__main__.py"
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["pipeline.workflow.train", "pipeline.cli", "bitsandbytes"])


def run_script(arguments, environment, log_path):
    import torch

    gc.freeze()  # Otherwise each garbage collection scans, and so copies, the server's heap.
    torch.set_num_threads(1)
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout.reconfigure(line_buffering=True)
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


class ForkedProcess:
    """Runs `python SCRIPT ARGUMENTS`, with part of the interface of `subprocess.Popen`. No `atexit` handler runs."""

    def __init__(self, script, *arguments, **environment):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        arguments = list(map(str, [script, *arguments]))
        self._process = CONTEXT.Process(target=run_script, args=[arguments, os.environ | environment, self._log.name])
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def kill(self):
        self._process.kill()

    def read_output(self):
        return Path(self._log.name).read_text()

    def communicate(self, timeout=None):
        """Return the standard output and error together, and None."""
        self._process.join(timeout)
        if self.returncode is None:
            self.kill()
            raise TimeoutError(self.read_output())
        return self.read_output(), None
