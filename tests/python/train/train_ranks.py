"""Runs tests on gloo ranks, which are forked once and then take one test after another."""

import functools
import gc
import importlib
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

HANG_S = 300

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["pytest", "torch._inductor.compile_fx", "torch.distributed.tensor.parallel"]
)
_worlds = {}


class Ranks:
    def __init__(self, size):
        self._folder = tempfile.TemporaryDirectory(prefix="dovetail-ranks-")
        self.processes, self._pipes = [], []
        for rank in range(size):
            own, other = _context.Pipe()
            arguments = (other, self._folder.name, rank, size)
            self.processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self._pipes.append(own)
            other.close()

    def start(self, function, **arguments):
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, arguments))

    def results(self, ranks=None):
        """Fails as soon as one of these ranks does, since the others may wait for it."""
        pending = {self._pipes[rank]: rank for rank in ranks or range(len(self._pipes))}
        results, deadline = {}, time.monotonic() + HANG_S
        while pending:
            ready = wait(pending, deadline - time.monotonic())
            assert ready, f"ranks {list(pending.values())} hang"
            for pipe in ready:
                rank = pending.pop(pipe)
                failure, results[rank] = pipe.recv()
                assert failure is None, f"rank {rank}: {failure}"
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def _serve(pipe, folder, rank, size):
    gc.freeze()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "DOVETAIL_DB": "none"}
    torch.set_num_threads(1)
    store, timeout = dist.FileStore(f"{folder}/store", size), timedelta(seconds=HANG_S)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    while True:
        module, name, arguments = pipe.recv()
        try:
            function = getattr(importlib.import_module(module), name)
            torch.manual_seed(0)
            with warnings.catch_warnings():
                pipe.send((None, getattr(function, "__wrapped__", function)(**arguments)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


def run_on(size, function, **arguments):
    """Each rank's result. A failure leaves the next test new ranks."""
    if size not in _worlds:
        _worlds[size] = Ranks(size)
    try:
        _worlds[size].start(function, **arguments)
        return _worlds[size].results()
    except BaseException:
        _worlds.pop(size).close()
        raise


def on_ranks(size):
    """The test runs on each of so many ranks. Its arguments must survive pickling."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            run_on(size, test, **arguments)

        return run

    return decorate


def close_worlds():
    while _worlds:
        _worlds.popitem()[1].close()
