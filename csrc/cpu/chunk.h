// The recurrence over a short run of steps, for one block of channels held in vector lanes:
//   h = exp(dt A) h + dt x B,   y = sum over states of C h.
#pragma once

#include "functions.h"

namespace fastcrop {

constexpr int kBlock = 16;  // channels: one cache line
constexpr int kChunk = 32;  // steps: a chunk's arrays stay in the first-level cache

using Block = Lanes<kBlock / kLanes>;
using Wide = Lanes<4>;  // the same block at consecutive steps
constexpr int kWideSteps = sizeof(Wide) / sizeof(Block);

// The steps' B and C for one state.
struct Coefficients {
  const float* B;
  const float* C;
  int stride;
};

struct Chunk {
  int steps;  // a multiple of kWideSteps
  Block dt[kChunk], dt_x[kChunk];

  // Calls visit(t, exp(dt[t] A)) for each step in order.
  template <class Visit>
  FASTCROP_INLINE void for_each_decay(const Block& A, Visit visit) const {
    Block rates[kWideSteps], decays[kWideSteps];
    FASTCROP_UNROLL for (Block& rate : rates) rate = A * kLog2E;
    const Wide rate = Wide::load(rates);
    for (int t = 0, end = steps; t < end; t += kWideSteps) {
      exp2(Wide::load(dt + t) * rate).store(decays);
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

struct ChunkGradients {
  Block dy[kChunk];
  Block d_dt[kChunk];    // through the decay only
  Block d_dt_x[kChunk];

  // Walks one state forward from h and back again, adding to every gradient. `adjoint` is the gradient
  // of the state after the chunk, and becomes that of h. dB and dC are left for the caller to total.
  FASTCROP_INLINE void add_state(const Chunk& chunk, Block h, const Block A, Coefficients at, Block& adjoint,
                                 Block& dA, Register* dB, Register* dC) {
    Block decay[kChunk], decayed[kChunk];
    chunk.for_each_decay(A, [&](int t, const Block& a) {
      decay[t] = a;
      decayed[t] = h = a * h;
      h += chunk.dt_x[t] * at.B[t * at.stride];
      dC[t] += (dy[t] * h).fold();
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
