"""A real `vqtrain serve` on loopback."""

import contextlib
import os
import re
import subprocess

from support.runs import VQTRAIN


@contextlib.contextmanager
def serving(run, key="", flags=()):
    """Gives the server's address."""
    command = [*VQTRAIN, "serve", f"--policy.path={run}", "--policy.device=cpu", "--port=0", *flags]
    environment = os.environ | {"VQTRAIN_API_KEY": key}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            yield re.search(r"ws://127\.0\.0\.1:\d+", server.stdout.readline())[0]
        finally:
            server.terminate()
