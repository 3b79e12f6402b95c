// Low-rank heads on a small batch, whose logits are kept whole. A few rows would not repay packing all of v, so
// threads share the classes or the ranks, and each reads its part of v once.
#pragma once

#include "lowrank.h"

namespace fastvqa {
namespace {

void panel_logits(const LowRank& a, int64_t begin, int64_t end) {
  const int64_t per_member = round_up(a.classes, kPanel) / kPanel;
  Scratch panel(a.rank * kPanel);
  for (int64_t p = begin; p < end; ++p) {
    const int64_t member = p / per_member, c = p % per_member * kPanel;
    pack_panel(a, member, c, panel);
    panel_product(a, member, 0, a.rows, c, panel, a.logits + member * a.rows * a.padded + c);
  }
}

// out[rows, ranks] += left[rows, depth] · right[ranks, depth]ᵀ, for at most 4 rows and 3 ranks.
INLINE void add_dots(const float* left, int64_t left_stride, int64_t rows, const float* right, int64_t right_stride,
                     int64_t ranks, int64_t depth, float* out, int64_t out_stride) {
  const float *row[4], *rank[3];  // a short tile repeats its last row or rank
  for (int i = 0; i < 4; ++i) row[i] = left + smaller(i, rows - 1) * left_stride;
  for (int j = 0; j < 3; ++j) rank[j] = right + smaller(j, ranks - 1) * right_stride;
  Vec sum[12] = {};
  const int64_t whole = depth / W * W;
  for (int64_t c = 0; c < whole; c += W) {
#pragma GCC unroll 12
    for (int i = 0; i < 12; ++i) sum[i] += load(row[i / 3] + c) * load(rank[i % 3] + c);
  }
#pragma GCC unroll 12
  for (int i = 0; i < 12; ++i) {
    if (i / 3 >= rows || i % 3 >= ranks) continue;
    float total = lane_sum(sum[i]);
    for (int64_t c = whole; c < depth; ++c) total += row[i / 3][c] * rank[i % 3][c];
    out[i / 3 * out_stride + i % 3] += total;
  }
}

// `left` is [rows, count], with rows of a.rank + 1. out[count, C] = leftᵀ · a.logits, on the classes [begin, end).
void sum_over_rows(const LowRank& a, const float* left, int64_t count, int64_t begin, int64_t end, float* out,
                   float* tail) {
  const float zeros[kPanel] = {};
  for (int64_t c = begin; c < end; c += kPanel) {
    const int64_t n = smaller(kPanel, a.classes - c);
    multiply(count, {left, 1, a.rank + 1}, a.logits + c, a.padded, a.rows, zeros, 0, n == kPanel ? out + c : tail,
             n == kPanel ? a.classes : kPanel);
    for (int64_t r = 0; n < kPanel && r < count; ++r)
      __builtin_memcpy(out + r * a.classes + c, tail + r * kPanel, n * sizeof(float));
  }
}

// The gradients at the ranks [begin, end), from the gradient of the logits in a.logits.
void rank_gradients(const LowRank& a, const RankGradients& g, int64_t begin, int64_t end) {
  constexpr int64_t kDepth = 1024;  // classes at a time, so that three ranks of v stay in the first-level cache
  Scratch tail((end - begin) * kPanel);
  for (int64_t c = 0; c < a.classes; c += kDepth) {
    const int64_t depth = smaller(kDepth, a.classes - c);
    for (int64_t r = begin; r < end; r += 3)
      for (int64_t row = 0; row < a.rows; row += 4)
        add_dots(a.logits + row * a.padded + c, a.padded, a.rows - row, a.v + r * a.classes + c, a.classes, end - r,
                 depth, g.d_hidden + row * a.rank + r, a.rank);
    for (int64_t r = begin; r < end; r += kTileRows)
      sum_over_rows(a, g.scaled + r, smaller(kTileRows, end - r), c, c + depth, g.d_v + r * a.classes, tail);
    if (begin == 0 && g.d_bias) sum_over_rows(a, g.scaled + a.rank, 1, c, c + depth, g.d_bias, tail);
  }
}

}  // namespace
}  // namespace fastvqa
