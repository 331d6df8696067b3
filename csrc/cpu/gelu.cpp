// A bias and GELU, in one pass over each row.
#include <utility>
#include <vector>

#include "parallel.h"
#include "rows.h"

namespace fastcrop {
namespace {

// Mirrored in fastcrop/ops/gelu/cpu.py.
struct Problem {
  int64_t rows, width, workers;
  const float *x, *bias;
  float* y;
  const float* dy;
  float* dx;
  float* d_bias;  // (workers, width)
};

constexpr int kRecentRows = 128;  // a float sum over all of a large batch's rows would drift

// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, within 7.5e-8.
FASTCROP_INLINE Activation gelu(const Block& z) {
  constexpr float kFar = 13.0f;  // where the density nears the least float
  const Block distance = at_most(abs(z), kFar);
  const Block density = exp2_of_product<Block>(distance * (-0.5f * kLog2E), distance) * 0.398942280f;
  const Block t = Block(1.0f) / (distance * 0.2316419f + 1.0f);
  const Block tail =
      density * t * polynomial(t, {0.319381530f, -0.356563782f, 1.781477937f, -1.821255978f, 1.330274429f});
  const Block below = where_positive(z, Block(1.0f) - tail, tail);
  const Block near = at_least(z, -kFar);  // or a huge z would make much of a negligible tail
  return {near * below, below + at_most(near, kFar) * density};
}

}  // namespace

FASTCROP_EXPORT int gelu_forward(const Problem* problem) {
  return run_workers(problem->workers, [&](int worker) {
    const Problem p = *problem;  // a copy, which no store can alias
    for_each_item(worker, p.workers, p.rows, [&](int64_t row) {
      const int64_t start = row * p.width;
      for_each_block(p.width, [&](auto at) {
        at.store(p.y + start, gelu(at.load(p.x + start) + at.load(p.bias)).value);
      });
    });
  });
}

FASTCROP_EXPORT int gelu_backward(const Problem* problem) {
  return run_workers(problem->workers, [&](int worker) {
    const Problem p = *problem;
    std::vector<float> recent(p.width + kBlock);
    std::vector<double> d_bias(p.width);
    for_each_item(worker, p.workers, p.rows, [&](int64_t row) {
      const int64_t start = row * p.width;
      for_each_block(p.width, [&](auto at) {
        const Block dx = at.load(p.dy + start) * gelu(at.load(p.x + start) + at.load(p.bias)).slope;
        at.store(p.dx + start, dx);
        add_to_padded(recent.data(), at, dx);
      });
      if ((row + 1) % kRecentRows) return;
      for (int64_t i = 0; i < p.width; ++i) d_bias[i] += std::exchange(recent[i], 0.0f);
    });
    for (int64_t i = 0; i < p.width; ++i) p.d_bias[worker * p.width + i] = d_bias[i] + recent[i];
  });
}

}  // namespace fastcrop
