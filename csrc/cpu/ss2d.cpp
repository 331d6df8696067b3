// The four-direction scan. A worker takes a group of one image's channel blocks and walks each direction
// a chunk at a time. A direction is only an order of visiting pixels: the map is never copied.

#include <algorithm>
#include <vector>

#include "chunk.h"
#include "pages.h"
#include "parallel.h"

namespace fastcrop {

// Mirrored by Problem in fastcrop/ops/ss2d/cpu.py. Every array is contiguous fp32.
struct Problem {
  int64_t batch, height, width, channels, rank, states;
  int64_t projection_width, groups, workers;
  const float* x;           // (batch, H, W, D)
  const float* projection;  // (batch, H, W, 4, projection_width): low-rank step, B, C
  const float *dt_weight, *dt_bias, *A_logs, *Ds;
  float* y;  // like x
  // Backward only:
  const float* dy;
  const float* padded_dt_weight;  // (4, D, rank), both rounded up to kBlock
  float* dx;
  float* d_projection;  // (groups, *projection's shape)
  float* d_parameters;  // (workers, 4, blocks, a table's rows, kBlock), zeroed
};

namespace {

constexpr int kChunk = 32;                    // steps: a chunk's arrays stay in the first-level cache
constexpr int kProductRows = 2 * kWideSteps;  // eight accumulators keep both multipliers busy

// Calls emit(i, start + sum over j < depth of scalar(i, j) * vector(j)) for i below `rows`, rounded up.
template <class Scalar, class Vector, class Emit>
FASTCROP_INLINE void multiply(int rows, int depth, const Block& start, Scalar scalar, Vector vector,
                              Emit emit) {
  for (int first = 0; first < rows; first += kProductRows) {
    Block sums[kProductRows];
    FASTCROP_UNROLL for (Block& sum : sums) sum = start;
    for (int j = 0; j < depth; ++j) {
      const Block column = vector(j);
      FASTCROP_UNROLL for (int i = 0; i < kProductRows; ++i) sums[i] += column * scalar(first + i, j);
    }
    FASTCROP_UNROLL for (int i = 0; i < kProductRows; ++i) emit(first + i, sums[i]);
  }
}

// An output's line is fetched for writing, which spares a second exchange with the core that had it.
FASTCROP_INLINE void prefetch(const float* input) { __builtin_prefetch(input, 0); }
FASTCROP_INLINE void prefetch(float* output) { __builtin_prefetch(output, 1); }

// A pixel's projection is so short that calling memcpy would cost more than the copy.
FASTCROP_INLINE void copy_row(const float* source, int width, float* target) {
  if (width < 8) return void(std::copy_n(source, width, target));
  for (int i = 0; i + 8 < width; i += 8) std::memcpy(target + i, source + i, 8 * sizeof(float));
  std::memcpy(target + width - 8, source + width - 8, 8 * sizeof(float));
}

class Walker {
 public:
  Walker(const Problem& problem, int worker)
      : p(problem),
        worker(worker),
        rank(p.rank),
        states(p.states),
        pitch(round_up(p.projection_width, kBlock)),
        length(p.height * p.width),
        blocks(ceil_div(p.channels, kBlock)),
        rows(kChunk * pitch) {}

  // Calls visit() for each direction of each of this worker's groups.
  template <class Visit>
  void for_each_walk(Visit visit) {
    for_each_item(worker, p.workers, p.batch * p.groups, [&](int64_t item) {
      image = item % p.batch;
      if (item / p.batch != group) enter_group(item / p.batch);
      for (direction = 0; direction < 4; ++direction) visit();
    });
  }

  void forward() {
    carried.assign(group_states(), 0.0f);
    for (int64_t start = 0; start < length; start += kChunk) {
      enter_chunk(start, start + kChunk);
      for (int64_t block = first_block; block < end_block; ++block) {
        Block* h = &carried[(block - first_block) * states];
        if (states == 1 && live_channels(block) == kBlock && count == chunk.steps) {
          scan_one_state(block, *h);
        } else {
          scan(block, h);
        }
      }
    }
  }

  void backward() {
    record_checkpoints();
    carried.assign(group_states(), 0.0f);
    for (int64_t index = ceil_div(length, kChunk) - 1; index >= 0; --index) {
      enter_chunk(index * kChunk, (index - 1) * kChunk);
      d_rows.assign(kChunk * pitch, 0.0f);
      d_coefficients.assign(2 * states * kChunk, Register{});
      for (int64_t block = first_block; block < end_block; ++block) {
        differentiate(block, &checkpoints[index * group_states() + (block - first_block) * states]);
      }
      store_projection_gradient();
    }
  }

