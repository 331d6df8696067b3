// Biased attention that never stores its weights. A block owns 64 rows, 16 in each warp's registers, and
// sweeps over the other side in tiles of 32 through shared memory. It owns queries for the output and dq,
// and keys for dk and dv, so no two blocks add to one number. Heads of any size are taken in slabs of 64
// columns; a block makes one slab of its results.
#include "dropout.h"
#include "fragments.h"

namespace fastcrop {
namespace {

constexpr int kThreads = 128, kOwned = 16 * kThreads / kWarp;
constexpr int kTile = 32, kSlab = 64;
constexpr int kItems = kTile / 2;
using Scores = Fragment<kTile>;
using Slab = Fragment<kSlab>;
using Tile = Floats<8>[kTile][kSlab / 8 + 1];  // padded, to spread its rows over the banks

struct alignas(16) Query {
  float shift, log_sum;
  float mean_d;  // of the weights' gradients, under the weights: d_out . out
};

// Mirrors fastcrop/ops/attention/cuda.py. Arrays are (batch, heads, rows, columns).
struct Problem {
  int64_t batch;
  int heads, queries, keys, size, v_size;
  int d_bias_by_key;  // whether d_bias has one row, the sum over queries
  float scale;
  Dropout dropout;
  Array q, k, v, out, d_out, dq, dk, dv;
  Array bias, d_bias;  // the log prior and its gradient, in fp32
  float* stats;        // (batch, heads, queries, 2): shift and log_sum
  Query* summaries;    // (batch, heads, queries rounded up to kOwned), from one backward kernel to the next
};

// One head of an array. Reading past its edges gives zeros.
struct Matrix {
  const Array& array;
  char* origin;
  int rows, columns;

  FASTCROP_DEVICE Eight fetch(int row, int left) const {
    return {array, at(row, left), array.stride[3], row < rows ? columns - left : 0};
  }

  template <int Columns>
  FASTCROP_DEVICE Fragment<Columns> load(int top, int left) const {
    const Items items = fragment(top, left);
    return widen(array.dtype,
                 gather<Columns / 2>(array.dtype, items, [&](int i) { return items.inside(i); }));
  }

  template <int K>
  FASTCROP_DEVICE void store(int top, int left, const Floats<K>& values) const {
    const Items items = fragment(top, left);
    scatter(array.dtype, narrow(array.dtype, values), items, [&](int i) { return items.inside(i); });
  }

  // A thread's items of a fragment.
  struct Items {
    char* first;
    int64_t row_stride, column_stride;
    int height, width;

    static FASTCROP_DEVICE int down(int i) { return row_of(i) - row_of(0); }
    static FASTCROP_DEVICE int across(int i) { return column_of(i) - column_of(0); }
    FASTCROP_DEVICE char* operator()(int i) const {
      return first + down(i) * row_stride + across(i) * column_stride;
    }
    FASTCROP_DEVICE bool inside(int i) const { return across(i) < (down(i) < height ? width : 0); }
  };

  FASTCROP_DEVICE Items fragment(int top, int left, bool transposed = false) const {
    const int row = top + row_of(0), column = left + column_of(0);
    if (transposed) return {at(column, row), array.stride[3], array.stride[2], columns - row, rows - column};
    return {at(row, column), array.stride[2], array.stride[3], rows - row, columns - column};
  }

  FASTCROP_DEVICE char* at(int row, int column) const {
    return origin + row * array.stride[2] + column * array.stride[3];
  }
};

enum Pass { kForward, kByQuery, kByKey };

template <Pass P>
__host__ FASTCROP_DEVICE int result_slabs(const Problem& p) {
  return ceil_div(P == kForward || (P == kByKey && p.v_size > p.size) ? p.v_size : p.size, kSlab);
}

// Side 0 pairs q with k, and side 1 d_out with v.
template <Pass P>
class Sweep {
 public:
  int64_t item;
  int head, top, left;  // the last two place the warp's slab of results
  int first = 0;        // of the current tile's rows

