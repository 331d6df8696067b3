// The four-direction scan. A warp walks one segment of one direction, a channel in each lane, so the
// channels-last map is read coalesced whichever way the walk goes. The step size never reaches memory.
#include "segments.h"
#include "step.h"

namespace fastcrop {
namespace {

constexpr int kRun = 16;
constexpr int kWarps = 4;  // in a block; they share nothing
using Run = Floats<kRun>;

// Mirrors fastcrop/ops/ss2d/cuda.py. A sequence is one direction of one image.
struct Problem {
  Segments segments;
  int height, width, pixels, rank;
  Array x, dy;                // (batch, pixels, channels)
  Array projection;           // (batch, pixels, 4, columns): the low-rank step, B and C
  Array y, dx, d_delta;       // (batch, pixels, 4, channels)
  Array dBC;                  // (batch, pixels, 4, blocks of channels * 2 * states), fp32
  const float* dt_weight;     // (4, rank, channels)
  const float *dt_bias, *Ds;  // (4, channels)
  float* checkpoints;  // (sequences, runs, states + 1, channels): h and the span since the segment began
};

struct PaddedRun {
  Run steps;
  float padding[4];  // spreads the lanes over the banks
};

struct WarpMemory {
  Vector<int, kRun> pixels;
  PaddedRun window[kWarp];    // 32 columns of the run's projection
  PaddedRun products[kWarp];  // on their way from the tensor cores' layout to a channel in each lane
};

class Walk {
 public:
  const int lane = threadIdx.x % kWarp;
  Strand strand;
  int block, direction;
  int64_t image;
  int first_run, end_run;
  int count;  // of steps in the current run

  FASTCROP_DEVICE explicit Walk(const Problem& problem) : strand{problem.segments}, p(problem) {
    unsigned index = blockIdx.x * kWarps + threadIdx.x / kWarp;
    block = peel(index, ceil_div(p.segments.channels, kWarp));
    strand.segment = peel(index, p.segments.count);
    strand.sequence = index;
    strand.owner = block * kWarp + lane < p.segments.channels;
    strand.channel = min(block * kWarp + lane, p.segments.channels - 1);
    direction = index % 4;
    image = index / 4;
    first_run = strand.segment * (p.segments.steps / kRun);
    end_run = min(first_run + p.segments.steps / kRun, runs());
  }

  FASTCROP_DEVICE bool idle() const { return strand.sequence >= p.segments.sequences; }

  FASTCROP_DEVICE float parameter(const float* table, int rows = 1, int row = 0) const {
    return strand.parameter(table, direction * rows + row);
  }
  FASTCROP_DEVICE Column checkpoint(int run) const {
    return strand.column(p.checkpoints, strand.sequence * runs() + run, p.segments.states + 1);
  }
  FASTCROP_DEVICE int pixel(int t) const { return memory.pixels[t]; }

  // Steps past the end repeat the last pixel, which spares the loads a mask.
  FASTCROP_DEVICE void begin(int run) {
    count = min(kRun, p.pixels - run * kRun);
    unsigned step = run * kRun + min(lane, count - 1);
    if (direction >= 2) step = p.pixels - 1 - step;
    __syncwarp();
    if (lane < kRun) memory.pixels[lane] = direction % 2 ? step % p.height * p.width + step / p.height : step;
    __syncwarp();
  }

  FASTCROP_DEVICE Bits<kRun> fetch_x() const {
    return gather<kRun>(p.x.dtype, along_run(p.x, strand.channel), [](int) { return true; });
  }
  FASTCROP_DEVICE Bits<kRun> fetch_dy() const {
    return gather<kRun>(p.dy.dtype, along_run(p.dy, strand.channel), real());
  }
  FASTCROP_DEVICE void store(const Array& array, const Run& values) const {
    scatter(array.dtype, narrow(array.dtype, values), along_run(array, direction, strand.channel), real());
  }

