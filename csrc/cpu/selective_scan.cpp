// Mamba's one-dimensional scan. Its sequences run along memory, so a tile of a block of channels and a
// chunk of steps is transposed in registers on its way in and out.

#include <algorithm>
#include <memory>
#include <vector>

#include "array.h"
#include "parallel.h"
#include "transpose.h"

namespace fastcrop {

// Mirrored by Problem in fastcrop/ops/selective_scan/cpu.py. Arrays run along the steps with unit stride,
// and plain pointers are contiguous fp32.
struct ScanProblem {
  int64_t batch, dim, length, states, groups, softplus;
  int64_t parts, workers;                     // a group's channel blocks are shared out in `parts`
  Array u, delta, z, y, dy, du, d_delta, dz;  // (batch, dim, L)
  Array B, C, dB, dC;                         // (batch, groups, N, L)
  const float *A, *D, *delta_bias;
  float *last_state, *checkpoints;
  const float* d_last_state;
  float *dA, *dD, *d_bias;
};

namespace {

constexpr int kChunk = 64;            // CHUNK in triton_kernels/selective_scan/arguments.py
constexpr int kMaxColumns = 256 + 2;  // a table's rows at the most states

// A tile is more streams than the processor follows by itself, and has as many cache lines as steps.
struct Prefetch {
  uintptr_t corner, stride, quarter;  // not pointers, as the tile may reach past its array

  FASTCROP_INLINE void operator()(unsigned line) const {
    __builtin_prefetch(reinterpret_cast<void*>(corner + line / 4 * stride + line % 4 * quarter), 0, 2);
  }
};

// What backward adds up once every worker has finished, in a fixed order, so that results repeat.
class PartialGradients {
 public:
  explicit PartialGradients(const ScanProblem& problem)
      : p(problem),
        of_coefficients(new float[p.batch * p.groups * p.parts * 2 * p.states * p.length]),
        of_parameters(new float[p.batch * p.dim * (p.states + 2)]) {}

  // The row for B's state n or, from N on, for C's.
  float* coefficients(int64_t image, int64_t group, int64_t part, int64_t n) const {
    return &of_coefficients[(((image * p.groups + group) * p.parts + part) * 2 * p.states + n) * p.length];
  }

  // A's states, then D and the bias.
  float* parameters(int64_t image, int64_t channel) const {
    return &of_parameters[(image * p.dim + channel) * (p.states + 2)];
  }

  void add_up(int worker) const {
    for_each_item(worker, p.workers, p.batch * p.groups * 2 * p.states, [&](int64_t item) {
      const int64_t n = item % (2 * p.states), group = item / (2 * p.states) % p.groups,
                    image = item / (2 * p.states) / p.groups;
      float* sum = coefficients(image, group, 0, n);
      for (int64_t part = 1; part < p.parts; ++part) add(coefficients(image, group, part, n), p.length, sum);
      const Array& target = n < p.states ? p.dB : p.dC;
      target.write(target.at(image, group, n % p.states), p.length, sum);
    });
    const int64_t first = p.dim * worker / p.workers, end = p.dim * (worker + 1) / p.workers;
    for (int64_t image = 1; image < p.batch; ++image) {
      add(parameters(image, first), (end - first) * (p.states + 2), parameters(0, first));
    }
    for (int64_t channel = first; channel < end; ++channel) {
      const float* sums = parameters(0, channel);
      std::copy_n(sums, p.states, p.dA + channel * p.states);
      if (p.dD) p.dD[channel] = sums[p.states];
      if (p.d_bias) p.d_bias[channel] = sums[p.states + 1];
    }
  }

 private:
  const ScanProblem& p;
  std::unique_ptr<float[]> of_coefficients, of_parameters;

