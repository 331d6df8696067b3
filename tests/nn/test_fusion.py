"""The layers give the same results fused as module by module, and honour every change to a module."""

import copy
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils import parametrize, prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from fastcrop.nn import SS2D
from fastcrop.ops.convolution import depthwise_conv2d
from fastcrop.training import create_model
from tests.numerics import TOLERANCE, assert_all_close, relative_error


class Record(TorchDispatchMode):
    """Each operator's calls and their outputs' dtypes, and the bytes that all read and write."""

    def __init__(self):
        super().__init__()
        self.calls, self.dtypes, self.bytes = Counter(), {}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator.__name__.split(".")[0]
        if not (
            operator.is_view or operator.namespace == "prim" or "empty" in name or name == "_unsafe_view"
        ):
            tensors = tree_leaves([() if name.startswith("new_") else args, result])
            self.calls[name] += 1
            outputs = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.numel()]
            self.dtypes.setdefault(name, []).append(tuple(t.dtype for t in outputs))
            self.bytes += sum(t.numel() * t.element_size() for t in tensors if isinstance(t, torch.Tensor))
        return result


def small(**options):
    options = {"width": 8, "depths": (2, 1), "num_classes": 3, "drop_path_rate": 0.5, **options}
    model = create_model(options.pop("name", "vmamba_tiny_s1l8"), **options)
    for parameter in model.parameters():  # so that every branch and bias matters
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def results(model, images):
    torch.manual_seed(1)
    output = model(images)
    names, parameters = zip(*model.named_parameters(), strict=True)
    return {
        "output": output,
        **dict(zip(names, torch.autograd.grad(output.sin().sum(), parameters), strict=True)),
    }


def unfused(model, images):
    """A hook on every module makes each one run, here in float64."""
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        return results(model.double(), images.double())


@pytest.fixture(autouse=True)
def _fused_at_any_size(monkeypatch):
    monkeypatch.setattr("fastcrop.ops.norm.functions.LEAST_ON_CPU", 0)
    monkeypatch.setattr("fastcrop.nn.fusion._LEAST_MLP_INPUT", 0)


@pytest.fixture
def images():
    return torch.randn(4, 3, 18, 13)


@pytest.mark.parametrize(
    "options",
    [{}, {"name": "vanilla_vmamba_tiny"}, {"forward_type": "v05_nozact"}, {"forward_type": "v05_oact"}],
)
def test_training_matches_the_modules_in_float64(images, options):
    model = small(**options)
    with Record() as record:
        actual = results(model, images)
    assert_all_close(actual, unfused(model, images), 5 * TOLERANCE[torch.float32])
    assert record.calls["depthwise_conv"] == 3
    assert not {"native_layer_norm", "addcmul"} & set(record.calls)


def test_feature_maps_end_in_what_the_head_reads(images):
    model = small().eval()
    torch.testing.assert_close(
        model.classifier.norm(model.feature_maps(images)[-1]), model.forward_features(images)
    )


def test_a_hook_on_any_module_runs_and_its_result_is_used(images):
    model = small(forward_type="v05").eval()
    before = model(images)
    for name, module in model.named_modules():
        if not isinstance(module, nn.ModuleList) and name != "classifier" and name != "layers.1.downsample":
            with module.register_forward_pre_hook(lambda _, args: (args[0].flip(0),)):
                assert relative_error(model(images), before) > 1e-3, name


class Squared(nn.Module):
    def forward(self, weight):
        return weight.square()


def rebind(module):
    module.forward = lambda x, forward=module.forward: forward(x).tanh()


def backward_hook(module):
    module.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],))


