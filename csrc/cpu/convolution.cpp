// Depthwise convolutions with an optional SiLU: 3x3 on a map, or causal along a sequence.
#include <algorithm>
#include <vector>

#include "parallel.h"
#include "rows.h"

namespace fastcrop {
namespace {

// Mirrored in fastcrop/ops/convolution/cpu.py, and described by `Geometry` beside it.
struct Problem {
  int64_t batch, height, width, channels, filter_height, filter_width, channels_last;
  int64_t pitch, batch_stride, channel_stride;  // of x; the other maps are dense
  int64_t silu, workers;
  const float *x, *weight, *bias;
  float* y;
  const float* dy;
  float *dz, *dx;       // dz is the gradient before SiLU
  float* d_parameters;  // for each worker, zeroed: the weight's, and then the bias's
};

FASTCROP_INLINE Block activate(const Problem& p, const Block& z) { return p.silu ? silu(z).value : z; }

// The tap after the last is the bias.
FASTCROP_INLINE float& d_parameter(const Problem& p, int worker, int64_t channel, int tap) {
  const int64_t taps = p.filter_height * p.filter_width;
  float* own = p.d_parameters + worker * (taps + 1) * p.channels;
  return own[tap < taps ? channel * taps + tap : taps * p.channels + channel];
}

// Channels in the lanes. A causal filter runs down a map that is one pixel wide.
//
// Where a dense map has few channels, several pixels side by side are taken as one long run of numbers,
// against filters that are repeated as often.
template <int kHeight, int kWidth>
struct ChannelsLast {
  static constexpr int kTaps = kHeight * kWidth, kAbove = kWidth == 1 ? kHeight - 1 : kHeight / 2;
  using Window = const float* [kTaps];

  const Problem p;
  const int worker;
  const int64_t repeats, span;  // pixels in a run, and the room for its numbers
  std::vector<float> table;     // a row for each tap, the bias, and a row of zeros

  ChannelsLast(const Problem& problem, int worker)
      : p(problem),
        worker(worker),
        repeats(kWidth > 1 && p.pitch == p.channels ? std::max<int64_t>(1, 64 / p.channels * 4) : 1),
        span(round_up(repeats * p.channels, kBlock)),
        table((kTaps + 2) * span) {
    for (int64_t c = 0; c < p.channels; ++c) {
      for (int64_t i = c; i < repeats * p.channels; i += p.channels) {
        for (int tap = 0; tap < kTaps; ++tap) table[tap * span + i] = p.weight[c * kTaps + tap];
        if (p.bias) table[kTaps * span + i] = p.bias[c];
      }
    }
  }

  // Calls visit(a run's offset in a dense map, its length, its window in `map`). A direction of -1
  // mirrors the window.
  template <class Visit>
  FASTCROP_INLINE void for_each_run(const float* map, int64_t pitch, int direction, Visit visit) const {
    const float* zeros = &table[(kTaps + 1) * span];
    const auto is_within = [](int64_t index, int64_t size) { return uint64_t(index) < uint64_t(size); };
    for_each_item(worker, p.workers, p.batch * p.height, [&](int64_t line) {
      const int64_t row = line % p.height;
      for (int64_t column = 0, pixels; column < p.width; column += pixels) {
        pixels = column == 0 ? 1 : std::clamp<int64_t>(p.width - 1 - column, 1, repeats);  // an edge is alone
        const int64_t pixel = line * p.width + column;
        Window window;
        FASTCROP_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
          const int down = direction * (tap / kWidth - kAbove);
          const int right = direction * (tap % kWidth - kWidth / 2);
          const bool inside = is_within(row + down, p.height) && is_within(column + right, p.width);
          window[tap] = inside ? map + (pixel + down * p.width + right) * pitch : zeros;
        }
        visit(pixel * p.channels, pixels * p.channels, window);
      }
    });
  }

  template <class At>
  FASTCROP_INLINE Block filter(At at, const Window& window, Block sum) const {
    FASTCROP_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      sum += at.load(window[tap]) * Block::load(&table[tap * span + at.offset]);
    }
    return sum;
  }

  FASTCROP_INLINE void convolve(int64_t length, const Window& window, float* z) const {
    for_each_block(length, [&](auto at) {
      filter(at, window, Block::load(&table[kTaps * span + at.offset])).store(z + at.offset);
    });
  }

  // Each loop over a run is kept short, so that the processor overlaps its iterations.
  void forward() const {
    std::vector<float> z(span);
    for_each_run(p.x, p.pitch, 1, [&](int64_t start, int64_t length, const Window& window) {
      convolve(length, window, z.data());
      for_each_block(length,
                     [&](auto at) { at.store(p.y + start, activate(p, Block::load(&z[at.offset]))); });
    });
  }

