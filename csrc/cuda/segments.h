// Sequences are cut into as many *segments* as it takes to fill the GPU. A first kernel summarises each
// from a zero state, `carry` chains the summaries, and a last kernel walks each again from its true start.
#pragma once

#include "array.h"

namespace fastcrop {

// Mirrors fastcrop/ops/segments.py.
struct Segments {
  int64_t sequences;
  int channels, states;
  int count, steps;  // segments in a sequence, and steps in a segment
  int A_count;       // sequence i uses A[i % A_count]
  const float* A;    // (A_count, states, channels)
  float* spans;      // (sequences, count, channels): the sum of dt
  // Both (sequences, count, states, channels), or null. They hold what leaves a segment, after `carry`
  // what enters it, and in the last kernel what passes from run to run.
  float* h;
  float* m;
  const float* last_m;  // (sequences, channels, states), or null for zero
  float* d_parameters;  // (sequences, count, states + 2, channels): shares of dA, dD and d_bias
};

void carry(const Segments& segments, Queue& queue);

// A thread's numbers in a (rows, channels) table. A thread that does not own them reads zeros.
struct Column {
  float* top;
  int channels;
  bool owned;

  FASTCROP_DEVICE float* at(int row) const { return advanced(top, row, channels * sizeof(float)); }
  FASTCROP_DEVICE float get(int row, bool written = true) const { return owned && written ? *at(row) : 0.0f; }
  FASTCROP_DEVICE void set(int row, float value) const {
    if (owned) *at(row) = value;
  }
};

// One channel of one segment.
struct Strand {
  const Segments& all;
  int64_t sequence;
  int segment, channel;
  bool owner;

  FASTCROP_DEVICE Column column(float* tables, int64_t table, int rows) const {
    return {tables + table * rows * all.channels + channel, all.channels, owner};
  }
  FASTCROP_DEVICE Column own(float* tables, int rows) const {
    return column(tables, sequence * all.count + segment, rows);
  }
  FASTCROP_DEVICE Column span() const { return own(all.spans, 1); }
  FASTCROP_DEVICE Column h() const { return own(all.h, all.states); }
  FASTCROP_DEVICE Column m() const { return own(all.m, all.states); }
  FASTCROP_DEVICE Column d_parameters() const { return own(all.d_parameters, all.states + 2); }
  FASTCROP_DEVICE float parameter(const float* table, int row) const {
    return __ldg(advanced(table + channel, row, all.channels * sizeof(float)));
  }
  // Kept finite, as infinity times a step or a decay of zero would be NaN. A NaN stays one.
  FASTCROP_DEVICE float A(int which, int n) const {
    const float given = parameter(all.A, which * all.states + n);
    return given < -1e30f ? -1e30f : given;
  }
};

}  // namespace fastcrop
