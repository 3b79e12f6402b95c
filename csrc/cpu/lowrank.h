// Low-rank heads. The second product runs here, on a block of rows whose logits stay in the cache.
#pragma once

#include "products.h"
#include "softmax.h"

namespace fastvqa {
namespace {

constexpr int kBlockRows = 8 * kTileRows;

// v's kPanel classes from c on, as [rank, kPanel]. Past the last class it is 0.
INLINE void pack_panel(const LowRank& a, int64_t member, int64_t c, float* panel) {
  const int64_t n = smaller(kPanel, a.classes - c);
  for (int64_t r = 0; r < a.rank; ++r) {
    float* to = panel + r * kPanel;
    const float* from = a.v + (member * a.rank + r) * a.classes + c;
    if (n == kPanel) {
      for (int j = 0; j < kPanel; j += W) store(to + j, load(from + j));
    } else {
      for (int j = 0; j < kPanel; ++j) to[j] = j < n ? from[j] : 0;
    }
  }
}

void pack_panels(const LowRank& a, int64_t begin, int64_t end) {
  const int64_t per_member = a.padded / kPanel;
  for (int64_t p = begin; p < end; ++p)
    pack_panel(a, p / per_member, p % per_member * kPanel, a.panels + p * a.rank * kPanel);
}

INLINE void panel_product(const LowRank& a, int64_t member, int64_t first, int64_t rows, int64_t c,
                          const float* panel, float* z) {
  float bias[kPanel] = {};
  if (a.bias) __builtin_memcpy(bias, a.bias + member * a.classes + c, smaller(kPanel, a.classes - c) * 4);
  const Strided hidden{a.hidden + (member * a.rows + first) * a.rank, a.rank, 1};
  multiply(rows, hidden, panel, kPanel, a.rank, bias, 0, z, a.padded);
}

// Some rows' logits: those that are kept, or else made in `scratch`.
float* block_logits(const LowRank& a, int64_t member, int64_t first, int64_t rows, float* scratch) {
  if (a.logits) return a.logits + (member * a.rows + first) * a.padded;
  for (int64_t c = 0; c < a.padded; c += kPanel)
    panel_product(a, member, first, rows, c, a.panels + (member * a.padded + c) * a.rank, scratch + c);
  return scratch;
}

void lowrank_answers(const LowRank& a, const LowRankAnswers& out, int64_t begin, int64_t end) {
  const int64_t block = smaller(kBlockRows, end - begin);
  Scratch scratch(a.logits ? 0 : block * a.padded), hidden_mean(out.index ? block * a.classes : 0);
  for (int64_t first = begin; first < end; first += block) {
    const int64_t rows = smaller(block, end - first);
    float* mean = out.index ? hidden_mean : out.probability + first * a.classes;
    for (int64_t member = 0; member < a.members; ++member) {
      float* z = block_logits(a, member, first, rows, scratch);
      for (int64_t r = 0; r < rows; ++r)
        emit_softmax(z + r * a.padded, a.classes, 1.f / a.members, member > 0, mean + r * a.classes);
    }
    for (int64_t r = 0; out.index && r < rows; ++r) {
      const int64_t at = (first + r) * out.k;
      select_top(mean + r * a.classes, 0, a.classes, 0, out.k, out.probability + at, out.index + at);
    }
  }
}

// Writes each row's loss, or with `g` the gradients. Logits that are kept become their own gradient.
void lowrank_loss(const LowRank& a, const Labels& labels, float* losses, const LowRankGradient* g, int64_t begin,
                  int64_t end) {
  constexpr int64_t kDepth = 128;  // classes of v_t that stay in the first-level cache
  const int64_t block = smaller(kBlockRows, end - begin);
  const float zeros[kPanel] = {}, one = 1;
  Scratch scratch(a.logits ? 0 : block * a.padded);
  for (int64_t first = begin; first < end; first += block) {
    const int64_t rows = smaller(block, end - first);
    float* z = block_logits(a, 0, first, rows, scratch);
    for (int64_t r = 0; r < rows; ++r)
      losses[first + r] = cross_entropy(z + r * a.padded, a.classes, labels, first + r, g || a.logits,
                                        g ? g->upstream[first + r] : 1);
    if (!g) continue;

    for (int64_t c = 0; c < a.classes; c += kDepth) {
      for (int64_t r = 0; r < g->padded_rank; r += kPanel) {
        float* out = g->d_hidden + first * g->padded_rank + r;
        multiply(rows, {z + c, a.padded, 1}, g->v_t + c * g->padded_rank + r, g->padded_rank,
                 smaller(kDepth, a.classes - c), c ? out : zeros, c ? g->padded_rank : 0, out, g->padded_rank);
      }
    }
    for (int64_t c = 0; c < a.padded; c += kPanel) {
      float *d_v = g->d_v + c, *d_bias = d_v + a.rank * a.padded;
      multiply(a.rank, {a.hidden + first * a.rank, 1, a.rank}, z + c, a.padded, rows, d_v, a.padded, d_v, a.padded);
      multiply(1, {&one, 0, 0}, z + c, a.padded, rows, d_bias, 0, d_bias, 0);
    }
  }
}

}  // namespace
}  // namespace fastvqa
