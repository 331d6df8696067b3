import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from fastcrop.ops.assignment import UNMATCHED, assign
from fastcrop.ops.assignment.operator import NOT_FINITE_COST

both_backends = pytest.mark.parametrize(
    "backend", ["reference", pytest.param("triton", marks=pytest.mark.triton)]
)

COSTS = {
    "smooth": torch.randn,
    "ties": lambda *shape: torch.randint(3, shape).float(),
    "equal": torch.ones,
    "long chains": lambda *shape: torch.rand(*shape[:-1], 1) * torch.rand(*shape[:-2], 1, shape[-1]),
    "not finite": lambda *shape: (
        torch.rand(shape) + torch.tensor([0, 0, 0, math.nan, math.inf, -math.inf])[torch.randint(6, shape)]
    ),
}


def assert_optimal(cost, valid, backend, device):
    matches = assign(cost.to(device), valid.to(device), backend=backend).cpu()
    assert matches.shape == cost.shape[:-1]
    cost = cost.double().nan_to_num(*[NOT_FINITE_COST] * 3)
    for problem, real, answer in zip(cost, valid, matches, strict=True):
        queries = (answer != UNMATCHED).nonzero()[:, 0]
        targets = answer[queries]
        assert real[targets].all()
        assert len(set(targets.tolist())) == len(targets) == min(len(answer), real.sum())
        best = problem[:, real][linear_sum_assignment(problem[:, real])].sum()
        assert abs(problem[queries, targets].sum() - best) < 1e-7


@both_backends
@pytest.mark.parametrize("kind", COSTS)
@settings(max_examples=6)
@given(queries=st.integers(1, 7), targets=st.integers(1, 10), seed=st.integers(0, 999))
def test_total_cost_is_scipys(backend, device, kind, queries, targets, seed):
    torch.manual_seed(seed)
    assert_optimal(COSTS[kind](1, queries, targets), torch.rand(1, targets) < 0.85, backend, device)


@both_backends
@pytest.mark.parametrize(("queries", "targets"), [(90, 12), (4, 40)])
def test_many_queries_or_many_targets(backend, device, queries, targets):
    cost = torch.randn(1, targets, queries).mT.bfloat16()
    assert_optimal(cost, torch.ones(1, targets, dtype=torch.bool), backend, device)


@both_backends
def test_padding_is_skipped_and_shared_by_the_layers(backend, device):
    cost = torch.tensor([[0.0, 1.0, 5.0], [0.0, 9.0, 3.0]], device=device).expand(2, 3, 2, 3)
    valid = torch.tensor([[True, True, True], [False, False, True], [False, False, False]], device=device)
    expected = [[1, 0], [UNMATCHED, 2], [UNMATCHED, UNMATCHED]]
    assert assign(cost, valid, backend=backend).tolist() == [expected] * 2


@pytest.mark.triton
@pytest.mark.parametrize("backend", ["triton"])
def test_triton_declines_more_queries_than_its_registers_hold(backend, device):
    cost = torch.zeros(2049, 1, device=device)
    with pytest.raises(NotImplementedError, match="2048 queries"):
        assign(cost, cost[0] == 0, backend=backend)


@pytest.mark.parametrize("shape", [(2, 3, 0), (2, 0, 3), (0, 2, 3)])
def test_empty_problems(shape):
    matches = assign(torch.zeros(shape), torch.ones(shape[-1], dtype=torch.bool))
    assert torch.equal(matches, torch.full(shape[:-1], UNMATCHED))


@pytest.mark.parametrize("forced", ["cpu", "cuda"])
def test_runs_in_a_process_that_forces_a_compiled_backend(monkeypatch, forced):
    monkeypatch.setenv("FASTCROP_BACKEND", forced)
    assert assign(torch.eye(2), torch.tensor([True, True])).tolist() == [1, 0]


def test_is_a_well_formed_operator_that_traces():
    cost, valid = torch.randn(2, 3, 4, 5), torch.rand(3, 5) < 0.7
    torch.library.opcheck(torch.ops.fastcrop.assign.default, (cost, valid.expand(2, 3, 5), None))
    traced = torch.compile(assign, fullgraph=True, backend="eager")
    assert torch.equal(traced(cost.requires_grad_(), valid), assign(cost, valid))


@pytest.mark.parametrize(
    ("cost", "valid", "message"),
    [
        (torch.zeros(3), torch.ones(3).bool(), "cost must have shape"),
        (torch.zeros(2, 3), torch.ones(3), "valid must be a bool tensor"),
        (torch.zeros(2, 3), [True] * 3, "valid must be a bool tensor"),
        (torch.zeros(2, 3), torch.ones(2).bool(), r"valid must broadcast to \(3,\)"),
        (torch.zeros(2, 3), torch.ones(2, 3).bool(), "valid must broadcast"),
    ],
)
def test_bad_argument_is_named(cost, valid, message):
    with pytest.raises((TypeError, ValueError), match=message):
        assign(cost, valid)


@pytest.mark.gpu
@pytest.mark.triton
@pytest.mark.parametrize("kind", COSTS)
@pytest.mark.parametrize(("queries", "targets"), [(90, 37), (90, 93), (90, 3000), (900, 100), (2048, 9)])
def test_training_sizes_on_a_gpu(kind, queries, targets):
    assert_optimal(COSTS[kind](12, queries, targets), torch.rand(12, targets) < 0.99, "triton", "cuda")


@pytest.mark.gpu
@pytest.mark.triton
@pytest.mark.parametrize("queries", [90, 900], ids=["one warp", "four warps"])
def test_ties_break_the_same_way_every_time(queries):
    cost, valid = COSTS["ties"](300, queries, 93).cuda(), torch.ones(93, dtype=torch.bool, device="cuda")
    matches = torch.stack([assign(cost, valid, backend="triton") for _ in range(100)])
    assert (matches == matches[0]).all()


@pytest.mark.gpu
@pytest.mark.triton
def test_a_cuda_graph_replays_it_on_new_costs():
    cost, valid = torch.randn(6, 4, 90, 37, device="cuda"), torch.rand(4, 37, device="cuda") < 0.5
    assign(cost, valid)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        matches = assign(cost, valid)
    cost.normal_()
    graph.replay()
    assert torch.equal(matches, assign(cost, valid, backend="reference"))


def test_under_vmap_and_differentiation():
    cost, valid = torch.rand(3, 4, 4), torch.ones(4, dtype=torch.bool)
    matches = assign(cost, valid)

    def total(cost):
        return cost.gather(1, assign(cost, valid)[:, None]).sum()

    chosen = torch.nn.functional.one_hot(matches, 4).float()
    assert torch.equal(torch.func.vmap(torch.func.grad(total))(cost), chosen)
    assert torch.equal(torch.func.jacfwd(total)(cost[0]), chosen[0])
