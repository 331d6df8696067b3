// Stands in for csrc/cuda/platform.h and CUDA's built-ins, so that g++ compiles the kernels.
#define FASTCROP_CUDA_PLATFORM_H

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __host__
#define __launch_bounds__(...)
#define FASTCROP_DEVICE inline
#define FASTCROP_UNROLL
#define FASTCROP_ROLLED
#define FASTCROP_HAS_TF32 emulation::has_tf32

namespace emulation {

extern bool has_tf32;
const char* run_grid(int blocks, int threads, const std::function<void()>& kernel);
void* shared_memory(size_t bytes);

// Waits for the whole warp, and returns what each of its lanes brought.
using Offer = float[6];
const Offer* exchange(const Offer& mine);

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace emulation

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx, blockDim;

struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

using std::max;
using std::min;

void __syncthreads();
inline void __syncwarp() { emulation::exchange({}); }
inline float __uint_as_float(uint32_t bits) { return emulation::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float x) { return emulation::bit_cast<uint32_t>(x); }
inline float __fdividef(float x, float y) { return x / y; }

template <class T>
T __ldg(const T* address) {
  return *address;
}

inline float __shfl_sync(unsigned, float x, int source, int width = 32) {
  return emulation::exchange({x})[threadIdx.x % 32 / width * width + source % width][0];
}

inline float __shfl_xor_sync(unsigned mask, float x, int bits) {
  return __shfl_sync(mask, x, threadIdx.x % 32 ^ bits);
}

namespace fastcrop {

template <class Problem>
const char* enqueue(void (*kernel)(Problem), Problem problem, int blocks, int threads, int, void*) {
  return emulation::run_grid(blocks, threads, [&] { kernel(problem); });
}

template <class T>
T& shared() {
  static_assert(sizeof(T) <= 48 * 1024);
  return *static_cast<T*>(emulation::shared_memory(sizeof(T)));
}

template <class T>
T* advanced(T* address, uint32_t index, uint32_t bytes) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(address) + uint64_t(index) * bytes);
}

inline void pin(int&) {}
inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float from_float16(uint16_t bits) { return emulation::bit_cast<_Float16>(bits); }
inline uint16_t to_float16(float x) { return emulation::bit_cast<uint16_t>(_Float16(x)); }

inline float to_tf32(float x) {
  return std::isfinite(x) ? __uint_as_float((__float_as_uint(x) + 0x1000) & 0xffffe000) : x;
}

inline void mma_tf32(float (&c)[4], const float (&a)[4], const float (&b)[2]) {
  const auto cut = [](float x) { return __uint_as_float(__float_as_uint(x) & 0xffffe000); };
  const auto* lanes = emulation::exchange({cut(a[0]), cut(a[1]), cut(a[2]), cut(a[3]), cut(b[0]), cut(b[1])});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8; ++k) {
      c[i] += lanes[4 * g + k % 4][i / 2 + k / 4 * 2] * lanes[4 * (2 * t + i % 2) + k % 4][4 + k / 4];
    }
  }
}

}  // namespace fastcrop
