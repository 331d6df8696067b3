// The recurrence over a short run of steps, for one block of channels held in vector lanes:
//   h = exp(dt A) h + dt x B,   y = sum over states of C h.
#pragma once

#include "functions.h"

namespace fastcrop {

constexpr int kBlock = 16;  // channels: one cache line

constexpr int64_t ceil_div(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }
constexpr int64_t round_up(int64_t n, int64_t unit) { return ceil_div(n, unit) * unit; }

using Block = Lanes<kBlock / kLanes>;
using Wide = Lanes<4>;  // the same block at consecutive steps
constexpr int kWideSteps = sizeof(Wide) / sizeof(Block);

// The steps' B and C for one state.
struct Coefficients {
  const float* B;
  const float* C;
  int stride;
};

// kMayGrow allows dt A > 0, at the price of one more instruction a step.
template <int kChunk, bool kMayGrow>
struct Chunk {
  int steps;  // a multiple of kWideSteps
  Block dt[kChunk], dt_x[kChunk];

  // Applies softplus to dt, calling meanwhile(t) for each step. Without kWithSlope, `slope` is scratch.
  template <bool kWithSlope, class Meanwhile>
  FASTCROP_INLINE void apply_softplus(Block* slope, Meanwhile meanwhile) {
    const int end = steps;
    for (int t = 0; t < end; t += kWideSteps) {
      FASTCROP_UNROLL for (int i = 0; i < kWideSteps; ++i) meanwhile(t + i);
      exp_of_minus_abs(Wide::load(dt + t)).store(slope + t);
    }
    // In one loop the dependency chain would be too long for the processor to overlap iterations.
    for (int t = 0; t < end; t += kWideSteps) {
      const Wide z = Wide::load(dt + t), e = Wide::load(slope + t);
      softplus(z, e).store(dt + t);
      if (kWithSlope) sigmoid(z, e).store(slope + t);
    }
  }

  // Calls visit(t, exp(dt[t] A)) for each step in order.
  template <class Visit>
  FASTCROP_INLINE void for_each_decay(const Block& A, Visit visit) const {
    Block rates[kWideSteps], decays[kWideSteps];
    FASTCROP_UNROLL for (Block& rate : rates) rate = A * kLog2E;
    const Wide rate = Wide::load(rates);
    for (int t = 0, end = steps; t < end; t += kWideSteps) {
      const Wide exponent = Wide::load(dt + t) * rate;
      exp2(kMayGrow ? at_most(exponent, 128.0f) : exponent).store(decays);
      FASTCROP_UNROLL for (int i = 0; i < kWideSteps; ++i) visit(t + i, decays[i]);
    }
  }

  // Returns the state after the chunk, adding its share of the output to y unless that is null.
  FASTCROP_INLINE Block advance(Block h, const Block& A, Coefficients at, Block* y) const {
    for_each_decay(A, [&](int t, const Block& decay) {
      h = decay * h + dt_x[t] * at.B[t * at.stride];
      if (y) y[t] += h * at.C[t * at.stride];
    });
    return h;
  }
};

template <int kChunk>
struct ChunkGradients {
  Block dy[kChunk];
  Block d_dt[kChunk];    // through the decay only
  Block d_dt_x[kChunk];

  explicit ChunkGradients(int steps) {
    for (int t = 0; t < steps; ++t) d_dt[t] = d_dt_x[t] = 0.0f;
  }

  // Walks one state forward from h and back again, adding to every gradient. `adjoint` is the gradient
  // of the state after the chunk, and becomes that of h. dB and dC are left for the caller to total.
  // The output is added to y unless that is null.
  template <bool kMayGrow>
  FASTCROP_INLINE void add_state(const Chunk<kChunk, kMayGrow>& chunk, Block h, const Block A, Coefficients at, Block& adjoint,
                                 Block& dA, Register* dB, Register* dC, Block* y) {
    Block decay[kChunk], decayed[kChunk];
    chunk.for_each_decay(A, [&](int t, const Block& a) {
      decay[t] = a;
      decayed[t] = h = a * h;
      h += chunk.dt_x[t] * at.B[t * at.stride];
      dC[t] += (dy[t] * h).fold();
      if (y) y[t] += h * at.C[t * at.stride];
    });
    Block g = adjoint, dA_here = 0.0f;
    for (int t = chunk.steps - 1; t >= 0; --t) {
      g += dy[t] * at.C[t * at.stride];
      const Block d_exponent = g * decayed[t];
      dA_here += d_exponent * chunk.dt[t];
      d_dt[t] += d_exponent * A;
      d_dt_x[t] += g * at.B[t * at.stride];
      dB[t] += (g * chunk.dt_x[t]).fold();
      g = g * decay[t];
    }
    adjoint = g;
    dA += dA_here;
  }
};

}  // namespace fastcrop
