// LayerNorm or RMSNorm of each row, with the residual sum before it and the gate after it.
#include <algorithm>
#include <vector>

#include "parallel.h"
#include "rows.h"

namespace fastcrop {
namespace {

// Mirrored in fastcrop/ops/norm/cpu.py. What a call does without is null.
struct Problem {
  int64_t rows, width, rows_per_sample, gate_pitch, rms, silu, workers;
  double eps;
  const float *x, *residual, *scale, *weight, *bias, *gate;
  float *sum, *y;
  const float *dy, *d_sum;
  float *dx, *d_residual, *d_gate;
  float* d_parameters;  // (workers, 2, width): the weight's and the bias's
};

constexpr int kMostRows = 16;

// Rows that go through each stage together. A stage ends in a long chain of dependent operations, which
// the processor can overlap only with those of other rows.
struct Band {
  const Problem& p;
  int64_t first;
  int count;
  float mean[kMostRows], inverse_deviation[kMostRows];

  // Calls visit(the row's place in the band, its offset in a dense tensor).
  template <class Visit>
  FASTCROP_INLINE void for_each_row(Visit visit) const {
    for (int i = 0; i < count; ++i) visit(i, (first + i) * p.width);
  }

  template <class Term>
  FASTCROP_INLINE void average(float* means, Term term) const {
    const float share = 1.0f / p.width;
    for_each_row([&](int i, int64_t start) {
      Block sum = 0.0f;
      for_each_block(p.width, [&](auto at) { sum += term(i, start, at); });
      means[i] = total(sum.fold()) * share;
    });
  }

  FASTCROP_INLINE void measure(const float* x) {
    if (!p.rms) average(mean, [&](int, int64_t start, auto at) { return at.load(x + start); });
    average(inverse_deviation, [&](int i, int64_t start, auto at) {
      const Block centred = at.live(at.load(x + start) - mean[i]);
      return centred * centred;
    });
    for (int i = 0; i < count; ++i)
      inverse_deviation[i] = 1.0f / std::sqrt(inverse_deviation[i] + float(p.eps));
  }

  FASTCROP_INLINE Block standardise(int i, const Block& x) const {
    return (x - mean[i]) * inverse_deviation[i];
  }

  FASTCROP_INLINE float scale(int i) const {
    return p.scale ? p.scale[(first + i) / p.rows_per_sample] : 1.0f;
  }
};

template <class At>
FASTCROP_INLINE Block affine(const Problem& p, At at, Block x) {
  if (p.weight) x = x * at.load(p.weight);
  return p.bias ? x + at.load(p.bias) : x;
}

template <class At>
FASTCROP_INLINE Activation gate(const Problem& p, int64_t row, At at) {
  const Block z = at.load(p.gate + row * p.gate_pitch);
  return p.silu ? silu(z) : Activation{z, 1.0f};
}

FASTCROP_INLINE void forward(const Problem& p, Band& band) {
  if (p.sum) {
    band.for_each_row([&](int i, int64_t start) {
      const float scale = band.scale(i);
      for_each_block(p.width, [&](auto at) {
        const Block branch = at.load(p.x + start) * scale;
        at.store(p.sum + start, p.residual ? branch + at.load(p.residual + start) : branch);
      });
    });
  }
  if (!p.y) return;
  const float* x = p.sum ? p.sum : p.x;
  band.measure(x);
  band.for_each_row([&](int i, int64_t start) {
    for_each_block(p.width, [&](auto at) {
      const Block y = affine(p, at, band.standardise(i, at.load(x + start)));
      at.store(p.y + start, p.gate ? y * gate(p, band.first + i, at).value : y);
    });
  });
}

// Here `x` is what forward normalised: the sum, if it made one.
FASTCROP_INLINE void backward(const Problem& p, Band& band, float* d_weight, float* d_bias) {
  band.measure(p.x);
  float mean[kMostRows] = {}, along_x[kMostRows];
  band.average(along_x, [&](int i, int64_t start, auto at) {
    const Block standard = band.standardise(i, at.load(p.x + start));
    Block g = at.load(p.dy + start);
    if (p.gate) {
      const Activation z = gate(p, band.first + i, at);
      at.store(p.d_gate + start, g * affine(p, at, standard) * z.slope);
      g = g * z.value;
    }
    add_to_padded(d_weight, at, g * standard);
    add_to_padded(d_bias, at, g);
    if (p.weight) g = g * at.load(p.weight);
    at.store(p.dx + start, g);
    return g * standard;
  });
  if (!p.rms) band.average(mean, [&](int, int64_t start, auto at) { return at.load(p.dx + start); });
  band.for_each_row([&](int i, int64_t start) {
    const float scale = band.scale(i);
    for_each_block(p.width, [&](auto at) {
      Block g = at.load(p.dx + start) - band.standardise(i, at.load(p.x + start)) * along_x[i] - mean[i];
      g = g * band.inverse_deviation[i];
      if (p.d_sum) g += at.load(p.d_sum + start);
      if (p.d_residual) at.store(p.d_residual + start, g);
      at.store(p.dx + start, g * scale);
    });
  });
}

template <class Visit>
FASTCROP_INLINE void for_each_band(const Problem& p, int worker, Visit visit) {
  const int64_t rows = std::clamp<int64_t>(1024 / p.width, 1, kMostRows);  // that stay in the first cache
  for_each_item(worker, p.workers, ceil_div(p.rows, rows), [&](int64_t index) {
    Band band{p, index * rows, int(std::min(rows, p.rows - index * rows)), {}, {}};
    visit(band);
  });
}

}  // namespace

FASTCROP_EXPORT int norm_forward(const Problem* problem) {
  return run_workers(problem->workers, [&](int worker) {
    const Problem p = *problem;  // a copy, which no store can alias
    for_each_band(p, worker, [&](Band& band) { forward(p, band); });
  });
}

FASTCROP_EXPORT int norm_backward(const Problem* problem) {
  return run_workers(problem->workers, [&](int worker) {
    const Problem p = *problem;
    std::vector<float> d_weight(p.width + kBlock), d_bias(d_weight);
    for_each_band(p, worker, [&](Band& band) { backward(p, band, d_weight.data(), d_bias.data()); });
    std::copy_n(d_weight.data(), p.width, p.d_parameters + 2 * worker * p.width);
    std::copy_n(d_bias.data(), p.width, p.d_parameters + (2 * worker + 1) * p.width);
  });
}

}  // namespace fastcrop