  // The projection passes through the window in the order of its use: the low-rank step, padded to an
  // even width, and then each state's B and C. So `step_sizes` must come before `each_state`.
  FASTCROP_DEVICE Run step_sizes() const {
    const float bias = parameter(p.dt_bias);
    Run z = on_tensor_cores(p.x.dtype) ? project_on_tensor_cores() : project();
    z = each<kRun>([&](int t) { return softplus(z[t] + bias); });
    return count == kRun ? z : each<kRun>([&](int t) { return t < count ? z[t] : 0.0f; });
  }

  template <class Function>
  FASTCROP_DEVICE void each_state(Function function) const {
    FASTCROP_ROLLED for (int n = 0; n < p.segments.states;) {
      const unsigned place = even_rank() + 2 * n;
      if (place % kWarp == 0) fill_window(place);
      const auto* B_and_C = memory.window + place % kWarp;
      const int end = min(p.segments.states, n + int(kWarp - place % kWarp) / 2);
      FASTCROP_ROLLED for (; n < end; ++n, B_and_C += 2) {
        function(n, strand.A(direction, n), B_and_C[0].steps, B_and_C[1].steps);
      }
    }
  }

 private:
  const Problem& p;
  WarpMemory& memory = shared<WarpMemory[kWarps]>()[threadIdx.x / kWarp];

  FASTCROP_DEVICE int runs() const { return ceil_div(p.pixels, kRun); }
  FASTCROP_DEVICE int even_rank() const { return p.rank + p.rank % 2; }

  struct Real {
    int count;
    FASTCROP_DEVICE bool operator()(int t) const { return t < count; }
  };
  FASTCROP_DEVICE Real real() const { return {strand.owner ? count : 0}; }

  struct Addresses {
    char* origin;
    uint32_t stride;
    Vector<int, kRun> pixels;
    FASTCROP_DEVICE char* operator()(int t) const { return advanced(origin, pixels[t], stride); }
  };
  FASTCROP_DEVICE Addresses along_run(const Array& array, int k, int l = 0) const {
    return {array.at(image, 0, k, l), uint32_t(array.stride[1]), memory.pixels};
  }

  // dt_weight times the low-rank step.
  FASTCROP_DEVICE Run project() const {
    Run z = {};
    FASTCROP_ROLLED for (int first = 0; first < p.rank; first += kWarp) {
      fill_window(first);
      const int columns = min(kWarp, p.rank - first);
      _Pragma("unroll 2") for (int r = 0; r < columns; ++r) {
        const float weight = parameter(p.dt_weight, p.rank, first + r);
        const Run low_rank = memory.window[r].steps;
        FASTCROP_UNROLL for (int t = 0; t < kRun; ++t) z[t] += weight * low_rank[t];
      }
    }
    return z;
  }

  // The same as four products of 16 channels by 8 steps. What the window holds past the rank meets zeros.
  FASTCROP_DEVICE Run project_on_tensor_cores() const {
    const int g = lane / 4, t = lane % 4, channels = p.segments.channels, channel = block * kWarp + g;
    float z[2][2][4] = {};
    FASTCROP_ROLLED for (int first = 0; first < p.rank; first += 8) {
      const auto weights = each<2>([&](int k) {
        const int r = first + 2 * t + k, wanted = r < p.rank ? channels - channel : 0;
        const float* const row =
            advanced(p.dt_weight + channel, direction * p.rank + r, channels * sizeof(float));
        return each<4>([&](int i) { return 8 * i < wanted ? __ldg(row + 8 * i) : 0.0f; });
      });
      if (first % kWarp == 0) fill_window(first);
      const PaddedRun* const low_rank = memory.window + first % kWarp + 2 * t;
      FASTCROP_UNROLL for (int i = 0; i < 4; ++i) {
        const int m = i / 2 * 2, step = i % 2 * 8 + g;
        mma_tf32(z[i / 2][i % 2], {weights[0][m], weights[0][m + 1], weights[1][m], weights[1][m + 1]},
                 {low_rank[0].steps[step], low_rank[1].steps[step]});
      }
    }
    FASTCROP_UNROLL for (int i = 0; i < kRun; ++i) {
      memory.products[i / 8 * 16 + i / 2 % 2 * 8 + g].steps[i / 4 % 2 * 8 + 2 * t + i % 2] =
          z[i / 8][i / 4 % 2][i % 4];
    }
    __syncwarp();
    return memory.products[lane].steps;
  }