 private:
  const Problem& p;
  const int worker, rank, states, pitch;
  const int64_t length, blocks;

  int64_t image, group = -1, first_block, end_block;
  int direction;
  std::vector<Block> tables;       // (direction, block, row): the step's weights and bias, the skip, A
  std::vector<Block> carried;      // (block, state): h going forward, its gradient going back
  std::vector<Block> checkpoints;  // (chunk, block, state): h entering each chunk

  int count;  // the chunk's real steps; the rest, past the sequence's end, have x = dy = 0
  int64_t pixels[kChunk];
  int64_t offsets[kChunk], upcoming[kChunk];  // in a map, of this chunk and the next
  std::vector<float> rows, d_rows;            // (step, pitch): the chunk's projection
  std::vector<Register> d_coefficients;       // (B and C's states, step)
  Chunk<kChunk> chunk;
  Block x[kChunk], slope[kChunk];

  int64_t group_states() const { return (end_block - first_block) * states; }
  int table_rows() const { return rank + 2 + states; }
  const Block* table(int64_t block) const {
    return &tables[(direction * (end_block - first_block) + block - first_block) * table_rows()];
  }
  FASTCROP_INLINE Block parameter(int64_t block, int row) const { return table(block)[row]; }
  FASTCROP_INLINE Block A(int64_t block, int n) const { return parameter(block, rank + 2 + n); }
  Coefficients coefficients(int n) const { return {&rows[rank + n], &rows[rank + states + n], pitch}; }
  int64_t projection_offset(int64_t pixel) const { return (pixel * 4 + direction) * p.projection_width; }

  // Lays the group's parameters out with channels along the lanes.
  void enter_group(int64_t index) {
    group = index;
    first_block = blocks * group / p.groups;
    end_block = blocks * (group + 1) / p.groups;
    tables.assign(4 * (end_block - first_block) * table_rows(), 0.0f);
    Block* target = tables.data();
    for (int k = 0; k < 4; ++k) {
      for (int64_t block = first_block; block < end_block; ++block, target += table_rows()) {
        for (int lane = 0; lane < live_channels(block); ++lane) {
          const int64_t channel = k * p.channels + block * kBlock + lane;
          float* column = reinterpret_cast<float*>(target) + lane;
          for (int r = 0; r < rank; ++r) column[r * kBlock] = p.dt_weight[channel * rank + r];
          column[rank * kBlock] = p.dt_bias[channel];
          column[(rank + 1) * kBlock] = p.Ds[channel];
          for (int n = 0; n < states; ++n)
            column[(rank + 2 + n) * kBlock] = std::max(-std::exp(p.A_logs[channel * states + n]), kLeastA);
        }
      }
    }
  }

  // The pixels of the chunk at `start`; steps outside the sequence repeat a pixel inside it.
  void locate(int64_t start, int64_t* found) const {
    // A row direction is one line through every pixel.
    const bool by_column = direction & 1, reversed = direction & 2;
    const int64_t line_length = by_column ? p.height : length, stride = by_column ? p.width : 1;
    const int64_t origin = image * length + (reversed ? length - 1 : 0), sign = reversed ? -1 : 1;
    const int64_t first = std::clamp<int64_t>(start, 0, length - 1),
                  real = std::min<int64_t>(kChunk, length - first);
    int64_t line = first / line_length, position = first % line_length;
    for (int t = 0; t < real; ++line, position = 0) {
      const int end = std::min(real, t + line_length - position);
      for (int64_t pixel = origin + sign * (line + position * stride); t < end; ++t, pixel += sign * stride)
        found[t] = pixel;
    }
    std::fill(found + real, found + kChunk, origin);
  }

  void enter_chunk(int64_t start, int64_t next_start) {
    count = std::min<int64_t>(kChunk, length - start);
    chunk.steps = round_up(count, kProductRows);
    locate(start, pixels);
    locate(next_start, upcoming);
    for (int t = 0; t < kChunk; ++t) {
      const float* row = p.projection + projection_offset(upcoming[t]);
      for (int i = 0; i < p.projection_width; i += kBlock) __builtin_prefetch(row + i, 0, 2);
      offsets[t] = pixels[t] * p.channels;
      upcoming[t] *= p.channels;
    }
    for (int t = 0; t < count; ++t) {
      copy_row(p.projection + projection_offset(pixels[t]), p.projection_width, &rows[t * pitch]);
    }
    std::fill(rows.begin() + count * pitch, rows.begin() + chunk.steps * pitch, 0.0f);
  }

