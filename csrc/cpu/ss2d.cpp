// The four-direction scan. A worker takes a group of one image's channel blocks and walks each direction
// a chunk at a time. A direction is only an order of visiting pixels: the map is never copied.

#include <algorithm>
#include <vector>

#include "chunk.h"
#include "parallel.h"

namespace fastcrop {

// Mirrored by Problem in fastcrop/ops/ss2d/cpu.py. Every array is contiguous fp32.
struct Problem {
  int64_t batch, height, width, channels, rank, states;
  int64_t projection_width, groups, workers;
  const float* x;           // (batch, H, W, D)
  const float* projection;  // (batch, H, W, 4, projection_width): low-rank step, B, C
  const float* parameters;  // (4, blocks, rank + 2 + states, kBlock): step weights, bias, skip, A
  float* y;                 // like x
  // Backward only:
  const float* dy;
  const float* dt_weight;  // (4, D, rank), both padded to kBlock
  float* dx;
  float* d_projection;  // (groups, *projection's shape)
  float* d_parameters;  // (workers, *parameters' shape), zeroed
};

namespace {

constexpr int kProductRows = 2 * kWideSteps;  // eight accumulators keep both multipliers busy

constexpr int64_t ceil_div(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }
constexpr int64_t round_up(int64_t n, int64_t unit) { return ceil_div(n, unit) * unit; }

// Calls emit(i, sum over j < depth of scalar(i, j) * vector(j)) for i below `rows`, rounded up.
template <class Scalar, class Vector, class Emit>
FASTCROP_INLINE void multiply(int rows, int depth, Scalar scalar, Vector vector, Emit emit) {
  for (int first = 0; first < rows; first += kProductRows) {
    Block sums[kProductRows];
    FASTCROP_UNROLL for (Block& sum : sums) sum = 0.0f;
    for (int j = 0; j < depth; ++j) {
      const Block column = vector(j);
      FASTCROP_UNROLL for (int i = 0; i < kProductRows; ++i) sums[i] += column * scalar(first + i, j);
    }
    FASTCROP_UNROLL for (int i = 0; i < kProductRows; ++i) emit(first + i, sums[i]);
  }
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
    const int64_t items = p.batch * p.groups;
    for (int64_t item = items * worker / p.workers; item < items * (worker + 1) / p.workers; ++item) {
      image = item / p.groups;
      group = item % p.groups;
      first_block = blocks * group / p.groups;
      end_block = blocks * (group + 1) / p.groups;
      for (direction = 0; direction < 4; ++direction) visit();
    }
  }

