// Walking a row of any length in blocks, and the activations that the fused layers apply to it.
#pragma once

#include "chunk.h"

namespace fastcrop {

// A block of a row, which starts at `offset`.
struct WholeBlock {
  int64_t offset;

  FASTCROP_INLINE Block load(const float* row) const { return Block::load(row + offset); }
  FASTCROP_INLINE void store(float* row, const Block& value) const { value.store(row + offset); }
  FASTCROP_INLINE Block live(const Block& value) const { return value; }
};

// The first `count` lanes of a register, which may be none or all, and zeros. No other memory is touched.
#if defined(__AVX512F__)
FASTCROP_INLINE Register load_first(const float* source, int count) {
  return _mm512_maskz_loadu_ps((1 << count) - 1, source);
}

FASTCROP_INLINE void store_first(float* target, int count, Register value) {
  _mm512_mask_storeu_ps(target, (1 << count) - 1, value);
}
#else
FASTCROP_INLINE Register load_first(const float* source, int count) {
  if (count >= kLanes) return *reinterpret_cast<const UnalignedRegister*>(source);
#if defined(__AVX2__)
  const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  return _mm256_maskload_ps(source, _mm256_cmpgt_epi32(_mm256_set1_epi32(count), lanes));
#else
  return Register{count > 0 ? source[0] : 0, count > 1 ? source[1] : 0, count > 2 ? source[2] : 0, 0};
#endif
}

FASTCROP_INLINE void store_first(float* target, int count, Register value) {
  if (count >= kLanes) return void(*reinterpret_cast<UnalignedRegister*>(target) = value);
  FASTCROP_UNROLL for (int i = 0; i < kLanes - 1; ++i) {
    if (i >= count) break;
    target[i] = value[i];
  }
}
#endif

// The last `count` numbers of a row. The other lanes load as zero, and `live` clears them again.
struct PartBlock {
  int64_t offset;
  int count;

  FASTCROP_INLINE Block load(const float* row) const {
    Block value;
    FASTCROP_UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      value.part[i / kLanes] = load_first(row + offset + i, count - i);
    }
    return value;
  }

  FASTCROP_INLINE void store(float* row, const Block& value) const {
    FASTCROP_UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      store_first(row + offset + i, count - i, value.part[i / kLanes]);
    }
  }

  FASTCROP_INLINE Block live(const Block& value) const {
    static constexpr float kLane[kBlock] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return where_positive(Block(float(count)) - Block::load(kLane), value, 0.0f);
  }
};

template <class Visit>
FASTCROP_INLINE void for_each_block(int64_t length, Visit visit) {
  int64_t offset = 0;
  for (; offset + kBlock <= length; offset += kBlock) visit(WholeBlock{offset});
  if (offset < length) visit(PartBlock{offset, int(length - offset)});
}

// For a row of sums with room for a whole last block, since loading a partial store would stall.
template <class At>
FASTCROP_INLINE void add_to_padded(float* sums, At at, const Block& value) {
  (Block::load(sums + at.offset) + value).store(sums + at.offset);
}

struct Activation {
  Block value, slope;
};

FASTCROP_INLINE Activation silu(const Block& z) {
  const Block s = sigmoid(z), value = z * s;
  return {value, s + value * (Block(1.0f) - s)};
}

}  // namespace fastcrop