  FASTCROP_DEVICE explicit Sweep(const Problem& problem) : p(problem) {
    unsigned index = blockIdx.x;
    left = kSlab * peel(index, result_slabs<P>(p));
    top = kOwned * peel(index, ceil_div(owned(), kOwned)) + threadIdx.x / kWarp * 16;
    head = peel(index, p.heads);
    item = index;
  }

  FASTCROP_DEVICE int owned() const { return P == kByKey ? p.keys : p.queries; }
  FASTCROP_DEVICE int swept() const { return P == kByKey ? p.queries : p.keys; }
  FASTCROP_DEVICE int query(int i) const { return P == kByKey ? first + column_of(i) : top + row_of(i); }
  FASTCROP_DEVICE int key(int i) const { return P == kByKey ? top + row_of(i) : first + column_of(i); }
  FASTCROP_DEVICE float* stats(int i) const {
    return p.stats + 2 * ((item * p.heads + head) * p.queries + query(i));
  }
  FASTCROP_DEVICE Query* summaries() const {
    return p.summaries + (item * p.heads + head) * ceil_div(p.queries, kOwned) * kOwned;
  }
  FASTCROP_DEVICE bool speaks_for_row() const { return left == 0 && threadIdx.x % 4 == 0; }
  FASTCROP_DEVICE Matrix matrix(const Array& array, int rows, int columns) const {
    return {array, array.at(item, head), rows, columns};
  }

  // Gives the tile's logits and, backward, d_out v^T. Leaves this block's slab of it in shared memory.
  FASTCROP_DEVICE void visit(Scores& logits, Scores& d_weights) {
    const int last = (max(p.size, P == kForward ? 1 : p.v_size) - 1) / kSlab * kSlab;
    logits = d_weights = {};
    FASTCROP_ROLLED for (int column = 0; column <= last + (left == last ? 0 : kSlab); column += kSlab) {
      stage(column <= last ? column : left);
      if (column > last) break;
      FASTCROP_UNROLL for (int side = 0; side < (P == kForward ? 1 : 2); ++side) {
        const Matrix own = operand(side, P == kByKey);
        if (first == 0 || last > 0) held[side] = own.template load<kSlab>(top, column);
        const auto transposed = [&](int k, int n) { return element(side, n, k); };
        multiply(side ? d_weights : logits, held[side], transposed, own.columns - column, kTile, p.q.dtype);
      }
    }
    const Scores bias = log_prior();
    logits = each<kItems>([&](int i) { return fmaf(logits[i], p.scale, bias[i]); });
  }

  // result += weights times the tile's slab
  FASTCROP_DEVICE void accumulate(Slab& result, Scores weights, int side) const {
    if (on_tensor_cores(p.q.dtype)) weights = each<kItems>([&](int i) { return to_tf32(weights[i]); });
    const int width = (side ? p.v_size : p.size) - left;
    multiply(
        result, weights, [&](int k, int n) { return element(side, k, n); }, kTile, width, p.q.dtype);
  }

  // One draw serves all of a thread's keys, whichever side it owns.
  FASTCROP_DEVICE Scores dropout_factors() const {
    return each<kItems>(
        [&](int i) { return p.dropout.factor(p.dropout.draw(item, head, query(i), key(0)), key(i)); });
  }

 private:
  const Problem& p;
  Tile (&tiles)[2] = shared<Tile[2]>();
  Slab held[2];

  FASTCROP_DEVICE float element(int side, int row, int column) const {
    return reinterpret_cast<const float*>(tiles[side][row])[column];
  }

  FASTCROP_DEVICE Matrix operand(int side, bool of_keys) const {
    const Array& array = of_keys ? (side ? p.v : p.k) : (side ? p.d_out : p.q);
    return matrix(array, of_keys ? p.keys : p.queries, side ? p.v_size : p.size);
  }

