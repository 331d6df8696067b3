"""transformers' Mamba, which calls mamba_ssm only on a GPU and otherwise loops in Python."""

import inspect
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from fastcrop.dropin.imports.report import record
from fastcrop.dropin.mamba_ssm import selective_scan_fn
from fastcrop.dropin.stand_ins.convolution import causal_conv1d_fn, causal_conv1d_update
from fastcrop.nn.mamba.decoding import selective_state_update

MODULE = "transformers.models.mamba.modeling_mamba"
_KERNELS = selective_scan_fn, selective_state_update, causal_conv1d_fn, causal_conv1d_update
_SCAN_OPTIONS = set(inspect.signature(selective_scan_fn).parameters)


def adapt(module: ModuleType, error: Exception | None) -> None:
    if error:
        raise error
    if hasattr(module, "mamba_selective_scan"):
        vars(module)["mamba_selective_scan"] = _scan
    elif hasattr(getattr(module, "MambaMixer", None), "cuda_kernels_forward"):
        _reroute_slow_forward(module)
    else:
        return
    record("served", "transformers' Mamba")


def _scan(*args: Any, **options: Any) -> Any:
    """The other options only choose among its Python loops."""
    return selective_scan_fn(*args, **{name: options[name] for name in options.keys() & _SCAN_OPTIONS})


def _reroute_slow_forward(module: ModuleType) -> None:
    """Earlier releases have a method for each path, and keep the kernels in the module's globals."""
    slow_forward = module.MambaMixer.slow_forward

    def forward(mixer: Any, *args: Any, **kwargs: Any) -> Tensor:
        if mixer.activation not in ("silu", "swish") or type(mixer.dt_proj) is not nn.Linear:
            return slow_forward(mixer, *args, **kwargs)
        vars(module).update({kernel.__name__: kernel for kernel in _KERNELS})  # a constructor may reset them
        # In training the method takes a short cut that leaves out the attention mask and any adapters.
        training, mixer.training = mixer.training, False
        try:
            return mixer.cuda_kernels_forward(*args, **kwargs)
        finally:
            mixer.training = training

    module.MambaMixer.slow_forward = forward
