// Between rows that run along the steps, as Mamba's callers store them, and blocks with a channel a lane.
#pragma once

#include <utility>

#include "chunk.h"

namespace fastcrop {
namespace detail {

typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));

// Four floats from each of rows[0], rows[4], ... side by side.
FASTCROP_INLINE Register load_quads(const float* const* rows, int64_t t) {
  auto quad = [&](int i) -> Quad { return *reinterpret_cast<const Quad*>(rows[4 * i] + t); };
#if defined(__AVX512F__)
  const __m512 half = _mm512_insertf32x4(_mm512_zextps128_ps512(quad(0)), quad(1), 1);
  return _mm512_insertf32x4(_mm512_insertf32x4(half, quad(2), 2), quad(3), 3);
#elif defined(__AVX2__)
  return _mm256_insertf128_ps(_mm256_castps128_ps256(quad(0)), quad(1), 1);
#else
  return quad(0);
#endif
}

FASTCROP_INLINE void store_quads(float* const* rows, int64_t t, Register value) {
  auto store = [&](int i, Quad quad) { *reinterpret_cast<Quad*>(rows[4 * i] + t) = quad; };
#if defined(__AVX512F__)
  store(0, _mm512_maskz_extractf32x4_ps(15, value, 0)), store(1, _mm512_maskz_extractf32x4_ps(15, value, 1));
  store(2, _mm512_maskz_extractf32x4_ps(15, value, 2)), store(3, _mm512_maskz_extractf32x4_ps(15, value, 3));
#elif defined(__AVX2__)
  store(0, _mm256_castps256_ps128(value)), store(1, _mm256_extractf128_ps(value, 1));
#else
  store(0, value);
#endif
}

// Within each quad, alternates lanes of a and b from their lower (0) or upper (2) halves: one instruction.
template <int kHalf, int... kLane>
FASTCROP_INLINE Register interleave(Register a, Register b, std::integer_sequence<int, kLane...>) {
  return Register{(kLane % 2 ? b : a)[kLane / 4 * 4 + kHalf + kLane % 4 / 2]...};
}

FASTCROP_INLINE void transpose_quads(Register (&r)[4]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  FASTCROP_UNROLL for (int round = 0; round < 2; ++round) {
    const Register a = r[0], b = r[1], c = r[2], d = r[3];
    r[0] = interleave<0>(a, c, lanes), r[1] = interleave<2>(a, c, lanes);
    r[2] = interleave<0>(b, d, lanes), r[3] = interleave<2>(b, d, lanes);
  }
}

}  // namespace detail

// totals[i] = total(r[i]), in a third of the instructions.
FASTCROP_INLINE void store_totals(Register (&r)[4], float* totals) {
  detail::transpose_quads(r);
  const Register sum = (r[0] + r[1]) + (r[2] + r[3]);
  detail::Quad quads[kLanes / 4];
  std::memcpy(quads, &sum, sizeof sum);
  FASTCROP_UNROLL for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
  std::memcpy(totals, quads, sizeof quads[0]);
}

inline void store_totals(const Register* values, int count, float* totals) {
  int i = 0;
  for (; i + 4 <= count; i += 4) {
    Register four[4] = {values[i], values[i + 1], values[i + 2], values[i + 3]};
    store_totals(four, totals + i);
  }
  for (; i < count; ++i) totals[i] = total(values[i]);
}

// blocks[t] gets row(lane)[t] in each lane, for t below count.
template <class Row>
FASTCROP_INLINE void rows_to_blocks(Row row, int count, Block* blocks) {
  FASTCROP_UNROLL for (int first = 0; first < kBlock; first += kLanes) {
    const float* rows[kLanes];
    FASTCROP_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = row(first + i);
    for (int64_t t = 0; t + 4 <= count; t += 4) {
      Register r[4];
      FASTCROP_UNROLL for (int i = 0; i < 4; ++i) r[i] = detail::load_quads(rows + i, t);
      detail::transpose_quads(r);
      FASTCROP_UNROLL for (int i = 0; i < 4; ++i) blocks[t + i].part[first / kLanes] = r[i];
    }
  }
  for (int t = count / 4 * 4; t < count; ++t) {
    for (int lane = 0; lane < kBlock; ++lane) reinterpret_cast<float*>(blocks + t)[lane] = row(lane)[t];
  }
}

template <class Row>
FASTCROP_INLINE void blocks_to_rows(const Block* blocks, int count, Row row) {
  FASTCROP_UNROLL for (int first = 0; first < kBlock; first += kLanes) {
    float* rows[kLanes];
    FASTCROP_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = row(first + i);
    const auto transposed = [&](int64_t t, Register(&r)[4]) FASTCROP_KEEP {
      FASTCROP_UNROLL for (int i = 0; i < 4; ++i) r[i] = blocks[t + i].part[first / kLanes];
      detail::transpose_quads(r);
    };
    Register r[4];
    int64_t t = 0;
#if defined(__AVX2__) && !defined(__AVX512F__)  // whole registers, as stores are the bottleneck
    for (Register next[4]; t + 8 <= count; t += 8) {
      transposed(t, r), transposed(t + 4, next);
      FASTCROP_UNROLL for (int i = 0; i < 4; ++i) {
        _mm256_storeu_ps(rows[i] + t, _mm256_permute2f128_ps(r[i], next[i], 0x20));
        _mm256_storeu_ps(rows[i + 4] + t, _mm256_permute2f128_ps(r[i], next[i], 0x31));
      }
    }
#endif
    for (; t + 4 <= count; t += 4) {
      transposed(t, r);
      FASTCROP_UNROLL for (int i = 0; i < 4; ++i) detail::store_quads(rows + i, t, r[i]);
    }
  }
  for (int t = count / 4 * 4; t < count; ++t) {
    for (int lane = 0; lane < kBlock; ++lane) row(lane)[t] = reinterpret_cast<const float*>(blocks + t)[lane];
  }
}

}  // namespace fastcrop