  FASTCROP_DEVICE void fill_window(int first) const {
    const int place = first + lane, past_rank = place - even_rank(), N = p.segments.states;
    const int column = past_rank < 0 ? place : p.rank + past_rank % 2 * N + min(past_rank / 2, N - 1);
    const auto bits = gather<kRun>(p.projection.dtype, along_run(p.projection, direction, column),
                                   [](int) { return true; });
    __syncwarp();
    memory.window[lane].steps = widen(p.projection.dtype, bits);
    __syncwarp();
  }
};

// For backward it also sums the adjoint, and keeps each run's state as far as this segment made it.
template <bool ForBackward>
__global__ void __launch_bounds__(kWarps* kWarp, 4) ss2d_summarize(const Problem p) {
  Walk walk(p);
  if (walk.idle()) return;
  if (!ForBackward && walk.strand.segment == p.segments.count - 1) return;  // no segment follows it
  const int N = p.segments.states;
  const Column hs = walk.strand.h(), ms = walk.strand.m();
  float span = 0;
  for (int run = walk.first_run; run < walk.end_run; ++run) {
    walk.begin(run);
    const auto x_bits = walk.fetch_x(), dy_bits = ForBackward ? walk.fetch_dy() : Bits<kRun>{};
    const Run dt = walk.step_sizes(), dt_x = dt * widen(p.x.dtype, x_bits), dy = widen(p.dy.dtype, dy_bits);
    const Column checkpoint = walk.checkpoint(run);
    walk.each_state([&](int n, float A, const Run B, const Run C) {
      const float h = hs.get(n, run > walk.first_run);
      const float m = ms.get(n, ForBackward && run > walk.first_run);
      const Run a = decays(dt, A);
      const float leaving = states(a, dt_x, B, h)[kRun - 1];
      if (ForBackward) {
        ms.set(n, m + decay(span, A) * a[0] * state_gradients(a, dy, C, 0.0f)[0]);
        checkpoint.set(n, h);
      }
      hs.set(n, leaving);
    });
    if (ForBackward) checkpoint.set(N, span);
    span += sum(dt);
  }
  walk.strand.span().set(0, span);
}

__global__ void __launch_bounds__(kWarps* kWarp, 4) ss2d_outputs(const Problem p) {
  Walk walk(p);
  if (walk.idle()) return;
  const Column hs = walk.strand.h();
  const float skip = walk.parameter(p.Ds);
  for (int run = walk.first_run; run < walk.end_run; ++run) {
    walk.begin(run);
    const auto x_bits = walk.fetch_x();
    const Run dt = walk.step_sizes(), x = widen(p.x.dtype, x_bits), dt_x = dt * x;
    Run y = each<kRun>([&](int t) { return skip * x[t]; });
    walk.each_state([&](int n, float A, const Run B, const Run C) {
      const float entering = hs.get(n);
      const Run h = states(decays(dt, A), dt_x, B, entering);
      add_product(y, h, C);
      hs.set(n, h[kRun - 1]);
    });
    walk.store(p.y, y);
  }
}

// Lane i gets the warp's sum of item i of `low` and `high` joined. Each round halves the items that a
// lane keeps, so 32 sums take 31 shuffles.
template <int K>
FASTCROP_DEVICE float sums_over_warp(const Floats<K>& low, const Floats<K>& high, int lane) {
  const bool upper = lane & K;
  const auto kept = each<K>([&](int i) {
    return (upper ? high[i] : low[i]) + __shfl_xor_sync(kAllLanes, upper ? low[i] : high[i], K);
  });
  if constexpr (K == 1) {
    return kept[0];
  } else {
    return sums_over_warp(each<K / 2>([&](int i) { return kept[i]; }),
                          each<K / 2>([&](int i) { return kept[K / 2 + i]; }), lane);
  }
}

__global__ void __launch_bounds__(kWarps* kWarp, 2) ss2d_gradients(const Problem p) {
  Walk walk(p);
  if (walk.idle()) return;
  const int N = p.segments.states;
  const Column hs = walk.strand.h(), ms = walk.strand.m(), d_parameters = walk.strand.d_parameters();
  float d_skip = 0, d_bias = 0;
  for (int run = walk.end_run - 1; run >= walk.first_run; --run) {
    walk.begin(run);
    const Column checkpoint = walk.checkpoint(run);
    const float span = checkpoint.get(N);
    const auto x_bits = walk.fetch_x(), dy_bits = walk.fetch_dy();
    const Run dt = walk.step_sizes(), x = widen(p.x.dtype, x_bits), dy = widen(p.dy.dtype, dy_bits);
    const int t = walk.lane % kRun, column = (2 * walk.block + walk.lane / kRun) * N;
    float* const dBC = reinterpret_cast<float*>(p.dBC.at(walk.image, walk.pixel(t), walk.direction, column));
    StepGradients<kRun> gradients;
    walk.each_state([&](int n, float A, const Run B, const Run C) {
      const float entering = checkpoint.get(n) + decay(span, A) * hs.get(n);
      const float m = ms.get(n), dA = d_parameters.get(n, run < walk.end_run - 1);
      const Run a = decays(dt, A), h = states(a, dt * x, B, entering), g = state_gradients(a, dy, C, m);
      d_parameters.set(n, dA + gradients.add(A, dt, a, B, entering, h, g));
      ms.set(n, a[0] * g[0]);
      const float total = sums_over_warp(g * (dt * x), dy * h, walk.lane);
      if (t < walk.count) dBC[n] = total;
    });
    walk.store(p.dx, gradients.du(dt, dy, walk.parameter(p.Ds)));
    const Run d_delta = gradients.d_delta(dt, x, true);
    walk.store(p.d_delta, d_delta);
    d_skip += sum(dy * x);
    d_bias += sum(d_delta);
  }
  d_parameters.set(N, d_skip);
  d_parameters.set(N + 1, d_bias);
}

void launch(void (*kernel)(Problem), const Problem& p, Queue& queue) {
  const int64_t warps = p.segments.sequences * p.segments.count * ceil_div(p.segments.channels, kWarp);
  if (warps > INT32_MAX) queue.error = "the problem needs more than 2^31 warps";
  if (p.segments.channels > 1 << 27 || p.rank > 1 << 27) queue.error = "a pixel has more than 2^27 numbers";
  queue.launch(kernel, p, ceil_div(warps, kWarps), kWarps * kWarp);
}

}  // namespace

FASTCROP_EXPORT ss2d_forward(const void* problem, int device, void* stream) {
  const Problem& p = *static_cast<const Problem*>(problem);
  Queue queue{device, stream};
  if (p.segments.count > 1) launch(ss2d_summarize<false>, p, queue);
  carry(p.segments, queue);
  launch(ss2d_outputs, p, queue);
  return queue.error;
}

FASTCROP_EXPORT ss2d_backward(const void* problem, int device, void* stream) {
  const Problem& p = *static_cast<const Problem*>(problem);
  Queue queue{device, stream};
  launch(ss2d_summarize<true>, p, queue);
  carry(p.segments, queue);
  launch(ss2d_gradients, p, queue);
  return queue.error;
}

}  // namespace fastcrop
