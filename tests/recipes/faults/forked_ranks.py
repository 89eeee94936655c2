"""Serves Lightning's subprocess launcher with processes that were forked before the command began."""

import multiprocessing
import os
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

from lightning.pytorch.strategies.launchers import subprocess_script


class ForkedRank:
    """Waits for its environment, and then runs ``main``. Its parent uses it as a ``subprocess.Popen``."""

    def __init__(self, main):
        context = multiprocessing.get_context("fork")
        reader, self._writer = context.Pipe(duplex=False)
        self._process = context.Process(target=self._run, args=(reader, main))
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    def _run(self, reader, main):
        self._writer.close()
        try:
            environment = reader.recv()
        except EOFError:  # its parent was killed
            return
        os.environ.clear()
        os.environ.update(environment)
        multiprocessing.set_start_method(None, force=True)
        main()

    def start(self, environment):
        self._writer.send(environment)
        return self

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


@contextmanager
def forked_ranks(count, main):
    """Lightning's first ``count`` ranks run ``main``. Any further ones start as usual."""
    waiting = [ForkedRank(main) for _ in range(count)]

    def popen(command, env, cwd):
        return waiting.pop().start(env) if waiting else subprocess.Popen(command, env=env, cwd=cwd)

    subprocess_script.subprocess = SimpleNamespace(Popen=popen)
    try:
        yield
    finally:
        for rank in waiting:
            rank.kill()
