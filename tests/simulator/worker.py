"""The process in which compiled kernels run. Triton decides on import whether it interprets them instead."""

import os
import pickle
import warnings
from functools import cache
from unittest import mock

import torch

from tests.simulator.driver import StandIn

stand_in = cache(StandIn)


def serve(request):
    """Takes and returns bytes, or torch would move the tensors to shared memory."""
    function, architecture, environment, executes, edit = pickle.loads(request)
    torch.manual_seed(0)
    with (
        stand_in().running(architecture, executes, edit) as launches,
        mock.patch.dict(os.environ, environment),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        warnings.filterwarnings("ignore", "CUDA initialization")  # torch finds the stand-in
        result = function()
    return pickle.dumps((result, launches, [str(warning.message) for warning in caught]))
