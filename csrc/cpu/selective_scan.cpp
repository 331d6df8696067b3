// Mamba's one-dimensional scan. Its sequences run along memory, so a tile of a block of channels and a
// chunk of steps is transposed in registers on its way in and out.

#include <algorithm>
#include <vector>

#include "pages.h"
#include "parallel.h"
#include "transpose.h"

namespace fastcrop {

// An array whose last dimension is contiguous.
struct Strided {
  float* data;
  int64_t strides[3];
};

// Mirrored by Problem in fastcrop/ops/selective_scan/cpu.py. Plain pointers are contiguous fp32.
struct ScanProblem {
  int64_t batch, dim, length, states, groups, softplus;
  int64_t parts, workers;  // a group's channel blocks are shared out in `parts`
  Strided u, delta, B, C, z, y, dy, du, d_delta, dz;
  const float *A, *D, *delta_bias;
  float *last_state, *checkpoints;
  const float* d_last_state;
  float* d_coefficients;  // (batch, groups, parts, B and C's states, length)
  float* d_parameters;    // (batch, dim, states + 2): A, D, the bias
};

namespace {

constexpr int kChunk = 64;            // CHUNK in arguments.py
constexpr int kMaxColumns = 256 + 2;  // a table's rows at the most states

// A tile is more streams than the processor follows by itself, and has as many cache lines as steps.
struct Prefetch {
  uintptr_t corner, stride;  // not pointers, as the tile may reach past its array

  FASTCROP_INLINE void operator()(unsigned line) const {
    __builtin_prefetch(reinterpret_cast<void*>(corner + line / 4 * stride + line % 4 * 64), 0, 2);
  }
};

class Scanner {
 public:
  explicit Scanner(const ScanProblem& problem)
      : p(problem),
        states(p.states),
        group_size(p.dim / p.groups),
        chunks(ceil_div(p.length, kChunk)),
        coefficient_rows(2 * states * kChunk) {}

  void enter_item(int64_t item) {
    part = item % p.parts;
    group = item / p.parts % p.groups;
    image = item / p.parts / p.groups;
    const int64_t blocks = ceil_div(group_size, kBlock);
    first_block = blocks * part / p.parts;
    end_block = blocks * (part + 1) / p.parts;
  }

  void forward() {
    table.resize(table_rows());
    carried.resize(states);
    for (int64_t block = first_block; block < end_block; ++block) {
      enter_block(block);
      load_parameters(table.data());
      std::fill(carried.begin(), carried.end(), 0.0f);
      for (int64_t index = 0; index < chunks; ++index) {
        enter_chunk(index);
        const bool last = index + 1 == chunks;
        look_ahead(last ? kBlock : 0, last ? 0 : index + 1);
        store_columns(checkpoint(index), chunks * states, carried.data(), states);
        scan_tile(table.data());
      }
      store_columns(p.last_state + sequence() * states, states, carried.data(), states);
    }
  }

  // Spans of steps are the outer loop, so that B's and C's gradients are totalled over lanes only once.
  void backward() {
    const int64_t blocks = end_block - first_block;
    table.resize(blocks * table_rows());
    d_table.assign(blocks * table_rows(), 0.0f);
    carried.assign(blocks * states, 0.0f);
    entering.resize(states);
    for (int64_t i = 0; i < blocks; ++i) {
      enter_block(first_block + i);
      load_parameters(&table[i * table_rows()]);
      if (p.d_last_state)
        load_columns(p.d_last_state + sequence() * states, states, &carried[i * states], states);
    }
    const int64_t span = std::max(1, 16 / states);  // chunks whose unsummed gradients fit the cache
    for (int64_t end = chunks; end > 0; end -= span) {
      const int64_t first = std::max<int64_t>(0, end - span);
      d_coefficients.assign((end - first) * 2 * states * kChunk, Register{});
      for (int64_t i = 0; i < blocks; ++i) {
        enter_block(first_block + i);
        for (int64_t index = end - 1; index >= first; --index) {
          enter_chunk(index);
          look_ahead(index > first ? 0 : kBlock, index > first ? index - 1 : end - 1);
          load_columns(checkpoint(index), chunks * states, entering.data(), states);
          differentiate_tile(&table[i * table_rows()], &d_table[i * table_rows()], &carried[i * states],
                             &d_coefficients[(index - first) * 2 * states * kChunk]);
        }
      }
      store_coefficient_gradients(first * kChunk, std::min(end * kChunk, p.length));
    }
    for (int64_t i = 0; i < blocks; ++i) {
      enter_block(first_block + i);
      store_columns(p.d_parameters + sequence() * table_rows(), table_rows(), &d_table[i * table_rows()],
                    table_rows());
    }
  }

