// Threads. With torch imported first, OpenMP here is torch's own pool. Apple's compiler has no OpenMP,
// so on macOS each call starts its threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <new>

#if !defined(_OPENMP)
#include <future>
#include <vector>
#endif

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
  std::atomic<Status> status = kOk;
  const auto run = [&](int worker) {
    [[maybe_unused]] FlushSubnormals guard;
    try {
      work(worker);
    } catch (const std::bad_alloc&) {
      status = kOutOfMemory;
    }
  };
#if defined(_OPENMP)
#pragma omp parallel for schedule(static) if (workers > 1)
  for (int worker = 0; worker < workers; ++worker) run(worker);
#else
  std::vector<std::future<void> > others;
  for (int worker = 1; worker < workers; ++worker) others.push_back(std::async(run, worker));
  run(0);
  for (auto& other : others) other.get();  // runs it here if no thread could be started
#endif
  return status;
}

template <class Visit>
void for_each_item(int worker, int64_t workers, int64_t items, Visit visit) {
  for (int64_t item = items * worker / workers; item < items * (worker + 1) / workers; ++item) visit(item);
}

}  // namespace fastcrop
