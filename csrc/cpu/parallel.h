// Threads. With torch imported first, OpenMP here is torch's own pool.
#pragma once

#include <cstdint>
#include <new>

#if defined(__SSE__)
#include <xmmintrin.h>
#endif

#define FASTCROP_EXPORT extern "C" __attribute__((visibility("default")))

namespace fastcrop {

enum Status : int { kOk = 0, kOutOfMemory = 1 };

// A decaying state passes through the subnormal range, which costs x86 a hundred cycles an operation.
struct FlushSubnormals {
#if defined(__SSE__)
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

// Calls work(0) to work(workers - 1). Work is tied to the index, not to a thread, so results repeat.
template <class Work>
Status run_workers(int workers, Work work) {
  int status = kOk;
#pragma omp parallel for schedule(static) reduction(max : status) if (workers > 1)
  for (int worker = 0; worker < workers; ++worker) {
    [[maybe_unused]] FlushSubnormals guard;
    try {
      work(worker);
    } catch (const std::bad_alloc&) {
      status = kOutOfMemory;
    }
  }
  return Status(status);
}

template <class Visit>
void for_each_item(int worker, int64_t workers, int64_t items, Visit visit) {
  for (int64_t item = items * worker / workers; item < items * (worker + 1) / workers; ++item) visit(item);
}

}  // namespace fastcrop