  int live_channels(int64_t block) const { return std::min<int64_t>(kBlock, p.channels - block * kBlock); }

  // Calls take(t, the block's channels of `map` at step t) for each of the chunk's steps.
  template <class Take>
  FASTCROP_INLINE void gather(const float* map, int64_t block, Take take) const {
    const int live = live_channels(block), real = count, padded = chunk.steps;
    map += block * kBlock;
    if (live == kBlock) {
      for (int t = 0; t < real; ++t) take(t, Block::load(map + offsets[t]));
    } else {
      float staged[kBlock] = {};
      for (int t = 0; t < real; ++t) take(t, Block::load(std::copy_n(map + offsets[t], live, staged) - live));
    }
    for (int t = real; t < padded; ++t) take(t, 0.0f);
  }

  // The same for a sum over directions, to which the first has nothing to add.
  template <class Take>
  FASTCROP_INLINE void gather_sum(const float* map, int64_t block, Take take) const {
    if (direction > 0) return gather(map, block, take);
    for (int t = 0, end = chunk.steps; t < end; ++t) take(t, 0.0f);
  }

  FASTCROP_INLINE void scatter(float* map, int64_t block, const Block* values) const {
    const int live = live_channels(block), real = count;
    map += block * kBlock;
    if (live == kBlock) {
      for (int t = 0; t < real; ++t) values[t].store(map + offsets[t]);
    } else {
      for (int t = 0; t < real; ++t) std::memcpy(map + offsets[t], values[t].part, live * sizeof(float));
    }
  }

  // Fills chunk.dt, and meanwhile fetches the block's part of `maps` for the next chunk.
  template <bool kWithSlope, class... Maps>
  void compute_steps(int64_t block, Maps... maps) {
    const Block* weights = table(block);
    const float* low_rank = rows.data();
    multiply(
        chunk.steps, rank, parameter(block, rank), [&](int t, int r) { return low_rank[t * pitch + r]; },
        [&](int r) { return weights[r]; }, [&](int t, const Block& delta) { chunk.dt[t] = delta; });
    // The bias is in already, and adding -0 compiles to nothing.
    chunk.template apply_softplus<kWithSlope>(
        -0.0f, slope, [&](int t) FASTCROP_KEEP { (prefetch(maps + block * kBlock + upcoming[t]), ...); },
        [](int) {});
    chunk.find_longest([](int, const Block&) {});
  }

  void gather_input(int64_t block) {
    gather(p.x, block, [&](int t, const Block& value) { x[t] = value, chunk.dt_x[t] = chunk.dt[t] * value; });
  }

  void scan(int64_t block, Block* h) {
    compute_steps<false>(block, p.x, p.y);
    gather_input(block);
    Block y[kChunk];
    const Block skip = parameter(block, rank + 1);
    gather_sum(p.y, block, [&](int t, const Block& sum) { y[t] = sum + skip * x[t]; });
    for (int n = 0; n < states; ++n) h[n] = chunk.advance(h[n], A(block, n), coefficients(n), y);
    scatter(p.y, block, y);
  }

  // One state is so little arithmetic that separate passes over x and y would take a third of the time.
  void scan_one_state(int64_t block, Block& state) {
    compute_steps<false>(block, p.x, p.y);
    const float* input = p.x + block * kBlock;
    float* output = p.y + block * kBlock;
    const Coefficients at = coefficients(0);
    const Block skip = parameter(block, rank + 1);
    const bool first = direction == 0;
    Block h = state;
    chunk.for_each_decay(A(block, 0), [&](int t, const Block& decay) {
      const int64_t offset = offsets[t];
      const Block x = Block::load(input + offset), sum = first ? 0.0f : Block::load(output + offset);
      h = decay * h + chunk.dt[t] * x * at.B[t * at.stride];
      (sum + skip * x + h * at.C[t * at.stride]).store(output + offset);
    });
    state = h;
  }

