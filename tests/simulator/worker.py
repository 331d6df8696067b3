"""The process in which compiled kernels run. Triton decides on import whether it interprets them instead."""

import os
import pickle
import warnings
from functools import cache
from unittest import mock

import torch

from fastcrop.triton_kernels.choice.plans import forget_plans
from tests.simulator.driver import StandIn

stand_in = cache(StandIn)


def serve(request):
    """Takes and returns bytes, or torch would move the tensors to shared memory."""
    function, architecture, environment, executes, edit = pickle.loads(request)
    driver = stand_in()
    driver.reset(architecture, executes, edit)
    forget_plans()
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills new tensors with NaN
    try:
        with mock.patch.dict(os.environ, environment), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", "CUDA initialization")  # torch finds the stand-in
            result = function()
    finally:
        if driver.errors:
            raise driver.errors[0]
    return pickle.dumps((result, driver.launches, [str(warning.message) for warning in caught]))
