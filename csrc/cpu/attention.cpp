// Attention with a log-prior, which never stores more than a tile of weights. A worker takes a part of one
// head's queries and walks over the keys a tile at a time, with a key in each vector lane.

#include <algorithm>
#include <optional>
#include <vector>

#include "array.h"
#include "dropout.h"
#include "matrices.h"
#include "parallel.h"

namespace fastcrop {

// Mirrored by Problem in fastcrop/ops/attention/cpu.py.
struct AttentionProblem {
  int64_t batch, heads, queries, keys, size, v_size;
  int64_t parts, workers;   // a head's queries are shared out in `parts`
  int64_t seed, threshold;  // of dropout, which the least threshold turns off
  int64_t d_bias_by_query;
  double scale, gain;
  Array q, k, v, out, bias, d_out, dq;
  Array dk, dv;  // (batch, heads * parts, keys, size)
  Array d_bias;  // (batch, heads, queries or parts, keys)
  float* stats;  // (batch, heads, queries, shift and log-sum)
};

namespace {

constexpr int kKeys = 256, kQueries = 48;  // a tile
// Up to here, copying and transposing the keys costs more than it saves. They are read in place, in shorter
// tiles that stay in the first-level cache.
constexpr int kFewQueries = 16, kKeysForFew = 64;
constexpr int kWide = sizeof(Wide) / sizeof(float);

// One tile's keys or values, in the two forms that products need.
class KeyTile {
 public:
  KeyTile(const Array& array, int64_t size, int most_keys)
      : array(array),
        size(size),
        copy(round_up(most_keys, kBlock), size),
        columns(1, round_up(most_keys, kBlock) * size) {}

  void load(int64_t image, int64_t head, int64_t first, int count, bool few_queries) {
    keys = count, is_transposed = false;
    const char* source = array.at(image, head, first);
    if (few_queries && array.dtype == kFloat32 && array.strides[3] == sizeof(float) && size % kBlock == 0) {
      rows = {reinterpret_cast<const float*>(source), kBlock, array.strides[2] / int64_t(sizeof(float))};
      // Rows of split heads are too far apart for the processor to fetch ahead by itself.
      for (int key = 0; key < count; ++key) {
        for (int64_t d = 0; d < size; d += kBlock) __builtin_prefetch(row(key) + d, 0, 2);
      }
      return;
    }
    for (int key = 0; key < count; ++key) {
      Block(0.0f).store(copy[key] + (copy.blocks - 1) * kBlock);
      array.read(source + key * array.strides[2], size, copy[key]);
    }
    rows = as_right(copy);
  }

  // result = weights × this, or with `add`, result += that.
  void combine(const Rows& weights, int count, const Rows& result, int64_t first, bool add) const {
    multiply(as_left(weights), rows, count, copy.blocks, keys, result, first, add);
  }

  // result = each of `count` rows of `left`, from `first`, dotted with each key.
  void dot(const Rows& left, int64_t first, int count, const Rows& result) {
    if (count <= kFewQueries && !is_transposed) return dot_directly(left, first, count, result);
    if (!is_transposed) transpose();
    multiply(as_left(left, first), {columns[0], size * kBlock, kBlock}, count, ceil_div(keys, kBlock), size,
             result, 0, false);
  }

 private:
  const Array& array;
  const int64_t size;
  Rows copy, columns;  // the latter is (block of keys, size, kBlock)
  Right rows;
  int keys;
  bool is_transposed;

  const float* row(int key) const { return rows.data + std::min(key, keys - 1) * rows.depth_stride; }

  void transpose() {
    for (int first = 0; first < keys; first += kBlock) {
      rows_to_blocks([&](int lane) { return row(first + lane); }, size,
                     reinterpret_cast<Block*>(columns[0] + first * size));
    }
    is_transposed = true;
  }

  void dot_directly(const Rows& left, int64_t first, int count, const Rows& result) const {
    for (int key = 0; key < keys; key += 4) {
      const float* four[4] = {row(key), row(key + 1), row(key + 2), row(key + 3)};
      int i = 0;
      for (; i + 2 <= count; i += 2) dot_four<2>(left, first + i, four, result[i] + key, result.pitch);
      if (i < count) dot_four<1>(left, first + i, four, result[i] + key, result.pitch);
    }
  }

  template <int kRows>
  FASTCROP_INLINE void dot_four(const Rows& left, int64_t first, const float* const (&four)[4], float* result,
                                int64_t pitch) const {
    using One = Lanes<1>;
    Register sums[kRows][4] = {};
    for (int64_t d = 0; d < size; d += kLanes) {
      FASTCROP_UNROLL for (int j = 0; j < 4; ++j) {
        const One part = One::load(four[j] + d);
        FASTCROP_UNROLL for (int i = 0; i < kRows; ++i) {
          sums[i][j] = add_folded_product(sums[i][j], part, One::load(left[first + i] + d));
        }
      }
    }
    FASTCROP_UNROLL for (int i = 0; i < kRows; ++i) store_totals(sums[i], result + i * pitch);
  }
};

// What both passes do to reach a tile's logits.
class Pass {
 protected:
  explicit Pass(const AttentionProblem& problem)
      : p(problem),
        most_queries(ceil_div(p.queries, p.parts)),
        most_keys(std::min<int64_t>(most_queries <= kFewQueries ? kKeysForFew : kKeys, p.keys)),
        k(p.k, p.size, most_keys),
        v(p.v, p.v_size, most_keys),
        q(most_queries, p.size),
        weights(std::min<int64_t>(kQueries, most_queries), round_up(most_keys, kWide)) {
    if (p.threshold > INT16_MIN || p.gain != 1) dropout = {uint64_t(p.seed), int(p.threshold), float(p.gain)};
  }

