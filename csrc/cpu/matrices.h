// Small fp32 matrices that stay in cache, and their product.
#pragma once

#include <memory>

#include "transpose.h"

namespace fastcrop {

// Scratch rows of whole blocks, not initialised. Their pitch is an odd number of cache lines, so that a
// column of blocks spreads over all of the cache's sets.
class Rows {
 public:
  Rows(int64_t rows, int64_t columns)
      : blocks(ceil_div(columns, kBlock)),
        pitch((blocks | 1) * kBlock),
        memory(new Block[rows * (blocks | 1)]) {}

  float* operator[](int64_t row) const { return reinterpret_cast<float*>(memory.get()) + row * pitch; }

  const int64_t blocks, pitch;

 private:
  std::unique_ptr<Block[]> memory;
};

// A product's left operand is read a number at a time, and its right one a block of a row at a time.
struct Left {
  const float* data;
  int64_t row_stride, depth_stride;
};

struct Right {
  const float* data;
  int64_t block_stride, depth_stride;
};

inline Left as_left(const Rows& rows, int64_t first = 0) { return {rows[first], rows.pitch, 1}; }
inline Left transposed(const Rows& rows) { return {rows[0], 1, rows.pitch}; }
inline Right as_right(const Rows& rows, int64_t first = 0) { return {rows[first], kBlock, rows.pitch}; }

// As many sums as leave registers for the operands.
#if defined(__AVX512F__)
constexpr int kTileRows = 12;
#elif defined(__AVX2__) || defined(__aarch64__)
constexpr int kTileRows = 6;
#else
constexpr int kTileRows = 2;
#endif

namespace detail {

template <int kRows>
FASTCROP_INLINE void multiply_tile(Left a, Right b, int64_t depth, float* c, int64_t pitch, bool add) {
  Block sums[kRows];
  FASTCROP_UNROLL for (int i = 0; i < kRows; ++i) sums[i] = add ? Block::load(c + i * pitch) : 0.0f;
  _Pragma("GCC unroll 2") for (int64_t j = 0; j < depth; ++j) {
    const Block row = Block::load(b.data + j * b.depth_stride);
    FASTCROP_UNROLL for (int i = 0; i < kRows; ++i) sums[i] +=
        row * a.data[i * a.row_stride + j * a.depth_stride];
  }
  FASTCROP_UNROLL for (int i = 0; i < kRows; ++i) sums[i].store(c + i * pitch);
}

template <int kRows>
FASTCROP_INLINE void multiply_column(Left a, Right b, int64_t rows, int64_t depth, float* c, int64_t pitch,
                                     bool add) {
  for (; rows >= kRows; rows -= kRows, a.data += kRows * a.row_stride, c += kRows * pitch) {
    multiply_tile<kRows>(a, b, depth, c, pitch, add);
  }
  if constexpr (kRows > 1) multiply_column<kRows * 2 / 3>(a, b, rows, depth, c, pitch, add);
}

}  // namespace detail

// c = a b, or with `add` c += a b, where c is `rows` by `blocks` and starts at its row `first`.
__attribute__((noinline)) inline void multiply(Left a, Right b, int64_t rows, int64_t blocks, int64_t depth,
                                               const Rows& c, int64_t first, bool add) {
  for (int64_t block = 0; block < blocks; ++block, b.data += b.block_stride) {
    detail::multiply_column<kTileRows>(a, b, rows, depth, c[first] + block * kBlock, c.pitch, add);
  }
}

}  // namespace fastcrop