  FASTCROP_DEVICE void stage(int column) const {
    constexpr int kAcross = kSlab / 8, kHalf = kTile / 2;
    static_assert(kAcross * kHalf == kThreads);
    const int row = threadIdx.x / kAcross, x = threadIdx.x % kAcross;
    const auto fetch = [&](int side, int down) {
      return operand(side, P != kByKey).fetch(first + row + down, column + 8 * x);
    };
    const Eight bits[2][2] = {{fetch(0, 0), fetch(0, kHalf)}, {fetch(1, 0), fetch(1, kHalf)}};
    __syncthreads();
    FASTCROP_UNROLL for (int i = 0; i < 4; ++i) {
      tiles[i / 2][row + i % 2 * kHalf][x] = bits[i / 2][i % 2].widened(p.q.dtype);
    }
    __syncthreads();
  }

  // -inf past either edge.
  FASTCROP_DEVICE Scores log_prior() const {
    const auto items = matrix(p.bias, p.queries, p.keys).fragment(top, first, P == kByKey);
    if (!p.bias.data) return each<kItems>([&](int i) { return items.inside(i) ? 0.0f : -INFINITY; });
    return each<kItems>([&](int i) {
      const float* const at = reinterpret_cast<const float*>(items(i));
      return items.inside(i) ? __ldg(at) : -INFINITY;
    });
  }
};

FASTCROP_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2E); }

// Over the thread's items in one of its two rows.
template <int K>
FASTCROP_DEVICE float sum_in_row(const Floats<K>& x, int half) {
  return sum(each<K / 2>([&](int i) { return x[i / 2 * 4 + 2 * half + i % 2]; }));
}

__global__ void __launch_bounds__(kThreads, 2) attention_outputs(const Problem p) {
  Sweep<kForward> sweep(p);
  Slab out = {};
  float largest[2] = {-INFINITY, -INFINITY}, shift[2] = {}, total[2] = {};
  for (; sweep.first < p.keys; sweep.first += kTile) {
    Scores logits, unused;
    sweep.visit(logits, unused);
    const auto rescale = each<2>([&](int half) {
      const float before = largest[half];
      float& most = largest[half];
      FASTCROP_UNROLL for (int i = 0; i < kItems; ++i) most =
          half_of(i) == half ? fmaxf(most, logits[i]) : most;
      FASTCROP_UNROLL for (int step = 1; step < 4; step *= 2) most =
          fmaxf(most, __shfl_xor_sync(kAllLanes, most, step));
      shift[half] = most == -INFINITY ? 0.0f : most;  // no key so far
      return fast_exp(before - shift[half]);
    });
    Scores weights = each<kItems>([&](int i) { return fast_exp(logits[i] - shift[half_of(i)]); });
    FASTCROP_UNROLL for (int half = 0; half < 2; ++half) total[half] =
        total[half] * rescale[half] + sum_in_row(weights, half);
    if (p.dropout.seed) weights = weights * sweep.dropout_factors();
    out = each<kSlab / 2>([&](int i) { return out[i] * rescale[half_of(i)]; });
    sweep.accumulate(out, weights, 1);
  }
  const auto inverse = each<2>([&](int half) {
    float whole = sum_over_lanes<4>(total[half]);
    if (whole == 0) whole = 1;
    if (sweep.speaks_for_row() && sweep.query(2 * half) < p.queries) {
      float* const stats = sweep.stats(2 * half);
      stats[0] = shift[half], stats[1] = logf(whole);
    }
    return __fdividef(1, whole);
  });
  out = each<kSlab / 2>([&](int i) { return out[i] * inverse[half_of(i)]; });
  sweep.matrix(p.out, p.queries, p.v_size).store(sweep.top, sweep.left, out);
}

// Turns the logits into the weights after dropout, and `d` from those weights' gradients into the logits'.
template <Pass P, class Summary>
FASTCROP_DEVICE void differentiate(const Problem& p, const Sweep<P>& sweep, Scores& logits, Scores& d,
                                   Summary summary) {
  const Scores weights =
      each<kItems>([&](int i) { return fast_exp((logits[i] - summary(i).shift) - summary(i).log_sum); });
  logits = weights;
  if (p.dropout.seed) {
    const Scores factors = sweep.dropout_factors();
    logits = weights * factors, d = d * factors;
  }
  d = each<kItems>([&](int i) { return weights[i] * (d[i] - summary(i).mean_d); });
}

