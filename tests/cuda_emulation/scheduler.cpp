// Runs a grid's blocks one after another, and a block's threads as fibers. Each thread runs as far ahead
// of the others as its barriers allow, so a missing one gives a wrong result in one order or the other.
#include <ucontext.h>

#include <memory>
#include <vector>

Index threadIdx, blockIdx, blockDim;

namespace emulation {

bool has_tf32 = true;

namespace {

constexpr int kMaxThreads = 1024, kStackBytes = 256 * 1024;
enum Stop { kAtWarpBarrier, kAtBlockBarrier, kFinished };

// swapcontext makes a system call, so it only starts a fiber; later switches are plain jumps.
using Jump = void* [5];

struct Fiber {
  std::unique_ptr<char[]> stack;
  Jump resume;
  Stop stop;
  int exchanges;
};

bool reversed = false;
Fiber fibers[kMaxThreads];
Jump scheduler;
Offer offers[2][kMaxThreads];  // two in turn, as a lane may offer again before the others have read
std::vector<char> shared_bytes;
const std::function<void()>* current_kernel;

__attribute__((noipa, no_sanitize_address)) void jump(Jump to) { __builtin_longjmp(to, 1); }

__attribute__((noipa, no_sanitize_address)) void switch_to(Jump to, Jump from) {
  if (!__builtin_setjmp(from)) jump(to);
}

void pause(Stop stop) {
  fibers[threadIdx.x].stop = stop;
  switch_to(scheduler, fibers[threadIdx.x].resume);
}

void serve() {
  for (;;) {
    pause(kFinished);
    (*current_kernel)();
  }
}

__attribute__((noipa)) void start(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  fiber.stack.reset(new char[kStackBytes]);
  context.uc_stack.ss_sp = fiber.stack.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, serve, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

int in_order(int i, int count) { return reversed ? count - 1 - i : i; }

// Up to the next block barrier, or the end. False if its lanes part ways, which would hang a GPU.
bool run_warp(int first) {
  do {
    for (int lane = 0; lane < 32; ++lane) {
      threadIdx.x = first + in_order(lane, 32);
      switch_to(fibers[threadIdx.x].resume, scheduler);
    }
    for (int lane = 1; lane < 32; ++lane) {
      if (fibers[first + lane].stop != fibers[first].stop) return false;
    }
  } while (fibers[first].stop == kAtWarpBarrier);
  return true;
}

bool run_block(int threads) {
  shared_bytes = std::vector<char>();
  for (threadIdx.x = 0; int(threadIdx.x) < threads; ++threadIdx.x) {
    if (!fibers[threadIdx.x].stack) start(fibers[threadIdx.x]);
    fibers[threadIdx.x].exchanges = 0;
  }
  do {
    for (int warp = 0; warp < threads / 32; ++warp) {
      if (!run_warp(32 * in_order(warp, threads / 32))) return false;
    }
    for (int thread = 32; thread < threads; thread += 32) {
      if (fibers[thread].stop != fibers[0].stop) return false;
    }
  } while (fibers[0].stop != kFinished);
  return true;
}

}  // namespace

const char* run_grid(int blocks, int threads, const std::function<void()>& kernel) {
  if (blocks < 1 || threads < 32 || threads % 32 || threads > kMaxThreads) return "invalid configuration";
  current_kernel = &kernel;
  blockDim.x = threads;
  for (int block = 0; block < blocks; ++block) {
    blockIdx.x = in_order(block, blocks);
    if (!run_block(threads)) {
      for (Fiber& fiber : fibers) fiber.stack.reset();
      return "threads wait at different barriers";
    }
  }
  return nullptr;
}

void* shared_memory(size_t bytes) {
  if (shared_bytes.empty()) shared_bytes.assign(bytes, char(0xff));  // NaN
  return shared_bytes.data();
}

const Offer* exchange(const Offer& mine) {
  Offer* const turn = offers[fibers[threadIdx.x].exchanges++ % 2];
  std::memcpy(turn[threadIdx.x], mine, sizeof mine);
  pause(kAtWarpBarrier);
  return turn + threadIdx.x / 32 * 32;
}

}  // namespace emulation

void __syncthreads() { emulation::pause(emulation::kAtBlockBarrier); }

extern "C" __attribute__((visibility("default"))) void configure(bool reversed, bool has_tf32) {
  emulation::reversed = reversed;
  emulation::has_tf32 = has_tf32;
}
