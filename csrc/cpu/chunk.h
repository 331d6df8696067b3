// The recurrence over a short run of steps, for one block of channels held in vector lanes:
//   h = exp(dt A) h + dt x B,   y = sum over states of C h.
#pragma once

#include <cmath>

#include "functions.h"

namespace fastcrop {

constexpr int kBlock = 16;  // channels: one cache line

constexpr int64_t ceil_div(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }
constexpr int64_t round_up(int64_t n, int64_t unit) { return ceil_div(n, unit) * unit; }

// A is kept finite, as infinity times a step or a decay of zero would be NaN. This one forgets the state
// over any step above 1e-18, yet is small enough that the least decay, 2^-125, cancels it in a gradient.
constexpr float kLeastA = -1e20f;

using Block = Lanes<kBlock / kLanes>;
using Wide = Lanes<4>;  // the same block at consecutive steps
constexpr int kWideSteps = sizeof(Wide) / sizeof(Block);

FASTCROP_INLINE Wide repeated(const Block& block) {
  Wide wide;
  FASTCROP_UNROLL for (int i = 0; i < 4; ++i) wide.part[i] = block.part[i % (kBlock / kLanes)];
  return wide;
}

// The steps' B and C for one state.
struct Coefficients {
  const float* B;
  const float* C;
  int stride;
};

// For an array of a chunk's blocks. Loads wait for earlier stores whose addresses agree modulo 4 KB, so
// arrays that are walked together must not be a multiple of that apart.
constexpr int skewed(int steps) { return steps + 5; }

template <int kChunk>
struct Chunk {
  int steps;  // a multiple of kWideSteps
  Block dt[skewed(kChunk)], dt_x[skewed(kChunk)];
  Block longest;  // the largest |dt|

  // Makes dt softplus(dt + bias) in two passes, which call first(t) and second(t) for each step. Without
  // kWithSlope, `slope` is scratch.
  template <bool kWithSlope, class First, class Second>
  FASTCROP_INLINE void apply_softplus(const Block& bias, Block* slope, First first, Second second) {
    const int end = steps;
    const Wide wide_bias = repeated(bias);
    for (int t = 0; t < end; t += kWideSteps) {
      FASTCROP_UNROLL for (int i = 0; i < kWideSteps; ++i) first(t + i);
      exp_of_minus_abs(Wide::load(dt + t) + wide_bias).store(slope + t);
    }
    // In one loop the dependency chain would be too long for the processor to overlap iterations.
    for (int t = 0; t < end; t += kWideSteps) {
      FASTCROP_UNROLL for (int i = 0; i < kWideSteps; ++i) second(t + i);
      const Wide z = Wide::load(dt + t) + wide_bias, e = Wide::load(slope + t);
      softplus(z, e).store(dt + t);
      if (kWithSlope) sigmoid(z, e).store(slope + t);
    }
  }

  // To be called once dt is final. Meanwhile calls visit(t, dt[t]) for each step.
  template <class Visit>
  FASTCROP_INLINE void find_longest(Visit visit) {
    Block most = 0.0f;
    for (int t = 0, end = steps; t < end; ++t) {
      const Block step = dt[t];
      most = at_least(most, abs(step));
      visit(t, step);
    }
    longest = most;
  }

  // Calls visit(t, exp(dt[t] A)) for each step in order.
  template <class Visit>
  FASTCROP_INLINE void for_each_decay(const Block& A, Visit visit) const {
    const Block* factors = dt;
    Block scale = A * kLog2E, clamped[kChunk];
    // Few chunks have an exponent out of range, and the others need not pay for clamping.
    if (total(at_least(longest * abs(scale) + kLeastExponent, 0.0f).fold()) != 0) {
      for (int t = 0; t < steps; ++t) {
        const Block exponent = at_most(at_least(dt[t] * scale, kLeastExponent), kMostExponent);
        clamped[t] = where_positive(abs(exponent) + 1.0f, exponent, NAN);  // exp2 would misread a payload
      }
      factors = clamped, scale = 1.0f;
    }
    Block decays[kWideSteps];
    const Wide wide_scale = repeated(scale);
    for (int t = 0, end = steps; t < end; t += kWideSteps) {
      exp2_of_product(Wide::load(factors + t), wide_scale).store(decays);
      FASTCROP_UNROLL for (int i = 0; i < kWideSteps; ++i) visit(t + i, decays[i]);
    }
  }

  // The state after step t.
  FASTCROP_INLINE Block step(int t, const Block& h, const Block& decay, Coefficients at) const {
    const Block decayed = decay * h;  // first, so that GCC fuses the product that the next step waits for
    return decayed + dt_x[t] * at.B[t * at.stride];
  }

  // Returns the state after the chunk, adding its share of the output to y unless that is null.
  FASTCROP_INLINE Block advance(Block h, const Block& A, Coefficients at, Block* y) const {
    for_each_decay(A, [&](int t, const Block& decay) {
      h = step(t, h, decay, at);
      if (y) y[t] += h * at.C[t * at.stride];
    });
    return h;
  }
};

template <int kChunk>
struct ChunkGradients {
  Block dy[skewed(kChunk)];
  Block d_dt[skewed(kChunk)];  // through the decay only
  Block d_dt_x[skewed(kChunk)];

  explicit ChunkGradients(int steps) {
    for (int t = 0; t < steps; ++t) d_dt[t] = d_dt_x[t] = 0.0f;
  }

  // Walks one state forward from h and back again, adding to every gradient. `adjoint` is the gradient
  // of the state after the chunk, and becomes that of h. dB and dC are left for the caller to total.
  // The output is added to y unless that is null.
  FASTCROP_INLINE void add_state(const Chunk<kChunk>& chunk, Block h, const Block A, Coefficients at,
                                 Block& adjoint, Block& dA, Register* dB, Register* dC, Block* y) {
    Block decay[skewed(kChunk)], before[skewed(kChunk)];
    chunk.for_each_decay(A, [&](int t, const Block& a) {
      decay[t] = a;
      before[t] = h;
      h = chunk.step(t, h, a, at);
      dC[t] = add_folded_product(dC[t], dy[t], h);
      if (y) y[t] += h * at.C[t * at.stride];
    });
    Block g = adjoint, dA_here = 0.0f;
    for (int t = chunk.steps - 1; t >= 0; --t) {
      g += dy[t] * at.C[t * at.stride];
      const Block d_before = g * decay[t], d_exponent = d_before * before[t];
      dA_here += d_exponent * chunk.dt[t];
      d_dt[t] += d_exponent * A;
      d_dt_x[t] += g * at.B[t * at.stride];
      dB[t] = add_folded_product(dB[t], g, chunk.dt_x[t]);
      g = d_before;
    }
    adjoint = g;
    dA += dA_here;
  }
};

}  // namespace fastcrop
