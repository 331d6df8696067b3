#include "segments.h"
#include "step.h"

namespace fastcrop {
namespace {

constexpr int kThreads = 128;
constexpr int kAhead = 8;  // summaries loaded together, since the chain itself is short work

// Turns what leaves each segment into what enters it. Odd blocks take the adjoints, last segment first.
__global__ void __launch_bounds__(kThreads) carry_kernel(const Segments s) {
  const bool adjoint = blockIdx.x % 2;
  const int64_t index = int64_t(blockIdx.x / 2) * kThreads + threadIdx.x;
  const int64_t sequence = index / s.channels / s.states;
  const int channel = index % s.channels, n = index / s.channels % s.states;
  float* const tables = adjoint ? s.m : s.h;
  if (!tables || sequence >= s.sequences) return;

  const auto strand = [&](int i) {
    return Strand{s, sequence, adjoint ? s.count - 1 - i : i, channel, true};
  };
  const float A = strand(0).A(sequence % s.A_count, n);
  float value = adjoint && s.last_m ? s.last_m[(sequence * s.channels + channel) * s.states + n] : 0.0f;
  for (int first = 0; first < s.count; first += kAhead) {
    const auto needed = [&](int i) { return first + i + 1 < s.count; };  // the last has no summary
    const auto spans = each<kAhead>([&](int i) { return strand(first + i).span().get(0, needed(i)); });
    const auto leaving =
        each<kAhead>([&](int i) { return strand(first + i).own(tables, s.states).get(n, needed(i)); });
    FASTCROP_UNROLL for (int i = 0; i < kAhead; ++i) {
      if (first + i < s.count) strand(first + i).own(tables, s.states).set(n, value);
      value = decay(spans[i], A) * value + leaving[i];
    }
  }
}

}  // namespace

void carry(const Segments& s, Queue& queue) {
  queue.launch(carry_kernel, s, 2 * ceil_div(s.sequences * s.states * s.channels, kThreads), kThreads);
}

}  // namespace fastcrop