  void record_checkpoints() {
    const int64_t chunks = ceil_div(length, kChunk);
    checkpoints.resize(chunks * group_states());
    std::fill_n(checkpoints.begin(), group_states(), 0.0f);
    for (int64_t index = 0; index + 1 < chunks; ++index) {
      enter_chunk(index * kChunk, (index + 1) * kChunk);
      for (int64_t block = first_block; block < end_block; ++block) {
        compute_steps<false>(block, p.x);
        gather_input(block);
        Block* h = &checkpoints[index * group_states() + (block - first_block) * states];
        Block* next = h + group_states();
        for (int n = 0; n < states; ++n) next[n] = chunk.advance(h[n], A(block, n), coefficients(n), nullptr);
      }
    }
  }

  void add_parameter_gradient(int64_t block, int row, const Block& gradient) const {
    float* target =
        p.d_parameters + (((worker * 4 + direction) * blocks + block) * table_rows() + row) * kBlock;
    (Block::load(target) + gradient).store(target);
  }

  void differentiate(int64_t block, const Block* h) {
    compute_steps<true>(block, p.x, p.dy, p.dx);
    gather_input(block);
    ChunkGradients<kChunk> grads(chunk.steps);
    gather(p.dy, block, [&](int t, const Block& value) { grads.dy[t] = value; });
    for (int n = 0; n < states; ++n) {
      Block dA = 0.0f;
      grads.add_state(chunk, h[n], A(block, n), coefficients(n), carried[(block - first_block) * states + n],
                      dA, &d_coefficients[n * kChunk], &d_coefficients[(states + n) * kChunk], nullptr);
      add_parameter_gradient(block, rank + 2 + n, dA * A(block, n));
    }

    Block d_delta[kChunk], dx[kChunk], d_bias = 0.0f, d_skip = 0.0f;
    const Block skip = parameter(block, rank + 1);
    gather_sum(p.dx, block, [&](int t, const Block& sum) {
      d_delta[t] = (grads.d_dt[t] + grads.d_dt_x[t] * x[t]) * slope[t];
      dx[t] = sum + grads.d_dt_x[t] * chunk.dt[t] + skip * grads.dy[t];
      d_bias += d_delta[t];
      d_skip += grads.dy[t] * x[t];
    });
    scatter(p.dx, block, dx);
    add_parameter_gradient(block, rank, d_bias);
    add_parameter_gradient(block, rank + 1, d_skip);
    differentiate_step_projection(block, d_delta);
  }

  void differentiate_step_projection(int64_t block, const Block* d_delta) {
    const float* low_rank = rows.data();
    multiply(
        rank, count, 0.0f, [&](int r, int t) { return low_rank[t * pitch + r]; },
        [&](int t) { return d_delta[t]; },
        [&](int r, const Block& sum) {
          if (r < rank) add_parameter_gradient(block, r, sum);
        });

    // Here the lanes run along the rank, so the sum over channels needs no shuffle.
    const int64_t padded_rank = round_up(rank, kBlock);
    const float* weights = p.padded_dt_weight + (direction * blocks + block) * kBlock * padded_rank;
    const float* scalars = reinterpret_cast<const float*>(d_delta);
    for (int r = 0; r < rank; r += kBlock) {
      float* target = d_rows.data() + r;
      multiply(
          chunk.steps, live_channels(block), 0.0f, [&](int t, int d) { return scalars[t * kBlock + d]; },
          [&](int d) { return Block::load(weights + d * padded_rank + r); },
          [&](int t, const Block& sum) {
            (Block::load(target + t * pitch) + sum).store(target + t * pitch);
          });
    }
  }

  void store_projection_gradient() {
    float* partial = p.d_projection + group * p.batch * length * 4 * p.projection_width;
    for (int t = 0; t < count; ++t) {
      float* row = &d_rows[t * pitch];
      for (int n = 0; n < 2 * states; ++n) row[rank + n] = total(d_coefficients[n * kChunk + t]);
    }
    for (int t = 0; t < count; ++t) {
      copy_row(&d_rows[t * pitch], p.projection_width, partial + projection_offset(pixels[t]));
    }
  }
};

template <void (Walker::*kPass)()>
Status run(const Problem& problem) {
  prefer_huge_pages(problem.y ? problem.y : problem.dx,
                    problem.batch * problem.height * problem.width * problem.channels * sizeof(float));
  return run_workers(problem.workers, [&](int worker) {
    Walker walker(problem, worker);
    walker.for_each_walk([&] { (walker.*kPass)(); });
  });
}

}  // namespace

FASTCROP_EXPORT int ss2d_forward(const Problem* problem) { return run<&Walker::forward>(*problem); }
FASTCROP_EXPORT int ss2d_backward(const Problem* problem) { return run<&Walker::backward>(*problem); }

}  // namespace fastcrop
