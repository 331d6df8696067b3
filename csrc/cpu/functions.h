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

constexpr float kLeastExponent = -125.0f, kMostExponent = 128.0f;
constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

template <class V>
FASTCROP_INLINE V exp2_of_fraction(const V& x) {
  return polynomial(x, {1.0f, 0.693147144f, 0.240223513f, 0.0555050021f, 0.00966624557f, 0.00133335387f});
}

// 2^(x y), for a product between those two: exactly 1 at 0. Fused, the product is never rounded.
template <class V>
FASTCROP_INLINE V exp2_of_product(const V& x, const V& y) {
  const V rounded = x * y + kRounder;
  return add_low_bits_to_exponent(exp2_of_fraction<V>(x * y + (kRounder - rounded)), rounded);
}

// exp(x) for x up to 88, which is exactly 0 from -88 down, and keeps any NaN.
template <class V>
FASTCROP_INLINE V exp_or_zero(const V& x) {
  constexpr float kBiasedRounder = kRounder + 127;
  const V clamped = at_least(x, -88.0f), rounded = clamped * kLog2E + kBiasedRounder;
  return exp2_of_fraction<V>(clamped * kLog2E + (kBiasedRounder - rounded)) *
         add_low_bits_to_exponent(V(0.0f), rounded);
}

template <class V>
FASTCROP_INLINE V exp_of_minus_abs(const V& x) {
  return exp2_of_product<V>(at_most(abs(x), -kLeastExponent / kLog2E), -kLog2E);
}

// max(z, 0) + log1p(e), for e = exp(-|z|): this form neither overflows nor loses a tiny step.
template <class V>
FASTCROP_INLINE V softplus(const V& z, const V& e) {
  const V s = e / (e + 2.0f);  // log1p(e) = 2 atanh(s), whose series is short
  return at_least(z, 0.0f) + s * polynomial(s * s, {1.99999967f, 0.66676003f, 0.395894593f, 0.342260626f});
}

template <class V>
FASTCROP_INLINE V sigmoid(const V& z, const V& e) {
  return where_positive(z, 1.0f, e) / (e + 1.0f);
}

template <class V>
FASTCROP_INLINE V sigmoid(const V& z) {
  return sigmoid(z, exp_of_minus_abs(z));
}

}  // namespace fastcrop
