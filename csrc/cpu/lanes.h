// SIMD registers as plain values. The library is compiled once for each instruction set.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__SSE__)
#include <immintrin.h>
#endif

#define FASTCROP_INLINE inline __attribute__((always_inline))
// For a lambda that only prefetches: unless it is inlined early, GCC finds it idle and drops the call.
#define FASTCROP_KEEP __attribute__((always_inline))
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
typedef Register UnalignedRegister __attribute__((aligned(4), may_alias));  // Clang needs a typedef

// These return x where either is NaN. GCC would make the portable form a comparison and a blend.
#if defined(__AVX512F__)
FASTCROP_INLINE Register larger(Register bound, Register x) { return _mm512_maskz_max_ps(0xffff, bound, x); }
FASTCROP_INLINE Register smaller(Register bound, Register x) { return _mm512_maskz_min_ps(0xffff, bound, x); }
#elif defined(__AVX2__)
FASTCROP_INLINE Register larger(Register bound, Register x) { return _mm256_max_ps(bound, x); }
FASTCROP_INLINE Register smaller(Register bound, Register x) { return _mm256_min_ps(bound, x); }
#elif defined(__SSE__)
FASTCROP_INLINE Register larger(Register bound, Register x) { return _mm_max_ps(bound, x); }
FASTCROP_INLINE Register smaller(Register bound, Register x) { return _mm_min_ps(bound, x); }
#else
FASTCROP_INLINE Register larger(Register bound, Register x) { return bound > x ? bound : x; }
FASTCROP_INLINE Register smaller(Register bound, Register x) { return bound < x ? bound : x; }
#endif

// K registers that advance together. Their dependency chains are independent, so one hides another's
// latency; a single wider vector type would do that too, but GCC turns its comparisons into scalar code.
template <int K>
struct Lanes {
  Register part[K];

  Lanes() = default;
  // GCC's own copy moves 16 bytes at a time, and a register loaded from two such stores stalls.
  FASTCROP_INLINE Lanes(const Lanes& other) { *this = other; }
  FASTCROP_INLINE Lanes& operator=(const Lanes& other) {
    FASTCROP_UNROLL for (int i = 0; i < K; ++i) part[i] = other.part[i];
    return *this;
  }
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
    FASTCROP_UNROLL for (int i = 0; i < K; ++i) result.part[i] =
        static_cast<const UnalignedRegister*>(source)[i];
    return result;
  }

  FASTCROP_INLINE void store(void* target) const {
    FASTCROP_UNROLL for (int i = 0; i < K; ++i) static_cast<UnalignedRegister*>(target)[i] = part[i];
  }

  // One register whose lanes have the same total.
  FASTCROP_INLINE Register fold() const {
    Register sum = part[0];
    FASTCROP_UNROLL for (int i = 1; i < K; ++i) sum += part[i];
    return sum;
  }

  // sum + (a b).fold(), in multiply-adds alone.
  friend FASTCROP_INLINE Register add_folded_product(Register sum, const Lanes& a, const Lanes& b) {
    FASTCROP_UNROLL for (int i = 0; i < K; ++i) sum += a.part[i] * b.part[i];
    return sum;
  }

#define FASTCROP_OPERATOR(op)                                                \
  friend FASTCROP_INLINE Lanes operator op(const Lanes& a, const Lanes& b) { \
    return map([](Register x, Register y) { return x op y; }, a, b);         \
  }
  FASTCROP_OPERATOR(+)
  FASTCROP_OPERATOR(-)
  FASTCROP_OPERATOR(*)
  FASTCROP_OPERATOR(/)
#undef FASTCROP_OPERATOR

  FASTCROP_INLINE void operator+=(const Lanes& other) { *this = *this + other; }

  // A NaN in `a` stays NaN.
  friend FASTCROP_INLINE Lanes at_least(const Lanes& a, const Lanes& floor) {
    return map([](Register x, Register y) { return larger(y, x); }, a, floor);
  }

  friend FASTCROP_INLINE Lanes at_most(const Lanes& a, const Lanes& ceiling) {
    return map([](Register x, Register y) { return smaller(y, x); }, a, ceiling);
  }

  friend FASTCROP_INLINE Lanes where_positive(const Lanes& test, const Lanes& yes, const Lanes& no) {
    return map([](Register t, Register y, Register n) { return t > 0 ? y : n; }, test, yes, no);
  }

  friend FASTCROP_INLINE Lanes abs(const Lanes& a) {
    return map([](Register x) { return Register(RegisterBits(x) & 0x7fffffffu); }, a);
  }

  friend FASTCROP_INLINE Lanes add_low_bits_to_exponent(const Lanes& a, const Lanes& bits) {
    return map([](Register x, Register n) { return Register(RegisterBits(x) + (RegisterBits(n) << 23)); }, a,
               bits);
  }
};

FASTCROP_INLINE float total(Register value) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &value, sizeof value);
  FASTCROP_UNROLL for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

template <int K>
FASTCROP_INLINE float largest(const Lanes<K>& value) {
  Register most = value.part[0];
  FASTCROP_UNROLL for (int i = 1; i < K; ++i) most = larger(value.part[i], most);
  FASTCROP_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    Register other = most;
    FASTCROP_UNROLL for (int lane = 0; lane < kLanes; ++lane) other[lane] = most[lane ^ half];
    most = larger(other, most);
  }
  return most[0];
}

}  // namespace fastcrop