 private:
  const ScanProblem& p;
  const int states;
  const int64_t group_size, chunks;

  int64_t image, group, part, first_block, end_block;
  std::vector<Block> table, d_table;  // (block, row): A, D, the bias
  std::vector<Block> carried;         // (block, state): h going forward, its gradient going back
  std::vector<Block> entering;        // (state)

  int64_t channel, start;                // the tile's corner
  int64_t next_channel, next_start;      // the next tile's
  int live, count;                       // its real channels and steps
  std::vector<float> coefficient_rows;   // (B and C's states, step): copies, where the chunk is padded
  std::vector<Register> d_coefficients;  // (chunk, B and C's states, step)
  Chunk<kChunk> chunk;
  Block u[skewed(kChunk)], slope[skewed(kChunk)], z[skewed(kChunk)], y[skewed(kChunk)];

  int table_rows() const { return states + 2; }
  int64_t sequence() const { return image * p.dim + channel; }
  float* checkpoint(int64_t index) const { return p.checkpoints + (sequence() * chunks + index) * states; }
  const float* coefficient_row(const Strided& array, int n) const {
    return corner(array, group, start) + n * array.strides[2];
  }
  Coefficients coefficients(int n) const {
    if (count < chunk.steps)
      return {&coefficient_rows[n * kChunk], &coefficient_rows[(states + n) * kChunk], 1};
    return {coefficient_row(p.B, n), coefficient_row(p.C, n), 1};
  }

  void enter_block(int64_t block) {
    channel = group * group_size + block * kBlock;
    live = std::min<int64_t>(kBlock, group_size - block * kBlock);
  }

  void enter_chunk(int64_t index) {
    start = index * kChunk;
    count = std::min<int64_t>(kChunk, p.length - start);
    chunk.steps = round_up(count, kWideSteps);
    if (count == chunk.steps) return;
    float* row = coefficient_rows.data();
    for (const Strided* array : {&p.B, &p.C}) {
      for (int n = 0; n < states; ++n, row += kChunk) {
        std::fill(std::copy_n(coefficient_row(*array, n), count, row), row + chunk.steps, 0.0f);
      }
    }
  }

  void look_ahead(int channels_on, int64_t index) {
    next_channel = std::min(channel + channels_on, p.dim - 1);
    next_start = index * kChunk;
  }

  Prefetch prefetch_next(const Strided& array) const {
    if (!array.data) return {};
    return {uintptr_t(corner(array, next_channel, next_start)), sizeof(float) * array.strides[1]};
  }

  // Lanes past the last channel load zeros, and their results are dropped.
  void load_columns(const float* first, int64_t stride, Block* blocks, int columns) const {
    static constexpr float zeros[kMaxColumns] = {};
    const float* rows[kBlock];
    for (int lane = 0; lane < kBlock; ++lane) rows[lane] = lane < live ? first + lane * stride : zeros;
    rows_to_blocks(rows, columns, blocks);
  }

  void store_columns(float* first, int64_t stride, const Block* blocks, int columns) const {
    float dropped[kMaxColumns], *rows[kBlock];
    for (int lane = 0; lane < kBlock; ++lane) rows[lane] = lane < live ? first + lane * stride : dropped;
    blocks_to_rows(blocks, columns, rows);
  }

  float* corner(const Strided& array, int64_t first_channel, int64_t first_step) const {
    return array.data + image * array.strides[0] + first_channel * array.strides[1] + first_step;
  }

  void load_tile(const Strided& array, Block* tile) const {
    load_columns(corner(array, channel, start), array.strides[1], tile, count);
    std::fill(tile + count, tile + chunk.steps, 0.0f);
  }

  void store_tile(const Strided& array, const Block* tile) const {
    store_columns(corner(array, channel, start), array.strides[1], tile, count);
  }

  void load_parameters(Block* rows) const {
    load_columns(p.A + channel * states, states, rows, states);
    rows[states] = rows[states + 1] = 0.0f;
    if (p.D) load_columns(p.D + channel, 1, rows + states, 1);
    if (p.delta_bias) load_columns(p.delta_bias + channel, 1, rows + states + 1, 1);
  }

