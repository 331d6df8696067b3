// The arithmetic of both scans, for one state over a *run*: K consecutive steps in one thread's registers.
//
//     a_t = exp(dt_t A)     h_t = a_t h_(t-1) + dt_t u_t B_t     y_t = sum over states of C_t h_t
//
// The gradient of h_t is g_t = dy_t C_t + m_(t+1), where the adjoint m_t = a_t g_t. A step past the end
// has dt = dy = 0, and passes both h and m on unchanged.
#pragma once

#include "array.h"

namespace fastcrop {

// max(z, 0) + log1p(exp(-|z|)), which neither overflows nor loses a tiny step. Relative error 2e-7.
FASTCROP_DEVICE float softplus(float z) {
  const float e = fast_exp2(fabsf(z) * -kLog2E);
  const float high = ((-0.00853918483f * e + 0.0440895475f) * e - 0.107681594f) * e + 0.177452329f;
  const float log1p_over_e =
      (((high * e - 0.244954596f) * e + 0.332754791f) * e - 0.499974053f) * e + 0.999999806f;
  return fmaxf(z, 0.0f) + e * log1p_over_e;
}

// 1 - exp(-dt): taken from softplus's result, so that z need not be kept.
FASTCROP_DEVICE float softplus_slope(float dt) {
  const float series = dt * ((((dt * (1 / 120.0f) - 1 / 24.0f) * dt + 1 / 6.0f) * dt - 0.5f) * dt + 1);
  const float direct = 1 - fast_exp2(dt * -kLog2E);
  return dt < 0.125f ? series : direct;
}

// Over one step, or over several whose dt add up to this.
FASTCROP_DEVICE float decay(float dt, float A) { return fast_exp2(dt * (A * kLog2E)); }

template <int K>
FASTCROP_DEVICE Floats<K> decays(const Floats<K>& dt, float A) {
  return each<K>([&](int t) { return decay(dt[t], A); });
}

// h at each step, given the state that enters the run.
template <int K>
FASTCROP_DEVICE Floats<K> states(const Floats<K>& a, const Floats<K>& dt_u, const Floats<K>& B, float h) {
  return each<K>([&](int t) { return h = fmaf(a[t], h, dt_u[t] * B[t]); });
}

// g at each step, given the adjoint that enters the run from its far end. The one that leaves is a_0 g_0.
template <int K>
FASTCROP_DEVICE Floats<K> state_gradients(const Floats<K>& a, const Floats<K>& dy, const Floats<K>& C,
                                          float m) {
  Floats<K> g;
  FASTCROP_UNROLL for (int t = K - 1; t >= 0; --t) {
    g[t] = fmaf(dy[t], C[t], m);
    m = a[t] * g[t];
  }
  return g;
}

// The gradients that are sums over states.
template <int K>
struct StepGradients {
  Floats<K> d_dt = {};  // through the decays alone
  Floats<K> d_dt_u = {};

  // Adds one state's share, and returns the run's share of its dA.
  FASTCROP_DEVICE float add(float A, const Floats<K>& dt, const Floats<K>& a, const Floats<K>& B,
                            float entering, const Floats<K>& h, const Floats<K>& g) {
    float dA = 0;
    FASTCROP_UNROLL for (int t = K - 1; t >= 0; --t) {
      const float d_exponent = a[t] * g[t] * (t ? h[t - 1] : entering);
      dA += d_exponent * dt[t];
      d_dt[t] += d_exponent * A;
      d_dt_u[t] += g[t] * B[t];
    }
    return dA;
  }

  FASTCROP_DEVICE Floats<K> du(const Floats<K>& dt, const Floats<K>& dy, float skip) const {
    return each<K>([&](int t) { return d_dt_u[t] * dt[t] + skip * dy[t]; });
  }

  FASTCROP_DEVICE Floats<K> d_delta(const Floats<K>& dt, const Floats<K>& u, bool through_softplus) const {
    const auto whole = each<K>([&](int t) { return d_dt[t] + d_dt_u[t] * u[t]; });
    return through_softplus ? each<K>([&](int t) { return whole[t] * softplus_slope(dt[t]); }) : whole;
  }
};

}  // namespace fastcrop
