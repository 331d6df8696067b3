"""The Triton backend of `assign`: shortest augmenting paths (Jonker and Volgenant, 1987).

One program solves one problem, with a query in each lane and all of its state in registers. Targets join
one at a time. Each finds, by Dijkstra's search, the cheapest chain in which it takes a query, that
query's target takes another, and so on. The queries' prices keep every link's length non-negative.

A chain ends at a free query or, once there is none, by turning a target away. A target that was turned
away is never worth taking back, so nothing is stored for each target and their number is unlimited.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastcrop.triton_kernels.choice import tunable
from fastcrop.triton_kernels.common import steps

NOBODY = tl.constexpr(-1)
FAR = tl.constexpr(float("inf"))
MAX_QUERIES = 2048  # more would not fit in a program's registers


@triton.jit
def _pick(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, values, 0))


@triton.jit
def _first_lane(holds: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(holds, lane, lane.shape[0]))


@triton.jit
def _admit(
    target: tl.tensor,
    costs: tl.tensor,
    Q: tl.tensor,
    full: tl.tensor,
    owner: tl.tensor,
    paid: tl.tensor,
    price: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each query's target, that pair's cost, and the query's price, once `target` has joined."""
    lane = tl.arange(0, owner.shape[0])
    real = lane < Q
    surplus = paid - price  # the dual variable of the query's target
    refusal = tl.where(full, tl.max(tl.where(real, surplus, -FAR)), FAR)
    ending = tl.where(owner == NOBODY, 0, refusal - surplus)  # what stopping here adds to a chain

    # The best chain to each query so far: its length, its last target, that pair's cost, the query before.
    offer = tl.load(costs + target.to(tl.int64) * Q, real, other=FAR).to(tl.float64)
    distance, taker, previous = offer - price, tl.zeros_like(lane) + target, tl.zeros_like(lane) + NOBODY
    unseen = real
    nearest, shortest = tl.min(distance), tl.minimum(tl.min(distance + ending), refusal)
    while nearest < shortest:  # each trip sees another query, so there are at most Q
        query = _first_lane(unseen & (distance == nearest), lane)
        here = lane == query
        unseen &= ~here
        evicted = _pick(owner, here)
        cost = tl.load(costs + evicted.to(tl.int64) * Q, real, other=FAR).to(tl.float64)
        through = (nearest - _pick(surplus, here)) + (cost - price)
        better = unseen & (through < distance)
        distance, offer = tl.where(better, through, distance), tl.where(better, cost, offer)
        taker, previous = tl.where(better, evicted, taker), tl.where(better, query, previous)
        nearest = tl.min(tl.where(unseen, distance, FAR))
        shortest = tl.minimum(tl.min(distance + ending), refusal)

    query = tl.where(shortest < refusal, _first_lane(distance + ending == shortest, lane), NOBODY)
    while query != NOBODY:  # each query leads to one that was seen before it
        here = lane == query
        owner, paid = tl.where(here, taker, owner), tl.where(here, offer, paid)
        query = _pick(previous, here)
    return owner, paid, price + tl.minimum(distance - shortest, 0)


@triton.jit(do_not_specialize=["Q", "T"], do_not_specialize_on_alignment=["valid_ptr"])
def assign_targets(
    cost_ptr: tl.tensor,
    valid_ptr: tl.tensor,
    matches_ptr: tl.tensor,
    Q: tl.tensor,
    T: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    problem, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    costs = cost_ptr + problem * T * Q + lane
    # Sums are in float64, as SciPy's are: one huge cost must not round the differences of the rest away.
    owner, paid = tl.full((LANES,), NOBODY, tl.int32), tl.zeros((LANES,), tl.float64)
    price, admitted = paid, tl.zeros((), tl.int32)
    for target in steps(T):
        if tl.load(valid_ptr + problem * T + target):
            owner, paid, price = _admit(target, costs, Q, admitted >= Q, owner, paid, price)
            admitted += 1
    tl.store(matches_ptr + problem * Q + lane, owner, (lane < Q) & (owner != NOBODY))


@tunable
def choose_warps(lanes: int) -> list[int]:
    """As few as hold the lanes in registers: one warp reduces by shuffles alone."""
    fewest = max(lanes // 256, 1)
    return [fewest, *(warps for warps in (2, 4) if warps > fewest)]


def forward(cost: Tensor, valid: Tensor, matches: Tensor) -> None:
    problems, Q, T = cost.shape
    if Q > MAX_QUERIES:
        raise NotImplementedError(f"the Triton kernel takes up to {MAX_QUERIES} queries, got {Q}")
    lanes = max(32, triton.next_power_of_2(Q))
    assign_targets[(problems,)](
        cost.mT.contiguous(), valid.contiguous(), matches, Q, T, LANES=lanes, num_warps=choose_warps(lanes)
    )