CHANGES = {
    "pruned": lambda parent, name: prune.l1_unstructured(getattr(parent, name), "weight", 0.5),
    "parametrised": lambda parent, name: parametrize.register_parametrization(
        getattr(parent, name), "weight", Squared()
    ),
    "wrapped": lambda parent, name: setattr(parent, name, nn.Sequential(getattr(parent, name), nn.Tanh())),
    "rebound": lambda parent, name: rebind(getattr(parent, name)),
    "backward hook": lambda parent, name: backward_hook(getattr(parent, name)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_modules_are_honoured(images, change):
    model = small(forward_type="v05")
    block = model.layers[0].blocks[1]
    for parent, names in (block, "norm norm2"), (block.op, "conv2d out_norm"), (block.mlp, "fc1"):
        for name in names.split():
            CHANGES[change](parent, name)
    assert_all_close(results(model, images), unfused(model, images), 5 * TOLERANCE[torch.float32])


def test_other_settings_of_the_same_modules_are_honoured(images):
    model = small(forward_type="v05")
    first, second = model.layers[0].blocks
    first.norm2.eps, first.mlp.act.approximate, first.op.act = 0.5, "tanh", nn.ReLU()
    first.op.conv2d.padding_mode, second.op.conv2d.dilation, second.op.conv2d.padding = (
        "reflect",
        (2, 2),
        (2, 2),
    )
    second.norm, second.op.out_norm = nn.LayerNorm(8, elementwise_affine=False), nn.RMSNorm(8, 1e-3)
    assert_all_close(results(model, images), unfused(model, images), 5 * TOLERANCE[torch.float32])


def test_sixteen_bit_weights_under_autocast_with_a_hook(images):
    model = small().eval().bfloat16()
    with torch.autocast("cpu"):
        fused = model(images)
        with nn.modules.module.register_module_forward_hook(lambda *_: None):
            assert relative_error(model(images), fused) < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("kind", ["v05", "v05_oncnorm"])
def test_a_float16_replica_runs(kind):
    layer, x = SS2D(8, d_state=1, forward_type=kind).half(), torch.randn(2, 3, 4, 8).half()
    replica = copy.deepcopy(layer)
    for module in replica.modules():  # as DataParallel leaves it
        module._former_parameters, module._parameters = module._parameters, {}
        for name, parameter in module._former_parameters.items():
            setattr(module, name, None if parameter is None else parameter.data)
    assert torch.equal(replica(x), layer(x))


def test_compile_and_export_leave_only_what_a_compiler_cannot_fuse(images):
    model, graphs = small().eval(), []

    def ours(graph):
        return {
            str(node.target).split(".")[1] for node in graph.nodes if str(node.target).startswith("fastcrop.")
        }

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda module, _: graphs.append(module) or module)
    torch.testing.assert_close(compiled(images), model(images))
    # PyTorch 2.11 says that it is exporting whenever it compiles.
    says_exporting = torch.compile(lambda x: x + torch.compiler.is_exporting(), backend="eager")(
        torch.zeros(())
    )
    assert ours(graphs[0].graph) == ({"ss2d"} if says_exporting else {"ss2d", "depthwise_conv"})
    program = torch.export.export(model, (images,))
    torch.testing.assert_close(program.module()(images), model(images))
    assert ours(program.graph) == {"ss2d"}


def test_the_convolution_counts_as_many_flops_as_pytorch_s():
    def count(backend):
        with FlopCounterMode(display=False) as counter:
            depthwise_conv2d(torch.ones(2, 3, 5, 4), torch.ones(4, 1, 3, 3), backend=backend)
        return counter.get_total_flops()

    assert count("cpu") == count("reference") == 2 * 120 * 9


@pytest.fixture
def on_fake_gpu():
    """Runs a model on fake CUDA tensors under CUDA's own autocast rules, which differ from the CPU's."""

    def run(function, size, dtype=torch.bfloat16, **options):
        with torch.device("meta"):
            model = create_model("vmamba_tiny_s1l8", **options)
        with FakeTensorMode(allow_non_fake_inputs=True):
            for module in model.modules():
                for name, p in list(module.named_parameters(recurse=False)):
                    module._parameters[name] = torch.empty(p.shape, device="cuda").requires_grad_()
            torch.set_autocast_enabled("cuda", True)  # torch.autocast turns itself off without a GPU
            torch.set_autocast_dtype("cuda", dtype)
            with Record() as record:
                return function(model, torch.empty(size, device="cuda")), record

    before = torch.get_autocast_dtype("cuda")
    yield run
    torch.set_autocast_enabled("cuda", False)
    torch.set_autocast_dtype("cuda", before)
    torch.clear_autocast_cache()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("in_fp32", [True, False])
def test_dtypes_under_a_gpu_s_autocast(on_fake_gpu, dtype, in_fp32):
    run = partial(
        on_fake_gpu, size=(2, 3, 16, 16), dtype=dtype, width=8, depths=(2, 1), residual_in_fp32=in_fp32
    )
    stream = torch.float32 if in_fp32 else dtype
    maps, record = run(lambda model, images: model.feature_maps(images))
    assert [x.dtype for x in maps] == [stream] * 2
    # Four norms add a branch first, two sums end a stage, and eight norms read a single tensor.
    assert Counter(record.dtypes["norm"]) == Counter([(dtype, stream)] * 4 + [(stream,)] * 2 + [(dtype,)] * 8)
    assert {*record.dtypes["depthwise_conv"], *record.dtypes["gelu"]} == {(dtype,)}
    assert run(lambda model, images: model.forward_features(images))[0].dtype == torch.float32


def test_a_forward_pass_of_vmamba_t_moves_under_12_gb(on_fake_gpu):
    assert on_fake_gpu(lambda model, images: model(images), (16, 3, 512, 512))[1].bytes < 12e9
