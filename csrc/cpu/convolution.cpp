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
  float* d_parameters;  // (workers, taps + 1, channels), zeroed, with the bias last
};

FASTCROP_INLINE Block activate(const Problem& p, const Block& z) { return p.silu ? silu(z).value : z; }

// Channels in the lanes. A causal filter runs down a map that is one pixel wide.
template <int kHeight, int kWidth>
struct ChannelsLast {
  static constexpr int kTaps = kHeight * kWidth, kAbove = kWidth == 1 ? kHeight - 1 : kHeight / 2;
  using Window = const float* [kTaps];

  const Problem p;
  const int worker;
  std::vector<float> table;  // a row for each tap, the bias, and a row of zeros

  ChannelsLast(const Problem& problem, int worker)
      : p(problem), worker(worker), table((kTaps + 2) * p.channels) {
    for (int64_t c = 0; c < p.channels; ++c) {
      for (int tap = 0; tap < kTaps; ++tap) table[tap * p.channels + c] = p.weight[c * kTaps + tap];
      if (p.bias) table[kTaps * p.channels + c] = p.bias[c];
    }
  }

  // Calls visit(the pixel's offset in a dense map, its window in `map`). A direction of -1 mirrors that.
  template <class Visit>
  FASTCROP_INLINE void for_each_window(const float* map, int64_t pitch, int direction, Visit visit) const {
    const float* zeros = &table[(kTaps + 1) * p.channels];
    for_each_item(worker, p.workers, p.batch * p.height, [&](int64_t line) {
      const int64_t row = line % p.height;
      for (int64_t column = 0, pixel = line * p.width; column < p.width; ++column, ++pixel) {
        Window window;
        FASTCROP_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
          const int down = direction * (tap / kWidth - kAbove), right = direction * (tap % kWidth - kWidth / 2);
          const bool inside = uint64_t(row + down) < uint64_t(p.height) && uint64_t(column + right) < uint64_t(p.width);
          window[tap] = inside ? map + (pixel + down * p.width + right) * pitch : zeros;
        }
        visit(pixel * p.channels, window);
      }
    });
  }

  template <class At>
  FASTCROP_INLINE Block filter(At at, const Window& window, Block sum) const {
    FASTCROP_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      sum += at.load(window[tap]) * at.load(&table[tap * p.channels]);
    }
    return sum;
  }

  template <class At>
  FASTCROP_INLINE Block before_silu(At at, const Window& window) const {
    return filter(at, window, at.load(&table[kTaps * p.channels]));
  }

  // Each loop over a pixel's channels is kept short, so that the processor overlaps its iterations.
  void forward() const {
    for_each_window(p.x, p.pitch, 1, [&](int64_t start, const Window& window) {
      float* y = p.y + start;
      for_each_block(p.channels, [&](auto at) { at.store(y, before_silu(at, window)); });
      if (p.silu) for_each_block(p.channels, [&](auto at) { at.store(y, silu(at.load(y)).value); });
    });
  }

  void differentiate_parameters() const {
    float* sums = p.d_parameters + worker * (kTaps + 1) * p.channels;
    for_each_window(p.x, p.pitch, 1, [&](int64_t start, const Window& window) {
      const float* g = p.dy + start;
      if (p.silu) {
        float* dz = p.dz + start;
        for_each_block(p.channels, [&](auto at) { at.store(dz, before_silu(at, window)); });
        for_each_block(p.channels, [&](auto at) { at.store(dz, at.load(g) * silu(at.load(dz)).slope); });
        g = dz;
      }
      for_each_block(p.channels, [&](auto at) {
        const Block dz = at.load(g);
        FASTCROP_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
          add_to(sums + tap * p.channels, at, dz * at.load(window[tap]));
        }
        add_to(sums + kTaps * p.channels, at, dz);
      });
    });
  }

  void differentiate_input() const {
    for_each_window(p.silu ? p.dz : p.dy, p.channels, -1, [&](int64_t start, const Window& window) {
      for_each_block(p.channels, [&](auto at) { at.store(p.dx + start, filter(at, window, 0.0f)); });
    });
  }

  static Status run_backward(const Problem& p) {
    const Status status = run_workers(p.workers, [&](int w) { ChannelsLast(p, w).differentiate_parameters(); });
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
    float* sums = p.d_parameters + worker * (kTaps + 1) * p.channels;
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
      for (int tap = 0; tap < kTaps; ++tap) sums[tap * p.channels + channel] += total(d_weight[tap]);
      sums[kTaps * p.channels + channel] += total(d_bias);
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
    case 2: return run_causal<2>(*problem);
    case 3: return run_causal<3>(*problem);
    case 4: return run_causal<4>(*problem);
    default: return run<ChannelsLast<3, 3>>(*problem);
  }
}

}  // namespace fastcrop
