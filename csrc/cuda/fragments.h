// Matrix products for a warp that holds 16 rows in the registers' layout of tensor cores.
#pragma once

#include "array.h"

namespace fastcrop {

// Sixteen rows of `Columns` numbers. Lane 4 g + t has rows g and g + 8, and of every eight columns 2 t
// and 2 t + 1.
template <int Columns>
using Fragment = Floats<Columns / 2>;

FASTCROP_DEVICE constexpr int half_of(int item) { return item / 2 % 2; }
FASTCROP_DEVICE int row_of(int item) { return threadIdx.x % kWarp / 4 + 8 * half_of(item); }
FASTCROP_DEVICE int column_of(int item) { return threadIdx.x % 4 * 2 + (item / 4 * 8 + item % 2); }

// c += a b, where `b(k, n)` reads shared memory. Only a's first `depth` columns count, and only c's first
// `width` are needed; past those, a and b hold zeros.
template <int CItems, int AItems, class B>
FASTCROP_DEVICE void multiply(Floats<CItems>& c, const Floats<AItems>& a, B b, int depth, int width,
                              int dtype) {
  const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const auto each_block = [&](auto function) {
    FASTCROP_UNROLL for (int j = 0; j < CItems; j += 4) {
      if (j % 16 == 0 && 2 * j >= width) break;
      function(j);
    }
  };
  if (on_tensor_cores(dtype)) {
    FASTCROP_UNROLL for (int i = 0; i < AItems; i += 4) {
      if (i % 16 == 0 && 2 * i >= depth) break;
      // The instruction wants columns t and t + 4, but any order will do if b's rows follow it.
      each_block([&](int j) {
        float sums[4] = {c[j], c[j + 1], c[j + 2], c[j + 3]};
        mma_tf32(sums, {a[i], a[i + 2], a[i + 1], a[i + 3]},
                 {b(2 * i + 2 * t, 2 * j + g), b(2 * i + 2 * t + 1, 2 * j + g)});
        c[j] = sums[0], c[j + 1] = sums[1], c[j + 2] = sums[2], c[j + 3] = sums[3];
      });
    }
    return;
  }
  FASTCROP_ROLLED for (int source = 0; source < 4; ++source) {
    FASTCROP_UNROLL for (int i = 0; i < AItems; i += 4) {
      if (i % 16 == 0 && 2 * i >= depth) break;
      const auto left = each<4>([&](int item) { return __shfl_sync(kAllLanes, a[i + item], source, 4); });
      each_block([&](int j) {
        FASTCROP_UNROLL for (int item = 0; item < 4; ++item) {
          const int k = 2 * i + 2 * source, n = 2 * j + 2 * t + item % 2;
          c[j + item] = fmaf(left[item | 1], b(k + 1, n), fmaf(left[item & 2], b(k, n), c[j + item]));
        }
      });
    }
  }
}

}  // namespace fastcrop