  static void add(const float* values, int64_t count, float* sums) {
    for (int64_t i = 0; i < count; ++i) sums[i] += values[i];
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
  void backward(const PartialGradients& partials) {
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
      store_coefficient_gradients(partials, first * kChunk, std::min(end * kChunk, p.length));
    }
    for (int64_t i = 0; i < blocks; ++i) {
      enter_block(first_block + i);
      store_columns(partials.parameters(image, channel), table_rows(), &d_table[i * table_rows()],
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
  std::vector<float> coefficient_rows;   // (B and C's states, step): copies, if padded or of bf16
  std::vector<Register> d_coefficients;  // (chunk, B and C's states, step)
  Chunk<kChunk> chunk;
  Block u[skewed(kChunk)], slope[skewed(kChunk)], z[skewed(kChunk)], y[skewed(kChunk)];

  int table_rows() const { return states + 2; }
  int64_t sequence() const { return image * p.dim + channel; }
  float* checkpoint(int64_t index) const { return p.checkpoints + (sequence() * chunks + index) * states; }
  bool copies_coefficients() const { return count < chunk.steps || p.B.dtype != kFloat32; }
  const float* coefficient_row(const Array& array, int n) const {
    return reinterpret_cast<const float*>(array.at(image, group, n, start));
  }
  Coefficients coefficients(int n) const {
    if (copies_coefficients())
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
    if (!copies_coefficients()) return;
    float* row = coefficient_rows.data();
    for (const Array* array : {&p.B, &p.C}) {
      for (int n = 0; n < states; ++n, row += kChunk) {
        array->read(array->at(image, group, n, start), count, row);
        std::fill(row + count, row + chunk.steps, 0.0f);
      }
    }
  }

  void look_ahead(int channels_on, int64_t index) {
    next_channel = std::min(channel + channels_on, p.dim - 1);
    next_start = index * kChunk;
  }

  Prefetch prefetch_next(const Array& array) const {
    if (!array.data) return {};
    return {uintptr_t(array.at(image, next_channel, next_start)), uintptr_t(array.strides[1]),
            uintptr_t(kChunk / 4 * array.strides[2])};
  }

  // Lanes past the last channel load zeros, and their results are dropped.
  void load_columns(const float* first, int64_t stride, Block* blocks, int columns) const {
    static constexpr float zeros[kMaxColumns] = {};
    rows_to_blocks([=, live = live](int lane) { return lane < live ? first + lane * stride : zeros; },
                   columns, blocks);
  }

  void store_columns(float* first, int64_t stride, const Block* blocks, int columns) const {
    float dropped[kMaxColumns];
    blocks_to_rows(blocks, columns,
                   [&, live = live](int lane) { return lane < live ? first + lane * stride : dropped; });
  }

  void load_tile(const Array& array, Block* tile) const {
    const char* corner = array.at(image, channel, start);
    if (array.dtype == kFloat32) {
      load_columns(reinterpret_cast<const float*>(corner), array.strides[1] / 4, tile, count);
    } else {
      float wide[kBlock][kChunk];
      for (int lane = 0; lane < live; ++lane) array.read(corner + lane * array.strides[1], count, wide[lane]);
      load_columns(wide[0], kChunk, tile, count);
    }
    std::fill(tile + count, tile + chunk.steps, 0.0f);
  }

  void store_tile(const Array& array, const Block* tile) const {
    char* corner = array.at(image, channel, start);
    if (array.dtype == kFloat32)
      return store_columns(reinterpret_cast<float*>(corner), array.strides[1] / 4, tile, count);
    float wide[kBlock][kChunk];
    store_columns(wide[0], kChunk, tile, count);
    for (int lane = 0; lane < live; ++lane) array.write(corner + lane * array.strides[1], count, wide[lane]);
  }

  void load_parameters(Block* rows) const {
    load_columns(p.A + channel * states, states, rows, states);
    for (int n = 0; n < states; ++n) rows[n] = at_least(rows[n], kLeastA);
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
      chunk.template apply_softplus<kBackward>(bias, slope, first, second);
    } else {
      for (int t = 0; t < steps; ++t) chunk.dt[t] += bias, slope[t] = 1.0f;
    }
    for (int t = p.softplus ? steps : 0; t < kChunk; ++t) first(t), second(t);

    for (int t = count; t < steps; ++t) chunk.dt[t] = slope[t] = 0.0f;  // padding leaves the state alone
    if (is_one_plain_state()) return chunk.find_longest([](int, const Block&) {});
    const bool needs_y = !kBackward || p.z.data;
    chunk.find_longest([&](int t, const Block& dt) {
      const Block input = u[t];
      chunk.dt_x[t] = dt * input;
      if (needs_y) y[t] = skip * input;
    });
    if (p.z.data) load_tile(p.z, z);
  }

  void scan_tile(const Block* parameters) {
    load_steps<false>(parameters);
    if (is_one_plain_state()) return scan_one_state(parameters);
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
    if (is_one_plain_state()) return differentiate_one_state(parameters, d_parameters, *adjoints, d_BC);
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

  // One state is so little arithmetic that the separate passes above, whose arrays overflow the first-level
  // cache, would take much of the time. These two leave their results in `u` and `slope`.
  bool is_one_plain_state() const { return states == 1 && !p.z.data; }

  void scan_one_state(const Block* parameters) {
    const Coefficients at = coefficients(0);
    const Block skip = parameters[1];
    Block h = carried[0];
    chunk.for_each_decay(parameters[0], [&](int t, const Block& decay) {
      const Block input = u[t], decayed = decay * h;
      h = decayed + chunk.dt[t] * input * at.B[t];
      u[t] = skip * input + h * at.C[t];
    });
    carried[0] = h;
    store_tile(p.y, u);
  }

  void differentiate_one_state(const Block* parameters, Block* d_parameters, Block& adjoint, Register* dB) {
    const Coefficients at = coefficients(0);
    const Block A = parameters[0], skip = parameters[1];
    Block *dy = y, *decays = z, *decayed = chunk.dt_x;  // all three are free here
    Register* dC = dB + kChunk;
    load_tile(p.dy, dy);
    Block h = entering[0];
    chunk.for_each_decay(A, [&](int t, const Block& decay) {
      const Block kept = decay * h;
      decays[t] = decay, decayed[t] = kept;
      h = kept + chunk.dt[t] * u[t] * at.B[t];
      dC[t] = add_folded_product(dC[t], dy[t], h);
    });
    Block g = adjoint, dA = 0.0f, d_skip = 0.0f, d_bias = 0.0f;
    for (int t = chunk.steps - 1; t >= 0; --t) {
      const Block dt = chunk.dt[t], input = u[t], d_output = dy[t];
      g += d_output * at.C[t];
      const Block d_exponent = g * decayed[t], d_dt_x = g * at.B[t];
      dB[t] = add_folded_product(dB[t], g, dt * input);
      g = g * decays[t];
      dA += d_exponent * dt, d_skip += d_output * input;
      d_bias += slope[t] = (d_exponent * A + d_dt_x * input) * slope[t];
      u[t] = d_dt_x * dt + skip * d_output;
    }
    adjoint = g;
    d_parameters[0] += dA, d_parameters[1] += d_skip, d_parameters[2] += d_bias;
    store_tile(p.du, u);
    store_tile(p.d_delta, slope);
  }

  void store_coefficient_gradients(const PartialGradients& partials, int64_t first, int64_t end) const {
    for (int n = 0; n < 2 * states; ++n) {
      float* row = partials.coefficients(image, group, part, n);
      for (int64_t step = first; step < end; step += kChunk) {
        const Register* sums = &d_coefficients[((step - first) / kChunk * 2 * states + n) * kChunk];
        store_totals(sums, std::min<int64_t>(kChunk, end - step), row + step);
      }
    }
  }
};

template <class Pass>
Status run(const ScanProblem& p, Pass pass) {
  for (const Array* output : {&p.y, &p.du, &p.d_delta, &p.dz})
    output->expect_writing(p.batch * p.dim * p.length);
  return run_workers(p.workers, [&](int worker) {
    Scanner scanner(p);
    for_each_item(worker, p.workers, p.batch * p.groups * p.parts, [&](int64_t item) {
      scanner.enter_item(item);
      pass(scanner);
    });
  });
}

}  // namespace

FASTCROP_EXPORT int selective_scan_forward(const ScanProblem* problem) {
  return run(*problem, [](Scanner& scanner) { scanner.forward(); });
}

FASTCROP_EXPORT int selective_scan_backward(const ScanProblem* problem) try {
  const PartialGradients partials(*problem);
  if (const Status status = run(*problem, [&](Scanner& scanner) { scanner.backward(partials); }))
    return status;
  return run_workers(problem->workers, [&](int worker) { partials.add_up(worker); });
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

}  // namespace fastcrop
