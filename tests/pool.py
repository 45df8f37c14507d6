"""Long-lived gloo workers that run the functions sent to them."""

import datetime
import gc
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

# Imported once, by the process that all workers are forked from.
_PRELOADED = [
    "spmd",
    "pytest",
    "hypothesis.strategies",
    "torch._inductor.compile_fx",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
]


def _join_gloo(rank, size, folder, timeout):
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)


def _serve(rank, size, join, folder, pipe, group_timeout):
    os.environ["SPMD_VERIFY"] = "1"
    torch.set_num_threads(1)
    gc.freeze()  # collections then skip all that the imports made
    join(rank, size, folder, datetime.timedelta(seconds=group_timeout))
    while True:
        try:
            job = pipe.recv_bytes()
        except EOFError:
            return
        try:
            fn, args, kwargs = cloudpickle.loads(job)
            torch.manual_seed(0)
            with warnings.catch_warnings():  # a job's filters are its own
                reply = cloudpickle.dumps((True, fn(*args, **kwargs)))
        except BaseException:
            reply = cloudpickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)


class Pool:
    """`size` ranks. They start on first use, and afresh after a failure leaves them out of step."""

    join = staticmethod(_join_gloo)  # starts a rank's process group

    def __init__(self, size, group_timeout=300):
        self.size = size
        self._group_timeout = group_timeout
        self._workers = {}

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            args = (rank, self.size, self.join, self._folder.name, theirs, self._group_timeout)
            self._workers[ours] = context.Process(target=_serve, args=args)
            self._workers[ours].start()
            theirs.close()

    def run(self, fn, *args, deadline=240, **kwargs):
        """Calls `fn` on every rank and returns the results in rank order."""
        if not self._workers:
            self._start()
        self._signal(signal.SIGCONT)
        pipes = list(self._workers)
        for pipe in pipes:
            pipe.send_bytes(cloudpickle.dumps((fn, args, kwargs)))
        end = time.monotonic() + deadline
        results = {}
        try:
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = wait(waiting, max(0, end - time.monotonic()))
                assert ready, f"ranks {[pipes.index(p) for p in waiting]} ran past {deadline} s"
                for pipe in ready:
                    ok, results[pipe] = cloudpickle.loads(pipe.recv_bytes())
                    assert ok, f"rank {pipes.index(pipe)} failed:\n{results[pipe]}"
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in pipes]

    def kill(self, rank):
        """Kills one rank. Later jobs run on the others."""
        process = self._workers.pop(list(self._workers)[rank])
        process.kill()
        process.join()

    def _signal(self, number):
        for process in self._workers.values():
            if process.is_alive():
                os.kill(process.pid, number)

    def rest(self):
        """Idle gloo threads poll, which slows other tests, and each mesh leaves more of them."""
        threads = (Path(f"/proc/{each.pid}/task").glob("*") for each in self._workers.values())
        if any(len(list(each)) > 60 for each in threads):
            self.close()
        self._signal(signal.SIGSTOP)

    def close(self):
        for process in self._workers.values():
            process.kill()
            process.join()
        if self._workers:
            self._folder.cleanup()
        self._workers = {}
