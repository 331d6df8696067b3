// LayerNorm or RMSNorm of each row, with the residual sum before it and the gate after it.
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
  float* d_parameters;  // (workers, 2, width): the weight's and the bias's, zeroed
};

struct Moments {
  float mean, inverse_deviation;

  FASTCROP_INLINE Block standardise(const Block& x) const { return (x - mean) * inverse_deviation; }
};

template <class Term>
FASTCROP_INLINE float mean_of(int64_t width, Term term) {
  Block sum = 0.0f;
  for_each_block(width, [&](auto at) { sum += term(at); });
  return total(sum.fold()) / width;
}

FASTCROP_INLINE Moments moments(const Problem& p, const float* x) {
  const float mean = p.rms ? 0.0f : mean_of(p.width, [&](auto at) { return at.load(x); });
  const float variance = mean_of(p.width, [&](auto at) {
    const Block centred = at.live(at.load(x) - mean);
    return centred * centred;
  });
  return {mean, 1.0f / std::sqrt(variance + float(p.eps))};
}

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

float scale_of(const Problem& p, int64_t row) { return p.scale ? p.scale[row / p.rows_per_sample] : 1.0f; }

void forward(const Problem& p, int64_t row) {
  const int64_t start = row * p.width;
  const float* x = p.x + start;
  if (p.sum) {
    const float scale = scale_of(p, row);
    for_each_block(p.width, [&](auto at) {
      const Block branch = at.load(x) * scale;
      at.store(p.sum + start, p.residual ? branch + at.load(p.residual + start) : branch);
    });
    x = p.sum + start;
  }
  if (!p.y) return;
  const Moments m = moments(p, x);
  for_each_block(p.width, [&](auto at) {
    const Block y = affine(p, at, m.standardise(at.load(x)));
    at.store(p.y + start, p.gate ? y * gate(p, row, at).value : y);
  });
}

// Here `x` is what forward normalised: the sum, if it made one.
void backward(const Problem& p, int64_t row, float* d_weight, float* d_bias) {
  const int64_t start = row * p.width;
  const float* x = p.x + start;
  float* dx = p.dx + start;
  const Moments m = moments(p, x);
  Block sum = 0.0f, sum_along_x = 0.0f;
  for_each_block(p.width, [&](auto at) {
    const Block standard = m.standardise(at.load(x));
    Block g = at.load(p.dy + start);
    if (p.gate) {
      const Activation z = gate(p, row, at);
      at.store(p.d_gate + start, g * affine(p, at, standard) * z.slope);
      g = g * z.value;
    }
    add_to(d_weight, at, g * standard);
    add_to(d_bias, at, g);
    if (p.weight) g = g * at.load(p.weight);
    sum += g, sum_along_x += g * standard;
    at.store(dx, g);
  });
  const float mean = p.rms ? 0.0f : total(sum.fold()) / p.width;
  const float along_x = total(sum_along_x.fold()) / p.width, scale = scale_of(p, row);
  for_each_block(p.width, [&](auto at) {
    Block g = (at.load(dx) - m.standardise(at.load(x)) * along_x - mean) * m.inverse_deviation;
    if (p.d_sum) g += at.load(p.d_sum + start);
    if (p.d_residual) at.store(p.d_residual + start, g);
    at.store(dx, g * scale);
  });
}

}  // namespace

FASTCROP_EXPORT int norm_forward(const Problem* problem) {
  return run_workers(problem->workers, [&](int worker) {
    const Problem p = *problem;  // a copy, which no store can alias
    for_each_item(worker, p.workers, p.rows, [&](int64_t row) { forward(p, row); });
  });
}

FASTCROP_EXPORT int norm_backward(const Problem* problem) {
  return run_workers(problem->workers, [&](int worker) {
    const Problem p = *problem;
    float* d_weight = p.d_parameters + 2 * worker * p.width;
    for_each_item(worker, p.workers, p.rows,
                  [&](int64_t row) { backward(p, row, d_weight, d_weight + p.width); });
  });
}

}  // namespace fastcrop
