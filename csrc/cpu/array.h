// Tensors of fp32 or bf16 with any strides, read and written a row of fp32 at a time.
#pragma once

#include "lanes.h"
#include "pages.h"

namespace fastcrop {

enum DType : int { kFloat32 = 0, kBFloat16 = 2 };

FASTCROP_INLINE float widen(float value) { return value; }

FASTCROP_INLINE float widen(uint16_t bf16) {
  const uint32_t bits = uint32_t(bf16) << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

FASTCROP_INLINE void narrow(float value, float& target) { target = value; }

// To the nearest, and ties to even.
FASTCROP_INLINE void narrow(float value, uint16_t& bf16) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  bf16 = (value != value ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Mirrored by Array in fastcrop/ops/native.py. Strides are in bytes.
struct Array {
  char* data;
  DType dtype;
  int in_fours;  // for the GPU
  int64_t strides[4];

  char* at(int64_t i, int64_t j, int64_t k, int64_t l = 0) const {
    return data + i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3];
  }

  // For a fresh output of this many numbers, with no gaps between them.
  void expect_writing(int64_t count) const { prefer_huge_pages(data, count * (dtype == kFloat32 ? 4 : 2)); }

  // `row` is an address from at().
  FASTCROP_INLINE void read(const char* row, int64_t count, float* __restrict values, float scale = 1) const {
    for_each_in(const_cast<char*>(row), count,
                [=](int64_t i, auto& cell) { values[i] = widen(cell) * scale; });
  }

  FASTCROP_INLINE void write(char* row, int64_t count, const float* __restrict values,
                             float scale = 1) const {
    for_each_in(row, count, [=](int64_t i, auto& cell) { narrow(values[i] * scale, cell); });
  }

 private:
  template <class Visit>
  FASTCROP_INLINE void for_each_in(char* row, int64_t count, Visit visit) const {
    const auto walk = [=](auto* __restrict cells, int64_t stride) FASTCROP_KEEP {
      if (stride == sizeof *cells) {
        for (int64_t i = 0; i < count; ++i) visit(i, cells[i]);
      } else {
        for (int64_t i = 0; i < count; ++i) visit(i, cells[i * (stride / int64_t(sizeof *cells))]);
      }
    };
    if (dtype == kFloat32) return walk(reinterpret_cast<float*>(row), strides[3]);
    walk(reinterpret_cast<uint16_t*>(row), strides[3]);
  }
};

}  // namespace fastcrop
