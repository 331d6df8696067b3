"""Under each of PyTorch's transforms and modes, every operator is right or is refused by name."""

import warnings
from functools import partial

import pytest
import torch
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from tests.ops.calls import AddNorm, every_call_and_fused_layer

pytestmark = [
    every_call_and_fused_layer,
    pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore::torch.jit.TracerWarning"),
]
refused = partial(pytest.raises, NotImplementedError, match="fastcrop::")


@pytest.fixture
def inputs(call):
    return tuple(call.inputs(2, 2).values())


@pytest.fixture
def loss(call):
    return lambda *tensors: call(*tensors).sin().sum()


def results(function, inputs, **options):
    """The output and every gradient, by ordinary autograd."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    return output, *torch.autograd.grad(output.sin().sum(), leaves, **options)


def every(inputs):
    return tuple(range(len(inputs)))


def of_first(function, inputs):
    return lambda first: function(first, *inputs[1:])


def test_func_grad(call, loss, inputs):
    torch.testing.assert_close(func.grad(loss, every(inputs))(*inputs), results(call, inputs)[1:])


def test_func_vjp_after_its_transform_has_ended(call, inputs):
    output, pull_back = func.vjp(call, *inputs)
    torch.testing.assert_close((output, *pull_back(output.cos())), results(call, inputs))


@pytest.mark.parametrize("mapped", ["first", "all"])
def test_vmap_over_grad(call, loss, inputs, mapped):
    other = tuple(call.inputs(2, 2, seed=1).values())
    count = 1 if mapped == "first" else len(inputs)
    stacked = [torch.stack(pair, dim=1) for pair in zip(inputs[:count], other, strict=False)]
    dims = (1,) * count + (None,) * (len(inputs) - count)
    actual = func.vmap(func.grad(loss, every(inputs)), dims)(*stacked, *inputs[count:])
    for index, sample in enumerate([inputs, other[:count] + inputs[count:]]):
        torch.testing.assert_close([grad[index] for grad in actual], results(call, sample)[1:])


def test_autograd_through_vmap(call, inputs):
    def mapped(first, *rest):
        return func.vmap(lambda x: call(x, *rest))(torch.stack([first * 2, first]))[1]

    torch.testing.assert_close(results(mapped, inputs), results(call, inputs))


def test_jacrev(call, inputs):
    function = of_first(call, inputs)
    expected = torch.autograd.functional.jacobian(function, inputs[0])
    torch.testing.assert_close(func.jacrev(function)(inputs[0]), expected)


@pytest.mark.parametrize("grad", [False, True])
def test_a_tangent_on_any_input_is_refused(call, inputs, grad):
    for index, tensor in enumerate(inputs):
        with torch.set_grad_enabled(grad), forward_ad.dual_level(), refused():
            dual = forward_ad.make_dual(tensor.detach().requires_grad_(grad), torch.ones_like(tensor))
            call(*inputs[:index], dual, *inputs[index + 1 :])


def test_forward_mode_beside_an_operator_works(call, inputs):
    one = torch.ones(())
    torch.testing.assert_close(func.jvp(lambda s: s * call(*inputs), (one,), (one,))[1], call(*inputs))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x: func.jvp(f, (x,), (x,)),
        lambda f: lambda x: func.linearize(f, x),
        func.jacfwd,
        func.hessian,
        lambda f: func.grad(lambda x: func.grad(f)(x).sum()),
        lambda f: lambda x: torch.autograd.functional.hessian(f, x),
        lambda f: lambda x: torch.autograd.functional.jvp(f, x, x),
        lambda f: lambda x: func.grad(f)(x.requires_grad_()).sum().backward(),
    ],
    ids=["jvp", "linearize", "jacfwd", "hessian", "grad of grad", "double backward", "jvp by vjp", "mixed"],
)
def test_forward_mode_and_second_derivatives_are_refused(loss, inputs, transform):
    with refused():
        transform(of_first(loss, inputs))(inputs[0])


def test_a_tangent_on_the_output_gradient_is_refused(call, inputs):
    output = call(inputs[0].requires_grad_(), *inputs[1:])
    with forward_ad.dual_level(), refused():
        output.backward(forward_ad.make_dual(output.detach(), output.detach()))


def test_batched_output_gradients_are_right_or_refused(call, inputs):
    jacobian = partial(torch.autograd.functional.jacobian, of_first(call, inputs), inputs[0])
    try:
        actual = jacobian(vectorize=True)
    except RuntimeError as error:
        assert "fastcrop::" in str(error)  # noqa: PT017
    else:
        torch.testing.assert_close(actual, jacobian())


def within(context):
    def wrap(call, _):
        def wrapped(*tensors):
            with context():
                return call(*tensors)

        return wrapped

    return wrap


def selectively_checkpointed(call, _):
    def policy(_, operator, *__, **___):
        ours = operator.namespace == "fastcrop"
        return CheckpointPolicy.MUST_SAVE if ours else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    return partial(checkpoint, call, use_reentrant=False, context_fn=contexts)


class Subclass(torch.Tensor):
    pass


WRAPPERS = {
    "functionalize": lambda call, _: func.functionalize(call),
    "jit.trace": lambda call, examples: torch.jit.trace(call, examples),
    "make_fx": lambda call, examples: make_fx(call)(*examples),
    "selective checkpointing": selectively_checkpointed,
    "saved-tensor hooks": within(torch.autograd.graph.save_on_cpu),
    "default device": within(partial(torch.device, "meta")),
    "negative views": lambda call, _: lambda *tensors: call(*(torch._neg_view(-t) for t in tensors)),
    "subclass": lambda call, _: lambda *tensors: call(*(t.as_subclass(Subclass) for t in tensors)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_results_are_unchanged_by(call, inputs, wrapper):
    wrapped = WRAPPERS[wrapper](call, tuple(call.inputs(2, 2, seed=1).values()))
    torch.testing.assert_close(results(wrapped, inputs), results(call, inputs))


def test_anomaly_mode_and_create_graph(call, inputs):
    with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly():
        actual = results(call, inputs, create_graph=True)
    torch.testing.assert_close(actual, results(call, inputs))


def test_lazily_negated_and_zero_output_gradients(call, inputs):
    leaf = inputs[0].requires_grad_()
    output = call(*inputs)
    gradient = partial(torch.autograd.grad, output, leaf, retain_graph=True)
    torch.testing.assert_close(gradient(torch._neg_view(output.detach())), gradient(-output.detach()))
    assert not gradient(torch._efficientzerotensor(output.shape))[0].any()


def test_a_wrapper_subclass_sees_the_operator(call, inputs):
    other = tuple(call.inputs(2, 2, seed=1).values())
    output = call(*map(TwoTensor, inputs, other))
    torch.testing.assert_close((output.a, output.b), (call(*inputs), call(*other)))


def test_meta_and_fake_tensors(call, inputs):
    def described(tensors):
        return [(t.shape, t.dtype, t.stride()) for t in tensors]

    expected = described(results(call, inputs))
    assert described(results(call, [t.to("meta") for t in inputs])) == expected
    with FakeTensorMode() as mode:
        assert described(results(call, [mode.from_tensor(t) for t in inputs])) == expected


def test_the_profiler_names_the_operator(call, inputs):
    with torch.autograd.profiler.profile() as profile:
        call(*inputs)
    assert any(event.name.startswith("fastcrop::") for event in profile.function_events)


def test_changing_an_input_before_backward_is_noticed(call, inputs):
    output = call(*(copies := [tensor.requires_grad_().clone() for tensor in inputs]))
    with torch.no_grad():
        torch._foreach_mul_(copies, 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_torch_func_under_compile(call, loss, inputs):
    function = of_first(loss, inputs)
    compiled = partial(torch.compile, backend="aot_eager", dynamic=False)
    torch.compiler.reset()
    actual = compiled(func.grad(function), fullgraph=True)(inputs[0])
    torch.testing.assert_close(actual, results(call, inputs)[1])
    try:  # a function that compiles to PyTorch's own operators has a tangent
        _, tangent = compiled(lambda x: func.jvp(function, (x,), (x,)))(inputs[0])
    except RuntimeError as error:
        # PyTorch cannot compile the tangent of its own layer_norm, which is add_norm's compiled form.
        if ("is_inference" if isinstance(call, AddNorm) else "fastcrop::") not in str(error):
            raise
    else:
        torch.testing.assert_close(tangent, (actual * inputs[0]).sum())
