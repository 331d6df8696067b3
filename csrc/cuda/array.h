// Tensors whose dtype is known only at run time, so that one kernel serves all three. The branch on
// the dtype is uniform, and is taken once for a thread's whole batch of numbers.
#pragma once

#include "launch.h"

namespace fastcrop {

enum DType { kFloat32, kFloat16, kBFloat16 };

// 16-bit numbers are exact in TF32, so their products can share fp32's code up to the instruction.
FASTCROP_DEVICE bool on_tensor_cores(int dtype) { return FASTCROP_HAS_TF32 && dtype != kFloat32; }

struct Array {
  char* data;  // null for an absent tensor
  int dtype;
  int in_fours;       // whether the last dimension can be accessed in aligned vectors of four
  int64_t stride[4];  // in bytes

  FASTCROP_DEVICE int item_size() const { return dtype == kFloat32 ? 4 : 2; }
  FASTCROP_DEVICE char* at(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return data + i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3];
  }
};

// Lives in registers, as long as every loop over it is unrolled.
template <class T, int K>
struct alignas(16) Vector {
  T items[K];

  FASTCROP_DEVICE T& operator[](int i) { return items[i]; }
  FASTCROP_DEVICE const T& operator[](int i) const { return items[i]; }
};

template <int K>
using Floats = Vector<float, K>;

// Numbers as they were loaded. Widening them is a separate step because it waits for the loads, and
// several tensors' should be in flight by then.
template <int K>
using Bits = Vector<uint32_t, K>;

template <int K, class Function>
FASTCROP_DEVICE auto each(Function function) {
  Vector<decltype(function(0)), K> result;
  FASTCROP_UNROLL for (int i = 0; i < K; ++i) result[i] = function(i);
  return result;
}

template <int K>
FASTCROP_DEVICE float sum(const Floats<K>& x) {
  float total = x[0];
  FASTCROP_UNROLL for (int i = 1; i < K; ++i) total += x[i];
  return total;
}

template <int K>
FASTCROP_DEVICE Floats<K> operator*(const Floats<K>& x, const Floats<K>& y) {
  return each<K>([&](int t) { return x[t] * y[t]; });
}

template <int K>
FASTCROP_DEVICE void add_product(Floats<K>& total, const Floats<K>& x, const Floats<K>& y) {
  FASTCROP_UNROLL for (int t = 0; t < K; ++t) total[t] += x[t] * y[t];
}

FASTCROP_DEVICE uint32_t to_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  const uint32_t bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
#endif
}

// 16-bit numbers are read from the low halves.
template <int K>
FASTCROP_DEVICE Floats<K> widen(int dtype, const Bits<K>& bits) {
  if (dtype == kFloat16) return each<K>([&](int i) { return from_float16(bits[i]); });
  const int shift = dtype == kBFloat16 ? 16 : 0;
  return each<K>([&](int i) { return __uint_as_float(bits[i] << shift); });
}

template <int K>
FASTCROP_DEVICE Bits<K> narrow(int dtype, const Floats<K>& x) {
  if (dtype == kFloat16) return each<K>([&](int i) { return uint32_t(to_float16(x[i])); });
  if (dtype == kBFloat16) return each<K>([&](int i) { return to_bfloat16(x[i]); });
  return each<K>([&](int i) { return __float_as_uint(x[i]); });
}

// Loads from `address(i)` where `wanted(i)`, and gives zero elsewhere.
template <int K, class Address, class Wanted>
FASTCROP_DEVICE Bits<K> gather(int dtype, Address address, Wanted wanted) {
  const auto load = [&](auto word) {
    return each<K>([&](int i) -> uint32_t {
      const auto* source = reinterpret_cast<const decltype(word)*>(address(i));
      return wanted(i) ? __ldg(source) : 0;
    });
  };
  return dtype == kFloat32 ? load(uint32_t()) : load(uint16_t());
}

template <int K, class Address, class Wanted>
FASTCROP_DEVICE void scatter(int dtype, const Bits<K>& bits, Address address, Wanted wanted) {
  const auto store = [&](auto word) {
    FASTCROP_UNROLL for (int i = 0; i < K; ++i) {
      auto* target = reinterpret_cast<decltype(word)*>(address(i));
      if (wanted(i)) *target = bits[i];
    }
  };
  dtype == kFloat32 ? store(uint32_t()) : store(uint16_t());
}

// Up to eight neighbours in the last dimension, the rest being zero.
struct Eight {
  Bits<8> words = {};  // 16-bit numbers come in pairs, in the first half

  FASTCROP_DEVICE Eight(const Array& array, const char* at, int64_t stride, int count) {
    if (!array.in_fours) {
      words = gather<8>(
          array.dtype, [&](int i) { return at + i * stride; }, [&](int i) { return i < count; });
      if (array.dtype == kFloat32) return;
      FASTCROP_UNROLL for (int i = 0; i < 4; ++i) words[i] = words[2 * i] | words[2 * i + 1] << 16;
    } else if (array.dtype == kFloat32) {
      FASTCROP_UNROLL for (int i = 0; i < 8; i += 4) {
        const uint4 four = i < count ? __ldg(reinterpret_cast<const uint4*>(at) + i / 4) : uint4{};
        words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
      }
    } else {
      FASTCROP_UNROLL for (int i = 0; i < 8; i += 4) {
        const uint2 four = i < count ? __ldg(reinterpret_cast<const uint2*>(at) + i / 4) : uint2{};
        words[i / 2] = four.x, words[i / 2 + 1] = four.y;
      }
    }
  }

  FASTCROP_DEVICE Floats<8> widened(int dtype) const {
    if (dtype == kFloat32) return widen(kFloat32, words);
    const auto halves = each<8>([&](int i) { return words[i / 2] >> i % 2 * 16; });
    return dtype == kFloat16 ? widen(kFloat16, halves) : widen(kBFloat16, halves);
  }
};

FASTCROP_DEVICE void store_eight(const Array& array, char* at, int64_t stride, int count,
                                 const Floats<8>& values) {
  const Bits<8> bits = narrow(array.dtype, values);
  if (!array.in_fours) {
    return scatter(
        array.dtype, bits, [&](int i) { return at + i * stride; }, [&](int i) { return i < count; });
  }
  FASTCROP_UNROLL for (int i = 0; i < 8; i += 4) {
    if (i >= count) break;
    if (array.dtype == kFloat32) {
      reinterpret_cast<uint4*>(at)[i / 4] = {bits[i], bits[i + 1], bits[i + 2], bits[i + 3]};
    } else {
      reinterpret_cast<uint2*>(at)[i / 4] = {bits[i] | bits[i + 1] << 16, bits[i + 2] | bits[i + 3] << 16};
    }
  }
}

}  // namespace fastcrop
