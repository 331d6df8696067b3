// The C interface's conventions, and the threads' places in a launch.
#pragma once

#include "platform.h"

// Called by fastcrop.ops.native.call_cuda. Returns null, or why a launch failed.
#define FASTCROP_EXPORT extern "C" __attribute__((visibility("default"))) const char*

namespace fastcrop {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr float kLog2E = 1.44269504f;

// Launches kernels in order, and none after one that failed. Grids have only the first dimension,
// since the others stop at 65,535.
struct Queue {
  int device;
  void* stream;
  const char* error = nullptr;

  template <class Problem>
  void launch(void (*kernel)(Problem), const Problem& problem, int64_t blocks, int threads) {
    if (!error && blocks > INT32_MAX) error = "the problem needs more than 2^31 blocks";
    if (!error) error = enqueue(kernel, problem, int(blocks), threads, device, stream);
  }
};

template <class T>
__host__ FASTCROP_DEVICE T ceil_div(T size, int unit) {
  return (size + unit - 1) / unit;
}

// Takes the fastest-changing coordinate off a flat index.
FASTCROP_DEVICE int peel(unsigned& index, unsigned size) {
  const unsigned coordinate = index % size;
  index /= size;
  return coordinate;
}

// The sum over each aligned group of `Lanes` lanes, in all of them.
template <int Lanes>
FASTCROP_DEVICE float sum_over_lanes(float x) {
  FASTCROP_UNROLL for (int step = 1; step < Lanes; step *= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

}  // namespace fastcrop
