// The scan's elementary functions as minimax polynomials, with relative errors near 2e-7.
// Unlike libm's, they vectorise, and keep their speed on strong decays.
#pragma once

#include "lanes.h"

namespace fastcrop {

constexpr float kLog2E = 1.44269504f;

template <class V, int N>
FASTCROP_INLINE V polynomial(const V& x, const float (&coefficients)[N]) {
  V sum = coefficients[N - 1];
  FASTCROP_UNROLL for (int i = N - 2; i >= 0; --i) sum = sum * x + coefficients[i];
  return sum;
}

// 2^x for x <= 0: exactly 1 at 0, and exactly 0 below the normal range.
template <class V>
FASTCROP_INLINE V exp2(V x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // the sum's low bits are round(x) + the exponent bias
  x = at_least(x, -127.0f);
  const V rounded = x + kRounder;
  const V fraction = x - (rounded - kRounder);
  const V power = polynomial(
      fraction, {1.0f, 0.693147144f, 0.240223513f, 0.0555050021f, 0.00966624557f, 0.00133335387f});
  return power * low_bits_as_exponent(rounded);
}

template <class V>
struct Softplus {
  V value, slope;
};

// max(z, 0) + log1p(exp(-|z|)), which neither overflows nor loses a tiny step.
template <class V>
FASTCROP_INLINE Softplus<V> softplus(const V& z) {
  const V e = exp2(abs(z) * -kLog2E);
  const V log1p_over_e = polynomial(e, {0.999999806f, -0.499974053f, 0.332754791f, -0.244954596f,
                                        0.177452329f, -0.107681594f, 0.0440895475f, -0.00853918483f});
  return {at_least(z, 0.0f) + e * log1p_over_e, where_positive(z, 1.0f, e) / (e + 1.0f)};
}

}  // namespace fastcrop