  const AttentionProblem& p;
  const int64_t most_queries;
  const int most_keys;
  std::optional<Dropout> dropout;
  KeyTile k, v;
  Rows q, weights;  // q is scaled

  int64_t image, head, part, first_query, queries, first_key;
  int keys, padded_keys;
  alignas(64) float log_prior[kKeys], factors[kKeys];

  void enter_item(int64_t item) {
    part = item % p.parts, head = item / p.parts % p.heads, image = item / p.parts / p.heads;
    first_query = p.queries * part / p.parts;
    queries = p.queries * (part + 1) / p.parts - first_query;
    for (int64_t i = 0; i < queries; ++i) read_query(p.q, i, p.size, q[i], p.scale);
  }

  void read_query(const Array& array, int64_t i, int64_t size, float* row, float scale = 1) const {
    Block(0.0f).store(row + (size - 1) / kBlock * kBlock);
    array.read(array.at(image, head, first_query + i), size, row, scale);
  }

  float* stats(int64_t i) const {
    return p.stats + 2 * ((image * p.heads + head) * p.queries + first_query + i);
  }

  void enter_keys(int64_t first) {
    first_key = first, keys = std::min<int64_t>(most_keys, p.keys - first),
    padded_keys = round_up(keys, kWide);
    k.load(image, head, first, keys, queries <= kFewQueries);
    v.load(image, head, first, keys, queries <= kFewQueries);
    std::fill(log_prior, log_prior + keys, 0.0f);
    std::fill(log_prior + keys, log_prior + padded_keys, -INFINITY);
    if (p.bias.data) read_log_prior(0);
  }

  // These two prepare `log_prior` and `factors` for this part's query i.
  void enter_log_prior(int64_t i) {
    if (p.bias.strides[2]) read_log_prior(i);
  }

  void enter_dropout(int64_t i) {
    dropout->fill<kKeys>(image, head, first_query + i, first_key, round_up(padded_keys, 32), factors);
  }

  // Fills `products` with dot products, and its padding with zeros.
  void dot(KeyTile& tile, const Rows& left, int64_t first, int count, const Rows& products) const {
    tile.dot(left, first, count, products);
    for (int i = 0; keys < padded_keys && i < count; ++i)
      std::fill(products[i] + keys, products[i] + padded_keys, 0.0f);
  }

 private:
  void read_log_prior(int64_t i) {
    p.bias.read(p.bias.at(image, head, first_query + i, first_key), keys, log_prior);
  }
};

class Forward : Pass {
 public:
  explicit Forward(const AttentionProblem& p) : Pass(p), out(most_queries, p.v_size) {}

  void run(int64_t item) {
    enter_item(item);
    for (int64_t i = 0; i < queries; ++i) stats(i)[0] = -INFINITY, stats(i)[1] = 0;  // for now, peak and sum
    for (int64_t key = 0; key < p.keys; key += most_keys) {
      enter_keys(key);
      for (int64_t first = 0; first < queries; first += kQueries) {
        const int count = std::min<int64_t>(kQueries, queries - first);
        dot(k, q, first, count, weights);
        // Apart, so that one row's exponentials need not wait for its peak.
        for (int i = 0; i < count; ++i) raise_peak(first + i, weights[i]);
        for (int i = 0; i < count; ++i) exponentiate(first + i, weights[i]);
        v.combine(weights, count, out, first, key > 0);
      }
    }
    for (int64_t i = 0; i < queries; ++i) {
      const float sum = stats(i)[1] == 0 ? 1 : stats(i)[1];  // 0 only in a row with no key
      stats(i)[0] = shift(i), stats(i)[1] = std::log(sum);
      p.out.write(p.out.at(image, head, first_query + i), p.v_size, out[i], 1 / sum);
    }
  }

 private:
  Rows out;

  float shift(int64_t i) const { return stats(i)[0] == -INFINITY ? 0 : stats(i)[0]; }

  // Makes the products logits, and rescales what earlier tiles have summed if these hold a larger one.
  void raise_peak(int64_t i, float* row) {
    enter_log_prior(i);
    float& peak = stats(i)[0];
    Wide most = peak;
    for (int key = 0; key < padded_keys; key += kWide) {
      const Wide logits = Wide::load(row + key) + Wide::load(log_prior + key);
      logits.store(row + key);
      most = at_least(most, logits);
    }
    const float new_peak = largest(most);
    if (first_key > 0 && new_peak > peak) {
      const float decay = std::exp(peak - new_peak);
      stats(i)[1] *= decay;
      for (int64_t d = 0; d < p.v_size; d += kBlock) (Block::load(out[i] + d) * decay).store(out[i] + d);
    }
    peak = new_peak;
  }

