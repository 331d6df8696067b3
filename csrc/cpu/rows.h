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

// The last `count` numbers of a row. The other lanes load as zero, and `live` clears them again.
struct PartBlock {
  int64_t offset;
  int count;

  Block load(const float* row) const { return padded(row + offset); }
  void store(float* row, const Block& value) const {
    std::memcpy(row + offset, &value, count * sizeof(float));
  }
  Block live(const Block& value) const { return padded(&value); }

  Block padded(const void* source) const {
    float lanes[kBlock] = {};
    std::memcpy(lanes, source, count * sizeof(float));
    return Block::load(lanes);
  }
};

template <class Visit>
FASTCROP_INLINE void for_each_block(int64_t length, Visit visit) {
  int64_t offset = 0;
  for (; offset + kBlock <= length; offset += kBlock) visit(WholeBlock{offset});
  if (offset < length) visit(PartBlock{offset, int(length - offset)});
}

template <class At>
FASTCROP_INLINE void add_to(float* row, At at, const Block& value) {
  at.store(row, at.load(row) + value);
}

struct Activation {
  Block value, slope;
};

FASTCROP_INLINE Activation silu(const Block& z) {
  const Block s = sigmoid(z), value = z * s;
  return {value, s + value * (Block(1.0f) - s)};
}

}  // namespace fastcrop
