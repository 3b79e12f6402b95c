// From a row of the head's product to its loss and gradient. The row is read once and written once;
// all that lies between stays in the first-level cache.
#pragma once

#include "margin.h"
#include "softmax.h"

namespace fastvqa {
namespace {

INLINE void plain_row(const HeadLoss a, int64_t row, float* z) {
  const int64_t at = row * a.classes;
  for_lanes(a.classes, LANES(int64_t c, int n) {
    store(z + c, load(a.product, at + c, n) + (a.table ? load(a.table + c, n) : Vec{}));
  });
  cross_entropy(z, a.classes, a.labels, row, a.gradient);
  if (a.gradient) for_lanes(a.classes, LANES(int64_t c, int n) { store(a.product, at + c, load(z + c), n); });
}

INLINE void margin_row(const HeadLoss a, int64_t row, float* z, float* slope) {
  const int64_t at = row * a.classes, width = a.labels.width;
  const float* table = a.table + (a.group ? a.group[row] * a.classes : 0);
  const RowRandom random(a.seed, a.first_row + row);
  // The margins get a loop of their own: two short dependency chains overlap better than one long one.
  const float* margin = table;
  if (a.noise_std > 0) {
    for_lanes(a.classes, LANES(int64_t c, int n) {
      store(slope + c, load(table + c, n) + a.noise_std * random.normal(c));
    });
    margin = slope;
  }
  for_lanes(a.classes, LANES(int64_t c, int n) {
    const Shifted s = shift(load(a.product, at + c, n), load(margin + c, n), a.kind, a.scale);
    store(z + c, s.logit);
    store(slope + c, s.d_cosine);
  });

  const int64_t* target = a.labels.target + row * width;
  float* d_target_margin = a.d_target_margin + row * width;
  for (int64_t k = 0; k < width; ++k) {
    const int64_t c = target[k];
    bool blended = a.target_margin && c != kNoLabel;
    for (int64_t j = 0; blended && j < k; ++j) blended = target[j] != c;  // a class's first label decides
    d_target_margin[k] = 0;
    if (!blended) continue;
    const Vec own = table[c] + a.noise_std * random.normal(c);
    const Vec mixed = (1 - a.blend) * own + a.blend * a.target_margin[row * width + k];
    const Shifted s = shift(load(a.product, at + c, 1), mixed, a.kind, a.scale);
    z[c] = s.logit[0];
    slope[c] = s.d_cosine[0];
    d_target_margin[k] = a.blend * s.d_margin[0];
  }

  cross_entropy(z, a.classes, a.labels, row, a.gradient);
  if (!a.gradient) return;
  for (int64_t k = 0; k < width; ++k)
    if (target[k] != kNoLabel) d_target_margin[k] *= z[target[k]];
  for_lanes(a.classes, LANES(int64_t c, int n) { store(a.product, at + c, load(z + c) * load(slope + c), n); });
}

void head_loss(const HeadLoss& a, int64_t begin, int64_t end) {
  Scratch z(a.classes), slope(a.classes);
  for (int64_t row = begin; row < end; ++row) a.kind == kPlain ? plain_row(a, row, z) : margin_row(a, row, z, slope);
}

}  // namespace
}  // namespace fastvqa
