// Attention's dropout mask: the one that fastcrop/ops/attention/dropout.py defines.
#pragma once

#include <cstdint>

namespace fastcrop {

struct Dropout {
  uint64_t seed;
  int threshold;
  float gain;

  // 0 or the gain for `keys` weights of one query, from `first_key`. Both are multiples of 32.
  template <int kMostKeys>
  void fill(uint32_t image, uint32_t head, uint32_t query, int64_t first_key, int keys,
            float* factors) const {
    uint32_t words[4][kMostKeys / 8];
    for (int i = 0; i < keys / 8; ++i) {  // Philox 4x32, which the compiler vectorises over counters
      uint32_t c0 = first_key / 8 + i, c1 = query, c2 = head, c3 = image, k0 = seed, k1 = seed >> 32;
      _Pragma("GCC unroll 7") for (int round = 0; round < 7; ++round, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
        const uint64_t p0 = uint64_t(c0) * 0xD2511F53, p2 = uint64_t(c2) * 0xCD9E8D57;
        c0 = uint32_t(p2 >> 32) ^ c1 ^ k0, c1 = p2, c2 = uint32_t(p0 >> 32) ^ c3 ^ k1, c3 = p0;
      }
      words[0][i] = c0, words[1][i] = c1, words[2][i] = c2, words[3][i] = c3;
    }
    int16_t samples[kMostKeys];
    for (int key = 0; key < keys; key += 8)
      __builtin_memcpy(samples + key, &words[key / 8 % 4][key / 32 * 4], 16);
    const int least = threshold;
    const float kept = gain;
    for (int key = 0; key < keys; ++key) factors[key] = samples[key] >= least ? kept : 0.0f;
  }
};

}  // namespace fastcrop