  // Also starts y, at D u, and meanwhile fetches the next tile.
  template <bool kBackward>
  void load_steps(const Block* parameters) {
    load_tile(p.u, u);
    load_tile(p.delta, chunk.dt);
    const Block skip = parameters[states], bias = parameters[states + 1];
    const int steps = chunk.steps;
    for (int t = 0; t < steps; ++t) chunk.dt[t] += bias;

    // Spread over both passes, the requests seldom fill the processor's queue.
    const Prefetch next_u = prefetch_next(p.u), next_delta = prefetch_next(p.delta),
                   next_y = prefetch_next(kBackward ? p.dy : p.y), next_du = prefetch_next(p.du),
                   next_d_delta = prefetch_next(p.d_delta);
    const auto first = [=](int t) FASTCROP_KEEP { next_u(t), next_y(t); };
    const auto second = [=](int t) FASTCROP_KEEP {
      next_delta(t);
      if (kBackward) next_du(t), next_d_delta(t);
    };
    if (p.softplus) {
      chunk.template apply_softplus<kBackward>(slope, first, second);
    } else if (kBackward) {
      std::fill_n(slope, steps, 1.0f);
    }
    for (int t = p.softplus ? steps : 0; t < kChunk; ++t) first(t), second(t);

    for (int t = count; t < steps; ++t) chunk.dt[t] = slope[t] = 0.0f;  // padding leaves the state alone
    chunk.find_longest();
    for (int t = 0; t < steps; ++t) chunk.dt_x[t] = chunk.dt[t] * u[t];
    for (int t = 0; (!kBackward || p.z.data) && t < steps; ++t) y[t] = skip * u[t];
    if (p.z.data) load_tile(p.z, z);
  }

  void scan_tile(const Block* parameters) {
    load_steps<false>(parameters);
    for (int n = 0; n < states; ++n)
      carried[n] = chunk.advance(carried[n], parameters[n], coefficients(n), y);
    for (int t = 0; p.z.data && t < chunk.steps; t += kWideSteps) {
      const Wide gate = Wide::load(z + t);
      (Wide::load(y + t) * gate * sigmoid(gate)).store(y + t);
    }
    store_tile(p.y, y);
  }

  void differentiate_tile(const Block* parameters, Block* d_parameters, Block* adjoints, Register* d_BC) {
    load_steps<true>(parameters);
    ChunkGradients<kChunk> grads(chunk.steps);
    load_tile(p.dy, grads.dy);
    for (int t = 0; p.z.data && t < chunk.steps; t += kWideSteps) {
      const Wide gate = Wide::load(z + t), s = sigmoid(gate), dy = Wide::load(grads.dy + t) * s;
      (dy * gate).store(grads.dy + t);
      (dy * (1.0f + gate * (1.0f - s))).store(z + t);  // dz, but for the factor y
    }
    for (int n = 0; n < states; ++n) {
      grads.add_state(chunk, entering[n], parameters[n], coefficients(n), adjoints[n], d_parameters[n],
                      d_BC + n * kChunk, d_BC + (states + n) * kChunk, p.z.data ? y : nullptr);
    }
    if (p.z.data) {
      for (int t = 0; t < count; ++t) z[t] = z[t] * y[t];
      store_tile(p.dz, z);
    }

    Block *d_delta = grads.d_dt, *du = grads.d_dt_x, d_skip = 0.0f, d_bias = 0.0f;
    const Block skip = parameters[states];
    for (int t = 0, end = count; t < end; ++t) {
      d_bias += d_delta[t] = (grads.d_dt[t] + grads.d_dt_x[t] * u[t]) * slope[t];
      du[t] = grads.d_dt_x[t] * chunk.dt[t] + skip * grads.dy[t];
      d_skip += grads.dy[t] * u[t];
    }
    d_parameters[states] += d_skip;
    d_parameters[states + 1] += d_bias;
    store_tile(p.du, du);
    store_tile(p.d_delta, d_delta);
  }

  void store_coefficient_gradients(int64_t first, int64_t end) const {
    float* row = p.d_coefficients + ((image * p.groups + group) * p.parts + part) * 2 * states * p.length;
    for (int n = 0; n < 2 * states; ++n, row += p.length) {
      for (int t = 0; t < end - first; ++t) {
        row[first + t] = total(d_coefficients[(t / kChunk * 2 * states + n) * kChunk + t % kChunk]);
      }
    }
  }
};

template <void (Scanner::*kPass)()>
Status run(const ScanProblem& p) {
  prefer_huge_pages({p.y.data, p.du.data, p.d_delta.data, p.dz.data}, p.batch * p.dim * p.length);
  return run_workers(p.workers, [&](int worker) {
    Scanner scanner(p);
    for_each_item(worker, p.workers, p.batch * p.groups * p.parts, [&](int64_t item) {
      scanner.enter_item(item);
      (scanner.*kPass)();
    });
  });
}

}  // namespace

FASTCROP_EXPORT int selective_scan_forward(const ScanProblem* problem) {
  return run<&Scanner::forward>(*problem);
}
FASTCROP_EXPORT int selective_scan_backward(const ScanProblem* problem) {
  return run<&Scanner::backward>(*problem);
}

}  // namespace fastcrop