  void exponentiate(int64_t i, float* row) {
    const float peak = shift(i);
    Register sum = {};
    for (int key = 0; key < padded_keys; key += kWide) {
      const Wide weight = exp_or_zero(Wide::load(row + key) - peak);
      weight.store(row + key);
      sum += weight.fold();
    }
    stats(i)[1] += total(sum);
    if (!dropout) return;
    enter_dropout(i);
    for (int key = 0; key < padded_keys; ++key) row[key] *= factors[key];
  }
};

class Backward : Pass {
 public:
  explicit Backward(const AttentionProblem& p)
      : Pass(p),
        d_out(most_queries, p.v_size),
        dq(most_queries, p.size),
        dk(most_keys, p.size),
        dv(most_keys, p.v_size),
        d_logits(std::min<int64_t>(kQueries, most_queries), round_up(most_keys, kWide)),
        means(most_queries) {}

  void run(int64_t item) {
    enter_item(item);
    for (int64_t i = 0; i < queries; ++i) {
      read_query(p.d_out, i, p.v_size, d_out[i]);
      read_query(p.out, i, p.v_size, dv[0]);
      Register sum = {};
      for (int64_t d = 0; d < p.v_size; d += kBlock) {
        sum = add_folded_product(sum, Block::load(d_out[i] + d), Block::load(dv[0] + d));
      }
      means[i] = total(sum);
    }
    for (int64_t key = 0; key < p.keys; key += most_keys) differentiate_keys(key);
    for (int64_t i = 0; i < queries; ++i)
      p.dq.write(p.dq.at(image, head, first_query + i), p.size, dq[i], p.scale);
  }

 private:
  Rows d_out, dq, dk, dv, d_logits;
  std::vector<float> means;  // of the weights' gradients, weighted

  void differentiate_keys(int64_t key) {
    enter_keys(key);
    float d_log_prior[kKeys] = {};
    for (int64_t first = 0; first < queries; first += kQueries) {
      const int count = std::min<int64_t>(kQueries, queries - first);
      dot(k, q, first, count, weights);
      dot(v, d_out, first, count, d_logits);
      for (int i = 0; i < count; ++i) {
        through_softmax(first + i, weights[i], d_logits[i]);
        if (p.d_bias.data && p.d_bias_by_query) {
          p.d_bias.write(p.d_bias.at(image, head, first_query + first + i, key), keys, d_logits[i]);
        } else if (p.d_bias.data) {
          for (int j = 0; j < keys; ++j) d_log_prior[j] += d_logits[i][j];
        }
      }
      multiply(transposed(weights), as_right(d_out, first), keys, dv.blocks, count, dv, 0, first > 0);
      multiply(transposed(d_logits), as_right(q, first), keys, dk.blocks, count, dk, 0, first > 0);
      k.combine(d_logits, count, dq, first, key > 0);
    }
    for (int j = 0; j < keys; ++j) {
      p.dk.write(p.dk.at(image, head * p.parts + part, key + j), p.size, dk[j]);
      p.dv.write(p.dv.at(image, head * p.parts + part, key + j), p.v_size, dv[j]);
    }
    if (p.d_bias.data && !p.d_bias_by_query)
      p.d_bias.write(p.d_bias.at(image, head, part, key), keys, d_log_prior);
  }

  // Turns products into the weights that dropout left, and the weights' gradients into the logits'.
  void through_softmax(int64_t i, float* row, float* d_row) {
    enter_log_prior(i);
    if (dropout) enter_dropout(i);
    const float shift = stats(i)[0], log_sum = stats(i)[1], mean = means[i];
    for (int key = 0; key < padded_keys; key += kWide) {
      const Wide weight = exp_or_zero(Wide::load(row + key) + Wide::load(log_prior + key) - shift - log_sum);
      const Wide survivor = dropout ? weight * Wide::load(factors + key) : weight;
      survivor.store(row + key);
      (survivor * Wide::load(d_row + key) - weight * mean).store(d_row + key);
    }
  }
};

template <class OnePass>
Status run(const AttentionProblem& p) {
  return run_workers(p.workers, [&](int worker) {
    OnePass pass(p);
    for_each_item(worker, p.workers, p.batch * p.heads * p.parts, [&](int64_t item) { pass.run(item); });
  });
}

}  // namespace

FASTCROP_EXPORT int attention_forward(const AttentionProblem* problem) { return run<Forward>(*problem); }
FASTCROP_EXPORT int attention_backward(const AttentionProblem* problem) {
  const int64_t rows = problem->batch * problem->heads * problem->parts * problem->keys;
  problem->dk.expect_writing(rows * problem->size), problem->dv.expect_writing(rows * problem->v_size);
  return run<Backward>(*problem);
}

}  // namespace fastcrop
