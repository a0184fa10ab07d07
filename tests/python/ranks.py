"""Groups of processes that run a test's body together. Each group starts once, on loopback."""

import functools
import importlib
import multiprocessing.connection
import os
import tempfile
import traceback
import warnings
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

#: A rank that takes longer to answer has hung.
PATIENCE_S = 120
DIED = "died"


@dataclass(frozen=True)
class Setup:
    world: int
    device: str = "cpu"
    backend: str = "gloo"

    def __str__(self):
        return f"{self.device}-{self.backend}-{self.world}"


def _serve(setup, rank, folder, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group(
        setup.backend,
        f"file://{folder}/store",
        timedelta(seconds=PATIENCE_S / 2),
        setup.world,
        rank,
    )
    while True:
        module, name, arguments = pipe.recv()
        body = getattr(importlib.import_module(module), name)
        torch.manual_seed(0)
        try:
            with warnings.catch_warnings(action="error"):
                getattr(body, "__wrapped__", body)(setup, **arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


class Group:
    def __init__(self, setup):
        self.setup, self._ranks = setup, []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["octomoe", "pytest"])  # Which all ranks then share.
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.setup.world):
            ours, theirs = context.Pipe()
            arguments = (self.setup, rank, self._folder.name, theirs)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._ranks.append((process, ours))

    def stop(self):
        for process, _ in self._ranks:
            process.kill()
            process.join()
        if self._ranks:
            self._folder.cleanup()
        self._ranks = []

    def run(self, body, arguments, dying=None):
        """body(setup, **arguments) must return on each rank, but for the one that must die."""
        if not self._ranks:
            self._start()
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._ranks)}
        for pipe in waiting:
            pipe.send((body.__module__, body.__name__, arguments))
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, PATIENCE_S)
                assert ready, f"ranks {list(waiting.values())} hang"
                rank = waiting.pop(ready[0])
                outcome = _outcome(ready[0])
                assert outcome == (DIED if rank == dying else None), f"rank {rank}: {outcome}"
        except BaseException:
            self.stop()  # The others may be waiting for that one.
            raise


def _outcome(pipe):
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        return DIED


def on_ranks(body):
    """The test's `ranks` is a Group outside, and its Setup inside."""

    @functools.wraps(body)
    def test(ranks, **arguments):
        ranks.run(body, arguments)

    return test
