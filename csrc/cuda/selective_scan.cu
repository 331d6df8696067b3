// The one-dimensional scan. Steps are adjacent in memory, so eight lanes share a chunk of one channel,
// each with a run of it in registers, and pass states on by shuffles. A block's rows of eight lanes are
// channels of one group, which walk a segment together.
#include "segments.h"
#include "step.h"

namespace fastcrop {
namespace {

constexpr int kRun = 8, kLanes = 8;
constexpr int kChunk = kRun * kLanes;  // CHUNK
constexpr int kMaxRows = 32, kMaxThreads = kMaxRows * kLanes;
constexpr int kWindow = 16;  // states
using Run = Floats<kRun>;

// Mirrors fastcrop/ops/selective_scan/cuda.py. A sequence is one item of the batch.
struct Problem {
  Segments segments;
  int64_t length;
  int groups, rows, blocks;  // a group's channels are split among `blocks` blocks of `rows` rows
  int softplus;
  Array u, delta, z, y, dy, du, d_delta, dz;  // (batch, channels, length)
  Array B, C;                                 // (batch, groups, states, length)
  Array dBC;                    // (2, batch * groups * blocks, states, length), fp32 and contiguous
  const float *D, *delta_bias;  // (channels,), or null
  float* last_state;            // (batch, channels, states)
  float* checkpoints;           // (batch, channels, chunks, states)
};

// A chunk in shared memory, stored by halves of runs so that the lanes miss each other's banks.
struct Chunk {
  Floats<kRun / 2> halves[2][kLanes];

  FASTCROP_DEVICE Run get() const {
    const auto low = halves[0][threadIdx.x % kLanes], high = halves[1][threadIdx.x % kLanes];
    return each<kRun>([&](int t) { return t < kRun / 2 ? low[t] : high[t - kRun / 2]; });
  }
  FASTCROP_DEVICE void set(const Run& run) {
    FASTCROP_UNROLL for (int half = 0; half < 2; ++half) {
      halves[half][threadIdx.x % kLanes] = each<kRun / 2>([&](int t) { return run[half * kRun / 2 + t]; });
    }
  }
};

using Window = Chunk[kWindow][2];  // B and C in fp32, widened once for all of the block's channels

// Backward's walk goes against the steps, and so does its chain of lanes.
template <bool Reverse>
class Walk {
 public:
  const int lane = threadIdx.x % kLanes;
  Strand strand;  // owned by the lane that its chain starts from
  int group;
  int64_t share;  // the block's index in dBC
  bool real;      // false for a row past the group's last channel
  int chunks;     // in this segment
  int64_t chunk;  // the current one, counted from the sequence's start
  int count;      // of this lane's steps in it

  FASTCROP_DEVICE Walk(const Problem& problem, Window& memory)
      : strand{problem.segments}, p(problem), window(memory) {
    unsigned index = blockIdx.x;
    const int block = peel(index, p.blocks);
    group = peel(index, p.groups);
    strand.segment = peel(index, p.segments.count);
    strand.sequence = index;
    share = (strand.sequence * p.groups + group) * p.blocks + block;
    const int members = p.segments.channels / p.groups, member = block * p.rows + threadIdx.x / kLanes;
    real = member < members;
    strand.channel = group * members + min(member, members - 1);
    strand.owner = real && lane == (Reverse ? kLanes - 1 : 0);
    chunks = min(int64_t(p.segments.steps / kChunk), all_chunks() - first_chunk());
  }

  FASTCROP_DEVICE void begin(int done) {
    chunk = first_chunk() + (Reverse ? chunks - 1 - done : done);
    count = real ? steps() : 0;
    pin(strand.channel);
  }

  FASTCROP_DEVICE float parameter(const float* table) const {
    return table ? strand.parameter(table, 0) : 0.0f;
  }
  FASTCROP_DEVICE int64_t row() const { return strand.sequence * p.segments.channels + strand.channel; }
  FASTCROP_DEVICE float* checkpoint() const {
    return p.checkpoints + (row() * all_chunks() + chunk) * p.segments.states;
  }