FASTCROP_DEVICE Slab scaled(const Slab& x, float scale) {
  return each<kSlab / 2>([&](int i) { return x[i] * scale; });
}

__global__ void __launch_bounds__(kThreads, 2) attention_query_gradients(const Problem p) {
  Sweep<kByQuery> sweep(p);
  Scores products = {};
  FASTCROP_ROLLED for (int left = 0; left < p.v_size; left += kTile) {
    const auto load = [&](const Array& array) {
      return sweep.matrix(array, p.queries, p.v_size).load<kTile>(sweep.top, left);
    };
    add_product(products, load(p.out), load(p.d_out));
  }
  const auto summaries = each<2>([&](int half) {
    Query summary = {0, 0, sum_over_lanes<4>(sum_in_row(products, half))};
    if (sweep.query(2 * half) < p.queries)
      summary.shift = sweep.stats(2 * half)[0], summary.log_sum = sweep.stats(2 * half)[1];
    if (sweep.speaks_for_row()) sweep.summaries()[sweep.query(2 * half)] = summary;
    return summary;
  });

  Slab dq = {};
  for (; sweep.first < p.keys; sweep.first += kTile) {
    Scores weights, d;
    sweep.visit(weights, d);
    differentiate(p, sweep, weights, d, [&](int i) { return summaries[half_of(i)]; });
    sweep.accumulate(dq, d, 0);
    if (p.d_bias.data && !p.d_bias_by_key && sweep.left == 0) {
      sweep.matrix(p.d_bias, p.queries, p.keys).store(sweep.top, sweep.first, d);
    }
  }
  sweep.matrix(p.dq, p.queries, p.size).store(sweep.top, sweep.left, scaled(dq, p.scale));
}

__global__ void __launch_bounds__(kThreads, 2) attention_key_gradients(const Problem p) {
  Sweep<kByKey> sweep(p);
  Slab dk = {}, dv = {};
  float d_bias[2] = {};
  for (; sweep.first < p.queries; sweep.first += kTile) {
    Scores weights, d;
    sweep.visit(weights, d);
    const Query* const summaries = sweep.summaries() + sweep.query(0);
    differentiate(p, sweep, weights, d, [&](int i) { return summaries[column_of(i) - column_of(0)]; });
    sweep.accumulate(dv, weights, 1);
    sweep.accumulate(dk, d, 0);
    FASTCROP_UNROLL for (int half = 0; half < 2; ++half) d_bias[half] += sum_in_row(d, half);
  }
  sweep.matrix(p.dk, p.keys, p.size).store(sweep.top, sweep.left, scaled(dk, p.scale));
  sweep.matrix(p.dv, p.keys, p.v_size).store(sweep.top, sweep.left, dv);
  FASTCROP_UNROLL for (int half = 0; half < 2; ++half) {
    const float total = sum_over_lanes<4>(d_bias[half]);
    if (p.d_bias_by_key && sweep.speaks_for_row() && sweep.key(2 * half) < p.keys) {
      *reinterpret_cast<float*>(p.d_bias.at(sweep.item, sweep.head, 0, sweep.key(2 * half))) = total;
    }
  }
}

template <Pass P>
void launch(void (*kernel)(Problem), const Problem& p, Queue& queue) {
  const int owners = ceil_div(P == kByKey ? p.keys : p.queries, kOwned);
  queue.launch(kernel, p, p.batch * p.heads * owners * result_slabs<P>(p), kThreads);
}

}  // namespace

FASTCROP_EXPORT attention_forward(const void* problem, int device, void* stream) {
  Queue queue{device, stream};
  launch<kForward>(attention_outputs, *static_cast<const Problem*>(problem), queue);
  return queue.error;
}

FASTCROP_EXPORT attention_backward(const void* problem, int device, void* stream) {
  const Problem& p = *static_cast<const Problem*>(problem);
  Queue queue{device, stream};
  launch<kByQuery>(attention_query_gradients, p, queue);
  launch<kByKey>(attention_key_gradients, p, queue);
  return queue.error;
}

}  // namespace fastcrop
