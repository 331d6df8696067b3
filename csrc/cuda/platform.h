// Everything that only nvcc can compile. The tests replace this header to run the kernels on a CPU.
#ifndef FASTCROP_CUDA_PLATFORM_H
#define FASTCROP_CUDA_PLATFORM_H

#include <cuda_runtime.h>

#include <cstdint>

#define FASTCROP_DEVICE __device__ __forceinline__
#define FASTCROP_UNROLL _Pragma("unroll")
#define FASTCROP_ROLLED _Pragma("unroll 1")
#if __CUDA_ARCH__ >= 800
#define FASTCROP_HAS_TF32 true
#else
#define FASTCROP_HAS_TF32 false
#endif

namespace fastcrop {

// Returns null, or CUDA's message.
template <class Problem>
const char* enqueue(void (*kernel)(Problem), Problem problem, int blocks, int threads, int device,
                    void* stream) {
  void* arguments[] = {&problem};
  // This copy of the runtime is not torch's, but both follow the thread's current context. Setting the
  // device needlessly would replace a context of the caller's, such as a green one, with the primary.
  int current;
  cudaError_t error = cudaGetDevice(&current);
  if (error == cudaSuccess && current != device) error = cudaSetDevice(device);
  if (error == cudaSuccess) {
    error = cudaLaunchKernel(kernel, blocks, threads, arguments, 0, static_cast<cudaStream_t>(stream));
  }
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

// The block's shared memory. A kernel asks for one type only.
template <class T>
FASTCROP_DEVICE T& shared() {
  __shared__ T memory;
  return memory;
}

// A global address plus index * bytes in one instruction. Left to itself, the compiler takes six.
template <class T>
FASTCROP_DEVICE T* advanced(T* address, uint32_t index, uint32_t bytes) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(index), "r"(bytes));
  __builtin_assume(__isGlobal(address));
  return address;
}

// Keeps what is computed from x inside a loop, where hoisting it would spill registers.
FASTCROP_DEVICE void pin(int& x) { asm volatile("" : "+r"(x)); }

// One instruction, where exp2f spends three more on subnormal results.
FASTCROP_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// These spare the build cuda_fp16.h, which takes longer to parse than a kernel to compile.
FASTCROP_DEVICE float from_float16(uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

FASTCROP_DEVICE uint16_t to_float16(float x) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

// Rounds to nearest. Tensor cores only drop the low bits, which shrinks every number.
FASTCROP_DEVICE float to_tf32(float x) {
  uint32_t bits = __float_as_uint(x);
#if __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
  return __uint_as_float(bits);
}

// c += a b on tensor cores, for a warp's 16 x 8 a and 8 x 8 b. Lane 4 g + t holds a at (g, t), (g + 8, t),
// (g, t + 4) and (g + 8, t + 4); b at (t, g) and (t + 4, g); c in rows g and g + 8, columns 2 t and 2 t + 1.
FASTCROP_DEVICE void mma_tf32(float (&c)[4], const float (&a)[4], const float (&b)[2]) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
#endif
}

}  // namespace fastcrop

#endif
