// The dropout mask of fastcrop/ops/attention/dropout.py, bit for bit.
#pragma once

#include "array.h"

namespace fastcrop {

struct Dropout {
  const uint64_t* seed;  // null for no dropout
  int threshold;
  float gain;

  // Philox 4x32-7: samples for the 8 keys 32 g + 8 w + 2 t + h that have this key's g and t.
  FASTCROP_DEVICE Bits<4> draw(uint32_t item, uint32_t head, uint32_t query, uint32_t key) const {
    Bits<4> c = {key / 32 * 4 + key % 8 / 2, query, head, item};
    uint32_t k0 = *seed, k1 = *seed >> 32;
    FASTCROP_UNROLL for (int round = 0; round < 7; ++round) {
      const uint64_t p0 = uint64_t(c[0]) * 0xD2511F53, p2 = uint64_t(c[2]) * 0xCD9E8D57;
      c = {uint32_t(p2 >> 32) ^ c[1] ^ k0, uint32_t(p2), uint32_t(p0 >> 32) ^ c[3] ^ k1, uint32_t(p0)};
      k0 += 0x9E3779B9, k1 += 0xBB67AE85;
    }
    return c;
  }

  FASTCROP_DEVICE float factor(const Bits<4>& words, uint32_t key) const {
    const uint32_t word = key & 16 ? (key & 8 ? words[3] : words[2]) : (key & 8 ? words[1] : words[0]);
    return int16_t(word >> key % 2 * 16) >= threshold ? gain : 0.0f;
  }
};

}  // namespace fastcrop