  FASTCROP_DEVICE Eight fetch(const Array& array) const {
    return {array, address(array), array.item_size(), count};
  }
  FASTCROP_DEVICE Run load(const Array& array) const { return fetch(array).widened(array.dtype); }
  FASTCROP_DEVICE void store(const Array& array, const Run& values) const {
    store_eight(array, address(array), array.item_size(), count, values);
  }

  FASTCROP_DEVICE void fill_window(int first) const {
    __syncthreads();
    const int lines = 2 * min(kWindow, p.segments.states - first);
    FASTCROP_ROLLED for (int line = threadIdx.x / kLanes; line < lines; line += p.rows) {
      const Array& array = line % 2 ? p.C : p.B;
      const Eight run(array, array.at(strand.sequence, group, first + line / 2, first_step()),
                      p.B.item_size(), steps());
      window[line / 2][line % 2].set(run.widened(p.B.dtype));
    }
    __syncthreads();
  }

  // The caller fills the first window, while its own loads are in flight.
  template <class Function>
  FASTCROP_DEVICE void each_state(Function function) const {
    FASTCROP_ROLLED for (int first = 0; first < p.segments.states; first += kWindow) {
      if (first > 0) fill_window(first);
      const int end = min(p.segments.states, first + kWindow);
      FASTCROP_ROLLED for (int n = first; n < end; ++n) {
        function(n, strand.A(0, n), window[n - first][0].get(), window[n - first][1].get());
      }
    }
  }

  FASTCROP_DEVICE Run within_length(const Run& x) const {
    return each<kRun>([&](int t) { return t < count ? x[t] : 0.0f; });
  }

  FASTCROP_DEVICE Run step_sizes(const Eight& delta_bits) const {
    const float bias = parameter(p.delta_bias);
    const Run delta = delta_bits.widened(p.delta.dtype);
    const Run z = each<kRun>([&](int t) { return delta[t] + bias; });
    return within_length(p.softplus ? each<kRun>([&](int t) { return softplus(z[t]); }) : z);
  }

 private:
  const Problem& p;
  Window& window;

