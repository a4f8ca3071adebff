"""Runs tests on gloo ranks that take one after another, since a process's first trace is slow."""

import atexit
import functools
import importlib
import os
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing import Pipe
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from enable_support import fork

HANG_S = 300

_worlds = {}


def meet_locally(rank, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    return dist.FileStore(f"{folder}/store", size)


class Ranks:
    """Each calls `meet` first, which returns the store."""

    def __init__(self, size, meet=meet_locally):
        self._folder = tempfile.TemporaryDirectory(prefix="dovetail-ranks-")
        self._processes, self._pipes = [], []
        atexit.register(self.close)
        for rank in range(size):
            own, other = Pipe()
            self._processes.append(fork(_serve, other, meet, rank, size, self._folder.name))
            self._pipes.append(own)
            other.close()

    def run(self, function, awaited=None, **arguments):
        """The results of the awaited ranks. It fails as soon as one does, as others may hang."""
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, arguments))
        pending = {self._pipes[rank]: rank for rank in awaited or range(len(self._pipes))}
        results, deadline = {}, time.monotonic() + HANG_S
        while pending:
            ready = wait(pending, deadline - time.monotonic())
            assert ready, f"ranks {list(pending.values())} hang"
            for pipe in ready:
                rank = pending.pop(pipe)
                try:
                    failure, results[rank] = pipe.recv()
                except EOFError:
                    self._processes[rank].join()
                    failure = f"it died with the exit code {self._processes[rank].exitcode}"
                assert failure is None, f"rank {rank}: {failure}"
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def _serve(pipe, meet, rank, size, folder):
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "DOVETAIL_DB": "none"}
    store, timeout = meet(rank, size, folder), timedelta(seconds=HANG_S)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    while True:
        module, name, arguments = pipe.recv()
        try:
            function = getattr(importlib.import_module(module), name)
            torch.manual_seed(0)
            pipe.send((None, getattr(function, "__wrapped__", function)(**arguments)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


def on_ranks(size):
    """The test runs on each of so many ranks. A failure leaves the next test new ones."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            if size not in _worlds:
                _worlds[size] = Ranks(size)
            try:
                _worlds[size].run(test, **arguments)
            except BaseException:
                _worlds.pop(size).close()
                raise

        return run

    return decorate