  void differentiate_parameters() const {
    std::vector<float> z(span), sums((kTaps + 1) * span);
    for_each_run(p.x, p.pitch, 1, [&](int64_t start, int64_t length, const Window& window) {
      if (p.silu) convolve(length, window, z.data());
      for_each_block(length, [&](auto at) {
        Block dz = at.load(p.dy + start);
        if (p.silu) at.store(p.dz + start, dz = dz * silu(Block::load(&z[at.offset])).slope);
        dz.store(&z[at.offset]);
      });
      for_each_block(length, [&](auto at) {
        const Block dz = at.live(Block::load(&z[at.offset]));
        FASTCROP_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
          add_to_padded(&sums[tap * span], at, dz * at.load(window[tap]));
        }
        add_to_padded(&sums[kTaps * span], at, dz);
      });
    });
    for (int tap = 0; tap <= kTaps; ++tap) {
      for (int64_t i = 0; i < repeats * p.channels; i += p.channels) {
        for (int64_t c = 0; c < p.channels; ++c) d_parameter(p, worker, c, tap) += sums[tap * span + i + c];
      }
    }
  }

  void differentiate_input() const {
    for_each_run(p.silu ? p.dz : p.dy, p.channels, -1,
                 [&](int64_t start, int64_t length, const Window& window) {
                   for_each_block(length, [&](auto at) { at.store(p.dx + start, filter(at, window, 0.0f)); });
                 });
  }

  static Status run_backward(const Problem& p) {
    const Status status =
        run_workers(p.workers, [&](int w) { ChannelsLast(p, w).differentiate_parameters(); });
    return status ? status : run_workers(p.workers, [&](int w) { ChannelsLast(p, w).differentiate_input(); });
  }
};

// Steps in the lanes. Each sequence is copied between zeros, so that no tap needs a mask.
template <int kTaps>
struct StepsLast {
  const Problem p;
  const int worker;
  std::vector<float> x, dz;  // zeros lead the first and follow the second
  float weight[kTaps], bias;

  StepsLast(const Problem& problem, int worker)
      : p(problem), worker(worker), x(p.width + kBlock + kTaps), dz(x.size()) {}

  // Calls visit(the sequence's offset in a dense tensor, its channel).
  template <class Visit>
  FASTCROP_INLINE void for_each_sequence(Visit visit) {
    for_each_item(worker, p.workers, p.batch * p.channels, [&](int64_t sequence) {
      const int64_t sample = sequence / p.channels, channel = sequence % p.channels;
      std::copy_n(p.x + sample * p.batch_stride + channel * p.channel_stride, p.width, &x[kTaps - 1]);
      std::copy_n(p.weight + channel * kTaps, kTaps, weight);
      bias = p.bias ? p.bias[channel] : 0.0f;
      visit(sequence * p.width, channel);
    });
  }

  FASTCROP_INLINE Block before_silu(int64_t step) const {
    Block sum = bias;
    FASTCROP_UNROLL for (int tap = 0; tap < kTaps; ++tap) sum += Block::load(&x[step + tap]) * weight[tap];
    return sum;
  }

  void forward() {
    for_each_sequence([&](int64_t start, int64_t) {
      for_each_block(p.width, [&](auto at) { at.store(p.y + start, activate(p, before_silu(at.offset))); });
    });
  }

  void backward() {
    for_each_sequence([&](int64_t start, int64_t channel) {
      for_each_block(p.width, [&](auto at) {
        const Block dy = at.load(p.dy + start);
        at.store(dz.data(), p.silu ? dy * silu(before_silu(at.offset)).slope : dy);
      });
      Register d_weight[kTaps] = {}, d_bias = {};
      for_each_block(p.width, [&](auto at) {
        const Block g = Block::load(&dz[at.offset]);
        Block dx = 0.0f;
        FASTCROP_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
          d_weight[tap] = add_folded_product(d_weight[tap], g, Block::load(&x[at.offset + tap]));
          dx += Block::load(&dz[at.offset + kTaps - 1 - tap]) * weight[tap];
        }
        d_bias += g.fold();
        at.store(p.dx + start, dx);
      });
      for (int tap = 0; tap < kTaps; ++tap) d_parameter(p, worker, channel, tap) += total(d_weight[tap]);
      d_parameter(p, worker, channel, kTaps) += total(d_bias);
    });
  }

  static Status run_backward(const Problem& p) {
    return run_workers(p.workers, [&](int worker) { StepsLast(p, worker).backward(); });
  }
};

template <class Kernel>
Status run(const Problem& p) {
  if (p.dy) return Kernel::run_backward(p);
  return run_workers(p.workers, [&](int worker) { Kernel(p, worker).forward(); });
}

template <int kTaps>
Status run_causal(const Problem& p) {
  return p.channels_last ? run<ChannelsLast<kTaps, 1>>(p) : run<StepsLast<kTaps>>(p);
}

}  // namespace

// The backward pass if there is a `dy`, and otherwise the forward one.
FASTCROP_EXPORT int depthwise_convolution(const Problem* problem) {
  switch (problem->filter_height * problem->filter_width) {
    case 2:
      return run_causal<2>(*problem);
    case 3:
      return run_causal<3>(*problem);
    case 4:
      return run_causal<4>(*problem);
    default:
      return run<ChannelsLast<3, 3>>(*problem);
  }
}

}  // namespace fastcrop
