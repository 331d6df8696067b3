"""What the `simulator` fixture gives a test."""

import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any, NamedTuple

from fastcrop.testing import output_and_gradients


class Run(NamedTuple):
    result: Any
    launches: list  # of driver.Launch
    warnings: list[str]

    @property
    def kernels(self):
        return [launch.name for launch in self.launches]

    def total(self, count="instructions"):
        return sum(launch.counts[count] for launch in self.launches)


class Simulator:
    def __init__(self):
        self._worker = None

    def call(self, function, *args, sm=90, kernels="tuned", execute=True, edit=None, **environment):
        """Runs `function(*args)` in the worker, with fastcrop on Triton for the architecture `sm`.

        The function must be picklable, as a test module's own functions are. A race or a bad address
        raises `memory.Fault`. Without `execute`, kernels are only compiled and loaded. `kernels` is
        FASTCROP_KERNELS, and further keywords are environment variables too.
        """
        environment = {"FASTCROP_BACKEND": "triton", "FASTCROP_KERNELS": kernels or "", **environment}
        request = pickle.dumps((partial(function, *args), sm, environment, execute, edit))
        self._worker = self._worker or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare)
        try:
            return Run(*pickle.loads(self._worker.submit(_serve, request).result()))
        except BrokenProcessPool:  # the compiler can end its process
            self.close()
            raise

    def gradients(self, function, inputs, grad_output, **options):
        """`output_and_gradients`, through the compiled kernels."""
        return self.call(output_and_gradients, function, inputs, grad_output, **options)

    def close(self):
        if self._worker:
            self._worker.shutdown()
        self._worker = None


def _prepare():
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _serve(request):
    from tests.simulator.worker import serve  # imports Triton, so only after _prepare

    return serve(request)
