"""What fastcrop supplies under other projects' module names."""

from typing import Any

from fastcrop.dropin import mamba_ssm
from fastcrop.dropin.stand_ins import (
    block,
    conv_extension,
    convolution,
    fork_functions,
    layer_norm,
    layernorm,
    scan_extensions,
    spatial_mamba,
    text,
)
from fastcrop.nn.mamba import InferenceParams, Mamba, decoding
from fastcrop.nn.tracing import traced_as

Contents = dict[str, Any]


def _named(*values: Any) -> Contents:
    return {value.__name__: value for value in values}


_OFLEX: Contents = {"fwd": scan_extensions.oflex_fwd, "bwd": scan_extensions.oflex_bwd}

# The compiled modules.
EXTENSIONS: dict[str, Contents] = {
    "selective_scan_cuda": {"fwd": scan_extensions.mamba_fwd, "bwd": scan_extensions.mamba_bwd},
    "selective_scan_cuda_core": _OFLEX,  # oflex without its last argument
    "selective_scan_cuda_oflex": _OFLEX,
    "selective_scan_cuda_oflex_rh": {"fwd": spatial_mamba.states_fwd, "bwd": spatial_mamba.states_bwd},
    "causal_conv1d_cuda": _named(
        conv_extension.causal_conv1d_fwd,
        conv_extension.causal_conv1d_bwd,
        conv_extension.causal_conv1d_update,
    ),
}

_SCANS = _named(mamba_ssm.selective_scan_fn, mamba_ssm.mamba_inner_fn)
# Marked here, since the extension calls this function too, and must add no node to a trace.
_CONVOLUTIONS = _named(
    traced_as("CausalConv1dFn")(convolution.causal_conv1d_fn), convolution.causal_conv1d_update
)
_OLD_NORMS = _named(layernorm.RMSNorm, layernorm.layer_norm_fn, layernorm.rms_norm_fn)

# The Python modules, each after its package. The versions are the last without Mamba-2, and the first
# with `cpp_functions`, since libraries decide from them what to import.
MODULES: dict[str, Contents] = {
    "mamba_ssm": {"__version__": "1.2.2", "Mamba": Mamba, **_SCANS},
    "mamba_ssm.modules": {},
    "mamba_ssm.modules.mamba_simple": _named(Mamba, block.Block) | _OLD_NORMS,
    "mamba_ssm.ops": {},
    "mamba_ssm.ops.selective_scan_interface": _SCANS
    | _named(
        mamba_ssm.selective_scan_ref,
        fork_functions.mamba_inner_fn_no_out_proj,
        fork_functions.bimamba_inner_fn,
    ),
    "mamba_ssm.ops.triton": {},
    "mamba_ssm.ops.triton.layernorm": _OLD_NORMS,
    "mamba_ssm.ops.triton.layer_norm": _named(
        layer_norm.RMSNorm, layer_norm.layer_norm_fn, layer_norm.rms_norm_fn
    ),
    "mamba_ssm.ops.triton.selective_state_update": _named(decoding.selective_state_update),
    "mamba_ssm.utils": {},
    "mamba_ssm.utils.generation": _named(InferenceParams, text.GenerationMixin),
    "mamba_ssm.utils.hf": {"load_config_hf": text.refuse, "load_state_dict_hf": text.refuse},
    "causal_conv1d": {"__version__": "1.5.1", **_CONVOLUTIONS},
    "causal_conv1d.causal_conv1d_interface": _CONVOLUTIONS,
    "causal_conv1d.cpp_functions": {
        "causal_conv1d_fwd_function": conv_extension.causal_conv1d_fwd,
        "causal_conv1d_bwd_function": conv_extension.causal_conv1d_bwd,
        "causal_conv1d_update_function": conv_extension.causal_conv1d_update,
    },
    "selective_scan": {
        "selective_scan_fn": fork_functions.ungated_scan_fn,
        "selective_scan_ref": fork_functions.ungated_scan_ref,
    },
    "Dwconv": {},
    "Dwconv.dwconv_layer": _named(spatial_mamba.DepthwiseFunction),
}
