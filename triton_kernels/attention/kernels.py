"""Attention's two kernels, which never write the weights to memory.

A program owns OWN rows of one head, queries or keys, and walks over the other kind STEP at a time.
Nothing is shared between programs, so there are no atomics and results repeat bit for bit.
"""

import triton
import triton.language as tl

from fastcrop.triton_kernels.attention.bias import load_log_prior, store_bias_gradient
from fastcrop.triton_kernels.attention.dropout import kept
from fastcrop.triton_kernels.attention.strided import load_rows, padded, store_rows
from fastcrop.triton_kernels.common import LOG2_E, dot, steps

_RUN_TIME = ["heads", "queries", "keys", "threshold"]


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    # Logits stay in base e: scaling them first would turn a huge finite log-prior into -inf.
    return tl.exp2(x * LOG2_E)


@triton.jit
def _place(blocks: tl.tensor, heads: tl.tensor, queries: tl.tensor) -> tuple:
    """This program's block, its (batch, head) pair, and the number of rows before that head's."""
    index = tl.program_id(0) // blocks
    head = (index // heads).to(tl.int64), (index % heads).to(tl.int64)
    return tl.program_id(0) % blocks, head, index.to(tl.int64) * queries


@triton.jit(do_not_specialize=_RUN_TIME)
def attention_forward(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, bias_ptr: tl.tensor, seed_ptr: tl.tensor,
    out_ptr: tl.tensor, stats_ptr: tl.tensor, layouts: tl.tuple,
    heads: tl.tensor, queries: tl.tensor, keys: tl.tensor, scale: tl.tensor, threshold: tl.tensor,
    gain: tl.tensor,
    SIZE: tl.constexpr, V_SIZE: tl.constexpr, IS_LOG: tl.constexpr, PER_QUERY: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    Q, K, V, Out = (q_ptr, layouts.q), (k_ptr, layouts.k), (v_ptr, layouts.v), (out_ptr, layouts.out)
    Bias = None if bias_ptr is None else (bias_ptr, layouts.bias)
    block, head, first_row = _place(tl.cdiv(queries, OWN), heads, queries)
    rows = block * OWN + tl.arange(0, OWN)
    q = load_rows(Q, head, rows, queries, SIZE)
    seed = None if seed_ptr is None else tl.load(seed_ptr)

    peak = tl.full((OWN,), -float("inf"), tl.float32)
    total = tl.zeros((OWN,), tl.float32)
    out = tl.zeros((OWN, padded(V_SIZE)), tl.float32)
    for step in steps(tl.cdiv(keys, STEP), num_stages=None):
        columns = step * STEP + tl.arange(0, STEP)
        k = load_rows(K, head, columns, keys, SIZE)
        v = load_rows(V, head, columns, keys, V_SIZE)
        log_prior = load_log_prior(
            Bias, head, rows[:, None] if PER_QUERY else None, columns[None, :], queries, keys, IS_LOG
        )
        logits = dot(q, tl.trans(k)) * scale + log_prior

        new_peak = tl.maximum(peak, tl.max(logits, 1))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)  # a row may have had no key yet
        decay = _exp(peak - shift)
        weights = _exp(logits - shift[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        if seed is not None:
            weights = tl.where(kept(seed, threshold, head, rows, step * STEP, STEP), weights, 0.0)
        out = dot(weights.to(v.dtype), v, out * decay[:, None])

    no_key = total == 0
    total = tl.where(no_key, 1.0, total)
    store_rows(Out, head, rows, queries, V_SIZE, out * (gain / total)[:, None])
    stats = stats_ptr + 2 * (first_row + rows)
    tl.store(stats, tl.where(no_key, 0.0, peak), mask=rows < queries)
    tl.store(stats + 1, tl.log(total), mask=rows < queries)


@triton.jit
def _load_queries(
    Q: tl.tuple,
    Out: tl.tuple,
    DOut: tl.tuple,
    stats_ptr: tl.tensor,
    head: tl.tuple,
    rows: tl.tensor,
    queries: tl.tensor,
    SIZE: tl.constexpr,
    V_SIZE: tl.constexpr,
) -> tuple:
    """What backward needs of some queries. `mean` is the weighted mean of the weights' gradients."""
    q = load_rows(Q, head, rows, queries, SIZE)
    d_out = load_rows(DOut, head, rows, queries, V_SIZE)
    mean = tl.sum(load_rows(Out, head, rows, queries, V_SIZE).to(tl.float32) * d_out.to(tl.float32), 1)
    shift = tl.load(stats_ptr + 2 * rows, mask=rows < queries, other=float("inf"))  # padding gets no weight
    log_sum = tl.load(stats_ptr + 2 * rows + 1, mask=rows < queries, other=0.0)
    return q, d_out, shift, log_sum, mean


@triton.jit
def _through_softmax(
    shifted: tl.tensor,
    log_sum: tl.tensor,
    d_weights: tl.tensor,
    mean: tl.tensor,
    keep: tl.tensor,
    gain: tl.tensor,
) -> tuple:
    """The weights that dropout left, without its gain, and the logits' gradient."""
    weights = tl.exp2(shifted * LOG2_E - log_sum * LOG2_E)
    if keep is None:
        return weights, weights * (d_weights - mean)
    else:
        survivors = tl.where(keep, weights, 0.0)
        return survivors, survivors * (d_weights * gain) - weights * mean


@triton.jit(do_not_specialize=_RUN_TIME)
def attention_backward(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, bias_ptr: tl.tensor, seed_ptr: tl.tensor,
    out_ptr: tl.tensor, stats_ptr: tl.tensor, d_out_ptr: tl.tensor, dq_ptr: tl.tensor, dk_ptr: tl.tensor,
    dv_ptr: tl.tensor, d_bias_ptr: tl.tensor, layouts: tl.tuple,
    heads: tl.tensor, queries: tl.tensor, keys: tl.tensor, scale: tl.tensor, threshold: tl.tensor,
    gain: tl.tensor,
    SIZE: tl.constexpr, V_SIZE: tl.constexpr, IS_LOG: tl.constexpr, PER_QUERY: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A head's first programs own queries and make dq; the rest own keys and make dk and dv."""
    Q, K, V, Out = (q_ptr, layouts.q), (k_ptr, layouts.k), (v_ptr, layouts.v), (out_ptr, layouts.out)
    Bias = None if bias_ptr is None else (bias_ptr, layouts.bias)
    DQ, DK, DV = (dq_ptr, layouts.dq), (dk_ptr, layouts.dk), (dv_ptr, layouts.dv)
    DOut = (d_out_ptr, layouts.d_out)
    DBias = None if d_bias_ptr is None else (d_bias_ptr, layouts.d_bias)
    query_blocks = tl.cdiv(queries, OWN)
    block, head, first_row = _place(query_blocks + tl.cdiv(keys, OWN), heads, queries)
    stats_ptr += 2 * first_row
    seed = None if seed_ptr is None else tl.load(seed_ptr)

    if block < query_blocks:
        _query_gradients(
            Q, K, V, Bias, seed, Out, stats_ptr, DOut, DQ, DBias,
            head, block * OWN, queries, keys, scale, threshold, gain,
            SIZE, V_SIZE, IS_LOG, PER_QUERY, OWN, STEP,
        )  # fmt: skip
    else:
        _key_gradients(
            Q, K, V, Bias, seed, Out, stats_ptr, DOut, DK, DV, DBias,
            head, (block - query_blocks) * OWN, queries, keys, scale, threshold, gain,
            SIZE, V_SIZE, IS_LOG, PER_QUERY, OWN, STEP,
        )  # fmt: skip


@triton.jit
def _query_gradients(
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, Bias: tl.tuple, seed: tl.tensor, Out: tl.tuple,
    stats_ptr: tl.tensor, DOut: tl.tuple, DQ: tl.tuple, DBias: tl.tuple, head: tl.tuple, first: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, scale: tl.tensor, threshold: tl.tensor, gain: tl.tensor,
    SIZE: tl.constexpr, V_SIZE: tl.constexpr, IS_LOG: tl.constexpr, PER_QUERY: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    rows = first + tl.arange(0, OWN)
    q, d_out, shift, log_sum, mean = _load_queries(Q, Out, DOut, stats_ptr, head, rows, queries, SIZE, V_SIZE)

    dq = tl.zeros((OWN, padded(SIZE)), tl.float32)
    for step in steps(tl.cdiv(keys, STEP), num_stages=None):
        columns = step * STEP + tl.arange(0, STEP)
        k = load_rows(K, head, columns, keys, SIZE)
        v = load_rows(V, head, columns, keys, V_SIZE)
        log_prior = load_log_prior(
            Bias, head, rows[:, None] if PER_QUERY else None, columns[None, :], queries, keys, IS_LOG
        )
        logits = dot(q, tl.trans(k)) * scale + log_prior
        keep = None if seed is None else kept(seed, threshold, head, rows, step * STEP, STEP)
        _, d_logits = _through_softmax(
            logits - shift[:, None], log_sum[:, None], dot(d_out, tl.trans(v)), mean[:, None], keep, gain
        )
        dq = dot(d_logits.to(k.dtype), k, dq)
        if DBias is not None and PER_QUERY:
            store_bias_gradient(
                DBias, Bias, head, rows[:, None], columns[None, :], queries, keys, d_logits, IS_LOG
            )
    store_rows(DQ, head, rows, queries, SIZE, dq * scale)


@triton.jit
def _key_gradients(
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, Bias: tl.tuple, seed: tl.tensor, Out: tl.tuple,
    stats_ptr: tl.tensor, DOut: tl.tuple, DK: tl.tuple, DV: tl.tuple, DBias: tl.tuple, head: tl.tuple,
    first: tl.tensor, queries: tl.tensor, keys: tl.tensor, scale: tl.tensor, threshold: tl.tensor,
    gain: tl.tensor,
    SIZE: tl.constexpr, V_SIZE: tl.constexpr, IS_LOG: tl.constexpr, PER_QUERY: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles here are (keys, queries), so that the weights enter their products from registers."""
    columns = first + tl.arange(0, OWN)
    k = load_rows(K, head, columns, keys, SIZE)
    v = load_rows(V, head, columns, keys, V_SIZE)
    if not PER_QUERY:
        log_prior = load_log_prior(Bias, head, None, columns[:, None], queries, keys, IS_LOG)

    dk = tl.zeros((OWN, padded(SIZE)), tl.float32)
    dv = tl.zeros((OWN, padded(V_SIZE)), tl.float32)
    d_log_prior = tl.zeros((OWN,), tl.float32)
    for step in steps(tl.cdiv(queries, STEP), num_stages=None):
        rows = step * STEP + tl.arange(0, STEP)
        q, d_out, shift, log_sum, mean = _load_queries(
            Q, Out, DOut, stats_ptr, head, rows, queries, SIZE, V_SIZE
        )
        if PER_QUERY:
            log_prior = load_log_prior(Bias, head, rows[None, :], columns[:, None], queries, keys, IS_LOG)
        logits = dot(k, tl.trans(q)) * scale + log_prior
        keep = None if seed is None else tl.trans(kept(seed, threshold, head, rows, first, OWN))
        weights, d_logits = _through_softmax(
            logits - shift[None, :], log_sum[None, :], dot(v, tl.trans(d_out)), mean[None, :], keep, gain
        )
        dv = dot(weights.to(v.dtype), d_out, dv)
        dk = dot(d_logits.to(k.dtype), q, dk)
        if DBias is not None and not PER_QUERY:
            d_log_prior += tl.sum(d_logits, 1)

    store_rows(DK, head, columns, keys, SIZE, dk * scale)
    store_rows(DV, head, columns, keys, V_SIZE, dv * gain)
    if DBias is not None and not PER_QUERY:
        store_bias_gradient(DBias, Bias, head, None, columns, queries, keys, d_log_prior, IS_LOG)
