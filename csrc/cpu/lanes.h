// SIMD registers as plain values. The library is compiled once for each instruction set.
#pragma once

#include <cstdint>
#include <cstring>

#define FASTCROP_INLINE inline __attribute__((always_inline))
#define FASTCROP_UNROLL _Pragma("GCC unroll 16")

namespace fastcrop {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Register = float __attribute__((vector_size(4 * kLanes)));
using RegisterBits = uint32_t __attribute__((vector_size(4 * kLanes)));

// K registers that advance together. Their dependency chains are independent, so one hides another's
// latency; a single wider vector type would do that too, but GCC turns its comparisons into scalar code.
template <int K>
struct Lanes {
  Register part[K];

  Lanes() = default;
  FASTCROP_INLINE Lanes(float value) {
    FASTCROP_UNROLL for (int i = 0; i < K; ++i) part[i] = value - Register{};
  }

  template <class Function, class... Operands>
  static FASTCROP_INLINE Lanes map(Function function, const Operands&... operands) {
    Lanes result;
    FASTCROP_UNROLL for (int i = 0; i < K; ++i) result.part[i] = function(operands.part[i]...);
    return result;
  }

  static FASTCROP_INLINE Lanes load(const void* source) {
    Lanes result;
    FASTCROP_UNROLL for (int i = 0; i < K; ++i) {
      std::memcpy(&result.part[i], static_cast<const float*>(source) + i * kLanes, sizeof(Register));
    }
    return result;
  }

  FASTCROP_INLINE void store(void* target) const {
    FASTCROP_UNROLL for (int i = 0; i < K; ++i) {
      std::memcpy(static_cast<float*>(target) + i * kLanes, &part[i], sizeof(Register));
    }
  }

  // One register whose lanes have the same total.
  FASTCROP_INLINE Register fold() const {
    Register sum = part[0];
    FASTCROP_UNROLL for (int i = 1; i < K; ++i) sum += part[i];
    return sum;
  }

#define FASTCROP_OPERATOR(op)                                                     \
  friend FASTCROP_INLINE Lanes operator op(const Lanes& a, const Lanes& b) {      \
    return map([](Register x, Register y) { return x op y; }, a, b);              \
  }
  FASTCROP_OPERATOR(+)
  FASTCROP_OPERATOR(-)
  FASTCROP_OPERATOR(*)
  FASTCROP_OPERATOR(/)
#undef FASTCROP_OPERATOR

  FASTCROP_INLINE void operator+=(const Lanes& other) { *this = *this + other; }

  // A NaN in `a` stays NaN.
  friend FASTCROP_INLINE Lanes at_least(const Lanes& a, const Lanes& floor) {
    return map([](Register x, Register y) { return y > x ? y : x; }, a, floor);
  }

  friend FASTCROP_INLINE Lanes where_positive(const Lanes& test, const Lanes& yes, const Lanes& no) {
    return map([](Register t, Register y, Register n) { return t > 0 ? y : n; }, test, yes, no);
  }

  friend FASTCROP_INLINE Lanes abs(const Lanes& a) {
    return map([](Register x) { return Register(RegisterBits(x) & 0x7fffffffu); }, a);
  }

  friend FASTCROP_INLINE Lanes low_bits_as_exponent(const Lanes& a) {
    return map([](Register x) { return Register(RegisterBits(x) << 23); }, a);
  }
};

FASTCROP_INLINE float total(Register value) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &value, sizeof value);
  FASTCROP_UNROLL for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

}  // namespace fastcrop