  void forward() {
    carried.assign(group_states(), 0.0f);
    for (int64_t start = 0; start < length; start += kChunk) {
      enter_chunk(start, start + kChunk);
      for (int64_t block = first_block; block < end_block; ++block) {
        enter_block<false>(block, p.x, p.y);
        Block y[kChunk];
        const Block skip = parameter(block, rank + 1);
        for (int t = 0; t < chunk.steps; ++t) y[t] = skip * x[t];
        Block* h = &carried[(block - first_block) * states];
        for (int n = 0; n < states; ++n) h[n] = chunk.advance(h[n], A(block, n), coefficients(n), y);
        merge_into(p.y, block, y);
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

  int64_t image, group, first_block, end_block;
  int direction;
  std::vector<Block> carried;      // (block, state): h going forward, its gradient going back
  std::vector<Block> checkpoints;  // (chunk, block, state): h entering each chunk

  int count;  // the chunk's real steps; the rest, past the sequence's end, have x = dy = 0
  int64_t pixels[kChunk], upcoming[kChunk];
  std::vector<float> rows, d_rows;       // (step, pitch): the chunk's projection
  std::vector<Register> d_coefficients;  // (B and C's states, step)
  Chunk chunk;
  Block x[kChunk], slope[kChunk];

  int64_t group_states() const { return (end_block - first_block) * states; }
  int64_t parameter_offset(int64_t block) const {
    return (direction * blocks + block) * (rank + 2 + states) * kBlock;
  }
  FASTCROP_INLINE Block parameter(int64_t block, int row) const {
    return Block::load(p.parameters + parameter_offset(block) + row * kBlock);
  }
  FASTCROP_INLINE Block A(int64_t block, int n) const { return parameter(block, rank + 2 + n); }
  Coefficients coefficients(int n) const { return {&rows[rank + n], &rows[rank + states + n], pitch}; }
  int64_t projection_offset(int t) const { return (pixels[t] * 4 + direction) * p.projection_width; }

  static FASTCROP_INLINE void copy_quads(float* target, const float* source, int64_t floats) {
    for (int64_t i = 0; i < floats; i += 4) std::memcpy(target + i, source + i, 4 * sizeof(float));
  }

  // The pixels of the chunk at `start`; steps outside the sequence repeat a pixel inside it.
  void locate(int64_t start, int64_t* found) const {
    const bool by_column = direction & 1, reversed = direction & 2;
    int64_t step = std::clamp<int64_t>(start, 0, length - 1), row = step % p.height, column = step / p.height;
    for (int t = 0; t < kChunk; ++t) {
      const int64_t pixel = by_column ? row * p.width + column : step;
      found[t] = image * length + (reversed ? length - 1 - pixel : pixel);
      if (step + 1 == length) continue;
      ++step;
      if (++row == p.height) row = 0, ++column;
    }
  }

  void enter_chunk(int64_t start, int64_t next_start) {
    count = std::min<int64_t>(kChunk, length - start);
    chunk.steps = round_up(count, kProductRows);
    locate(start, pixels);
    locate(next_start, upcoming);
    for (int t = 0; t < count; ++t) {
      copy_quads(&rows[t * pitch], p.projection + projection_offset(t), p.projection_width);
    }
    std::fill(rows.begin() + count * pitch, rows.begin() + chunk.steps * pitch, 0.0f);
  }

  int live_channels(int64_t block) const { return std::min<int64_t>(kBlock, p.channels - block * kBlock); }

  FASTCROP_INLINE void gather(const float* map, int64_t block, Block* values) const {
    const int live = live_channels(block);
    const int64_t stride = p.channels;
    map += block * kBlock;
    if (live == kBlock) {
      for (int t = 0; t < count; ++t) values[t] = Block::load(map + pixels[t] * stride);
    } else {
      std::fill_n(values, count, 0.0f);
      for (int t = 0; t < count; ++t) std::memcpy(values[t].part, map + pixels[t] * stride, live * sizeof(float));
    }
    std::fill(values + count, values + chunk.steps, 0.0f);
  }

  // The first direction writes the map and the others add to it.
  FASTCROP_INLINE void merge_into(float* map, int64_t block, Block* values) const {
    if (direction > 0) {
      Block earlier[kChunk];
      gather(map, block, earlier);
      for (int t = 0; t < count; ++t) values[t] += earlier[t];
    }
    const int live = live_channels(block);
    const int64_t stride = p.channels;
    map += block * kBlock;
    for (int t = 0, end = count; t < end; ++t) {
      if (live == kBlock) {
        values[t].store(map + pixels[t] * stride);
      } else {
        std::memcpy(map + pixels[t] * stride, values[t].part, live * sizeof(float));
      }
    }
  }

  // Computes the block's steps, and meanwhile fetches its part of `maps` for the next chunk.
  template <bool kWithSlope, class... Maps>
  void enter_block(int64_t block, Maps... maps) {
    gather(p.x, block, x);
    const float* weights = p.parameters + parameter_offset(block);
    const float* low_rank = rows.data();
    const Block bias = parameter(block, rank);
    multiply(
        chunk.steps, rank, [&](int t, int r) { return low_rank[t * pitch + r]; },
        [&](int r) { return Block::load(weights + r * kBlock); },
        [&](int t, const Block& delta) { chunk.dt[t] = delta + bias; });
    for (int t = 0, end = chunk.steps; t < end; t += kWideSteps) {
      FASTCROP_UNROLL for (int i = t; i < t + kWideSteps; ++i) {
        (__builtin_prefetch(maps + upcoming[i] * p.channels + block * kBlock, 0, 2), ...);
      }
      const Softplus<Wide> step = softplus(Wide::load(chunk.dt + t));
      step.value.store(chunk.dt + t);
      (step.value * Wide::load(x + t)).store(chunk.dt_x + t);
      if (kWithSlope) step.slope.store(slope + t);
    }
  }

  void record_checkpoints() {
    const int64_t chunks = ceil_div(length, kChunk);
    checkpoints.resize(chunks * group_states());
    std::fill_n(checkpoints.begin(), group_states(), 0.0f);
    for (int64_t index = 0; index + 1 < chunks; ++index) {
      enter_chunk(index * kChunk, (index + 1) * kChunk);
      for (int64_t block = first_block; block < end_block; ++block) {
        enter_block<false>(block, p.x);
        Block* h = &checkpoints[index * group_states() + (block - first_block) * states];
        Block* next = h + group_states();
        for (int n = 0; n < states; ++n) next[n] = chunk.advance(h[n], A(block, n), coefficients(n), nullptr);
      }
    }
  }

  void add_parameter_gradient(int64_t block, int row, const Block& gradient) const {
    const int64_t per_worker = 4 * blocks * (rank + 2 + states) * kBlock;
    float* target = p.d_parameters + worker * per_worker + parameter_offset(block) + row * kBlock;
    (Block::load(target) + gradient).store(target);
  }

  void differentiate(int64_t block, const Block* h) {
    enter_block<true>(block, p.x, p.dy, p.dx);
    ChunkGradients grads;
    gather(p.dy, block, grads.dy);
    std::fill_n(grads.d_dt, chunk.steps, 0.0f);
    std::fill_n(grads.d_dt_x, chunk.steps, 0.0f);
    for (int n = 0; n < states; ++n) {
      Block dA = 0.0f;
      grads.add_state(chunk, h[n], A(block, n), coefficients(n), carried[(block - first_block) * states + n], dA,
                      &d_coefficients[n * kChunk], &d_coefficients[(states + n) * kChunk]);
      add_parameter_gradient(block, rank + 2 + n, dA);
    }

    Block d_delta[kChunk], dx[kChunk], d_bias = 0.0f, d_skip = 0.0f;
    const Block skip = parameter(block, rank + 1);
    for (int t = 0; t < chunk.steps; ++t) {
      d_delta[t] = (grads.d_dt[t] + grads.d_dt_x[t] * x[t]) * slope[t];
      dx[t] = grads.d_dt_x[t] * chunk.dt[t] + skip * grads.dy[t];
      d_bias += d_delta[t];
      d_skip += grads.dy[t] * x[t];
    }
    merge_into(p.dx, block, dx);
    add_parameter_gradient(block, rank, d_bias);
    add_parameter_gradient(block, rank + 1, d_skip);
    differentiate_step_projection(block, d_delta);
  }

  void differentiate_step_projection(int64_t block, const Block* d_delta) {
    const float* low_rank = rows.data();
    multiply(
        rank, count, [&](int r, int t) { return low_rank[t * pitch + r]; }, [&](int t) { return d_delta[t]; },
        [&](int r, const Block& sum) {
          if (r < rank) add_parameter_gradient(block, r, sum);
        });

    // Here the lanes run along the rank, so the sum over channels needs no shuffle.
    const int64_t padded_rank = round_up(rank, kBlock);
    const float* weights = p.dt_weight + (direction * blocks + block) * kBlock * padded_rank;
    const float* scalars = reinterpret_cast<const float*>(d_delta);
    for (int r = 0; r < rank; r += kBlock) {
      float* target = d_rows.data() + r;
      multiply(
          chunk.steps, live_channels(block), [&](int t, int d) { return scalars[t * kBlock + d]; },
          [&](int d) { return Block::load(weights + d * padded_rank + r); },
          [&](int t, const Block& sum) { (Block::load(target + t * pitch) + sum).store(target + t * pitch); });
    }
  }

  void store_projection_gradient() {
    float* partial = p.d_projection + group * p.batch * length * 4 * p.projection_width;
    for (int t = 0; t < count; ++t) {
      float* row = &d_rows[t * pitch];
      for (int n = 0; n < 2 * states; ++n) row[rank + n] = total(d_coefficients[n * kChunk + t]);
    }
    for (int t = 0; t < count; ++t) {
      copy_quads(partial + projection_offset(t), &d_rows[t * pitch], p.projection_width);
    }
  }
};

template <void (Walker::*kPass)()>
Status run(const Problem& problem) {
  return run_workers(problem.workers, [&](int worker) {
    Walker walker(problem, worker);
    walker.for_each_walk([&] { (walker.*kPass)(); });
  });
}

}  // namespace

extern "C" {
__attribute__((visibility("default"))) int ss2d_forward(const Problem* problem) {
  return run<&Walker::forward>(*problem);
}
__attribute__((visibility("default"))) int ss2d_backward(const Problem* problem) {
  return run<&Walker::backward>(*problem);
}
}

}  // namespace fastcrop