  FASTCROP_DEVICE int64_t all_chunks() const { return ceil_div(p.length, kChunk); }
  FASTCROP_DEVICE int64_t first_chunk() const {
    return int64_t(strand.segment) * (p.segments.steps / kChunk);
  }
  FASTCROP_DEVICE int64_t first_step() const { return chunk * kChunk + lane * kRun; }
  FASTCROP_DEVICE int steps() const { return max(int64_t(0), min(int64_t(kRun), p.length - first_step())); }
  FASTCROP_DEVICE char* address(const Array& array) const {
    return array.at(strand.sequence, strand.channel, first_step());
  }
};

// Each lane's run maps what enters it to `factor` times that, plus `value`. Returns what enters this
// lane's. In the chain's first lane, `carried` enters the chunk and is replaced by what leaves it.
template <bool Reverse>
FASTCROP_DEVICE float chain(float factor, float value, float& carried) {
  const int lane = threadIdx.x % kLanes, place = Reverse ? kLanes - 1 - lane : lane;
  const auto earlier = [&](float x, int by) {
    return __shfl_sync(kAllLanes, x, Reverse ? lane + by : lane + kLanes - by, kLanes);
  };
  if (place == 0) value += factor * carried;
  FASTCROP_UNROLL for (int by = 1; by < kLanes; by *= 2) {
    const float earlier_value = earlier(value, by);
    const float earlier_factor = 2 * by < kLanes ? earlier(factor, by) : 1;
    if (place >= by) value += factor * earlier_value, factor *= earlier_factor;
  }
  const float entering = carried;
  carried = earlier(value, 1);
  return place == 0 ? entering : carried;
}

FASTCROP_DEVICE float sigmoid(float z) { return __fdividef(1, 1 + fast_exp2(z * -kLog2E)); }

FASTCROP_DEVICE Run gated(const Run& y, const Run& z) {
  return each<kRun>([&](int t) { return y[t] * (z[t] * sigmoid(z[t])); });
}

// Of the state, or in reverse of the adjoint: backward has the states already, in the checkpoints.
template <bool Reverse>
__global__ void __launch_bounds__(kMaxThreads, 3) scan_summarize(const Problem p) {
  Walk<Reverse> walk(p, shared<Window>());
  if (walk.strand.segment == (Reverse ? 0 : p.segments.count - 1)) return;  // no segment follows it
  const Column summaries = Reverse ? walk.strand.m() : walk.strand.h();
  const Array& source = Reverse ? p.dy : p.u;
  float span = 0;
  for (int done = 0; done < walk.chunks; ++done) {
    walk.begin(done);
    const auto source_bits = walk.fetch(source), delta_bits = walk.fetch(p.delta);
    walk.fill_window(0);
    const Run dt = walk.step_sizes(delta_bits);
    Run input = source_bits.widened(source.dtype);
    if (!Reverse) input = dt * input;
    if (Reverse && p.z.data) input = gated(input, walk.load(p.z));
    const float run_span = sum(dt);
    walk.each_state([&](int n, float A, const Run& B, const Run& C) {
      float carried = summaries.get(n, done > 0);
      const Run a = decays(dt, A);
      const float leaving =
          Reverse ? a[0] * state_gradients(a, input, C, 0.0f)[0] : states(a, input, B, 0.0f)[kRun - 1];
      chain<Reverse>(decay(run_span, A), leaving, carried);
      summaries.set(n, carried);
    });
    span += run_span;
  }
  walk.strand.span().set(0, sum_over_lanes<kLanes>(span));
}

__global__ void __launch_bounds__(kMaxThreads, 3) scan_outputs(const Problem p) {
  Walk<false> walk(p, shared<Window>());
  const int N = p.segments.states;
  const Column hs = walk.strand.h();
  const float skip = walk.parameter(p.D);
  for (int done = 0; done < walk.chunks; ++done) {
    walk.begin(done);
    const auto u_bits = walk.fetch(p.u), delta_bits = walk.fetch(p.delta);
    walk.fill_window(0);
    const Run dt = walk.step_sizes(delta_bits), u = u_bits.widened(p.u.dtype), dt_u = dt * u;
    const float span = sum(dt);
    float* const checkpoint = walk.checkpoint();
    Run y = each<kRun>([&](int t) { return skip * u[t]; });
    walk.each_state([&](int n, float A, const Run& B, const Run& C) {
      float h = hs.get(n);
      const Run a = decays(dt, A);
      if (walk.strand.owner) checkpoint[n] = h;
      const float entering = chain<false>(decay(span, A), states(a, dt_u, B, 0.0f)[kRun - 1], h);
      hs.set(n, h);
      add_product(y, states(a, dt_u, B, entering), C);
    });
    walk.store(p.y, p.z.data ? gated(y, walk.load(p.z)) : y);
  }
  if (walk.strand.owner && walk.strand.segment == p.segments.count - 1) {
    FASTCROP_ROLLED for (int n = 0; n < N; ++n) p.last_state[walk.row() * N + n] = hs.get(n);
  }
}

using Shares = Chunk[kMaxRows][2];  // each channel's of dB and dC, for one state

// Sums them over the block's channels into its part of dBC, whose two halves are `half` apart.
FASTCROP_DEVICE void sum_shares(const Shares& shares, int rows, float* dBC, int64_t half, int steps) {
  FASTCROP_ROLLED for (unsigned item = threadIdx.x; item < 2 * kChunk; item += blockDim.x) {
    const unsigned which = item / kChunk, part = item / 32 % 2, lane = item / 4 % kLanes, t = item % 4;
    const auto four_rows = [&](int row) {
      return sum(each<4>([&](int i) { return shares[row + i][which].halves[part][lane][t]; }));
    };
    float total = 0;
    if (rows == kMaxRows) {
      total = sum(each<kMaxRows / 4>([&](int i) { return four_rows(4 * i); }));
    } else {
      FASTCROP_ROLLED for (int row = 0; row < rows; row += 4) total += four_rows(row);
    }
    const int step = lane * kRun + part * kRun / 2 + t;
    if (step < steps) dBC[which * half + step] = total;
  }
}

struct GradientMemory {
  Window window;
  Shares shares[2];  // two in turn need one barrier for each state, where one would need two
};

__global__ void __launch_bounds__(kMaxThreads, 2) scan_gradients(const Problem p) {
  GradientMemory& memory = shared<GradientMemory>();
  Walk<true> walk(p, memory.window);
  const int N = p.segments.states;
  const Column ms = walk.strand.m(), d_parameters = walk.strand.d_parameters();
  float d_skip = 0, d_bias = 0;
  for (int done = 0; done < walk.chunks; ++done) {
    walk.begin(done);
    const auto u_bits = walk.fetch(p.u), delta_bits = walk.fetch(p.delta), dy_bits = walk.fetch(p.dy);
    walk.fill_window(0);
    const Run dt = walk.step_sizes(delta_bits), u = u_bits.widened(p.u.dtype);
    Run dy = dy_bits.widened(p.dy.dtype), y = {};
    if (p.z.data) dy = gated(dy, walk.load(p.z));
    const float span = sum(dt);
    const float* const checkpoint = walk.checkpoint();
    float* const dBC = reinterpret_cast<float*>(p.dBC.at(0, walk.share, 0, walk.chunk * kChunk));
    const int steps = min(int64_t(kChunk), p.length - walk.chunk * kChunk);
    StepGradients<kRun> gradients;
    walk.each_state([&](int n, float A, const Run& B, const Run& C) {
      float start = walk.real ? __ldg(checkpoint + n) : 0.0f, m = ms.get(n);
      const float dA = d_parameters.get(n, done > 0);
      const Run a = decays(dt, A);
      const float entering = chain<false>(decay(span, A), states(a, dt * u, B, 0.0f)[kRun - 1], start);
      const float returning = chain<true>(decay(span, A), a[0] * state_gradients(a, dy, C, 0.0f)[0], m);
      ms.set(n, m);
      const Run h = states(a, dt * u, B, entering), g = state_gradients(a, dy, C, returning);
      d_parameters.set(n, dA + sum_over_lanes<kLanes>(gradients.add(A, dt, a, B, entering, h, g)));
      add_product(y, h, C);
      Shares& shares = memory.shares[n % 2];
      shares[threadIdx.x / kLanes][0].set(g * (dt * u));
      shares[threadIdx.x / kLanes][1].set(dy * h);
      __syncthreads();
      sum_shares(shares, p.rows, dBC + n * p.length, p.dBC.stride[0] / sizeof(float), steps);
    });
    const float skip = walk.parameter(p.D);
    walk.store(p.du, gradients.du(dt, dy, skip));
    const Run d_delta = walk.within_length(gradients.d_delta(dt, u, p.softplus));
    walk.store(p.d_delta, d_delta);
    d_skip += sum(dy * u);
    d_bias += sum(d_delta);
    if (p.z.data) {  // fetched again, rather than held in registers through the loop
      const auto z_bits = walk.fetch(p.z), d_out_bits = walk.fetch(p.dy);
      const Run z = z_bits.widened(p.z.dtype), d_out = d_out_bits.widened(p.dy.dtype);
      const Run dz = each<kRun>([&](int t) {
        const float s = sigmoid(z[t]);
        return d_out[t] * (y[t] + skip * u[t]) * s * (1 + z[t] * (1 - s));
      });
      walk.store(p.dz, dz);
    }
  }
  d_parameters.set(N, sum_over_lanes<kLanes>(d_skip));
  d_parameters.set(N + 1, sum_over_lanes<kLanes>(d_bias));
}

const char* run(const void* problem, void (*summarize)(Problem), void (*finish)(Problem), Queue queue) {
  const Problem& p = *static_cast<const Problem*>(problem);
  const int64_t blocks = p.segments.sequences * p.segments.count * p.groups * p.blocks;
  if (p.segments.count > 1) queue.launch(summarize, p, blocks, p.rows * kLanes);
  carry(p.segments, queue);
  queue.launch(finish, p, blocks, p.rows * kLanes);
  return queue.error;
}

}  // namespace

FASTCROP_EXPORT selective_scan_forward(const void* problem, int device, void* stream) {
  return run(problem, scan_summarize<false>, scan_outputs, {device, stream});
}

FASTCROP_EXPORT selective_scan_backward(const void* problem, int device, void* stream) {
  return run(problem, scan_summarize<true>, scan_gradients, {device, stream});
}

}  // namespace fastcrop
