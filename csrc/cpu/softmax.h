// The row softmax and its cross-entropy, on a row of logits in scratch memory.
#pragma once

#include "functions.h"

namespace fastvqa {
namespace {

struct Softmax {
  float top, total;
};

// Replaces z by exp(z − top). The row has room for a whole last vector, whose padding becomes 0.
INLINE Softmax exponentiate(float* z, int64_t classes) {
  const int64_t padded = round_up(classes, W);
  for (int64_t c = classes; c < padded; ++c) z[c] = -kInf;
  Vec even = splat(-kInf), odd = load(z + padded - W);
  for (int64_t c = 0; c + W < padded; c += 2 * W) {
    even = max(load(z + c), even);
    odd = max(load(z + c + W), odd);
  }
  const float top = lane_max(max(even, odd));
  double total = 0;
  for (int64_t block = 0; block < padded; block += 1024) {  // short float32 sums keep long rows accurate
    Vec sum{};
    for (int64_t c = block, end = smaller(block + 1024, padded); c < end; c += W) {
      const Vec e = exp(load(z + c) - top);
      store(z + c, e);
      sum += e;
    }
    total += lane_sum(sum);
  }
  return {top, float(total)};
}

// Writes share·softmax(z) to `out`, or adds it. Overwrites z.
INLINE void emit_softmax(float* z, int64_t classes, float share, bool add, float* out) {
  const float factor = share / exponentiate(z, classes).total;
  for_lanes(classes, LANES(int64_t c, int n) {
    const Vec p = load(z + c) * factor;
    store(out + c, add ? load(out + c, n) + p : p, n);
  });
}

// Writes the row's labels' losses. With `gradient`, z becomes upstream·∂loss/∂z.
INLINE void cross_entropy(float* z, int64_t classes, const Labels& labels, int64_t row, bool gradient,
                          float upstream = 1) {
  const int64_t* target = labels.target + row * labels.width;
  const float* score = labels.score + row * labels.width;
  float* nll = labels.nll + row * labels.width;
  const float smoothing = labels.smoothing;

  float mean = 0, mass = 0;
  if (smoothing > 0) {
    Vec sum{};
    for_lanes(classes, LANES(int64_t c, int n) { sum += load(z + c, n); });
    mean = lane_sum(sum) / classes;
  }
  for (int64_t k = 0; k < labels.width; ++k) nll[k] = target[k] == kNoLabel ? 0 : z[target[k]];
  const Softmax s = exponentiate(z, classes);
  const float log_total = __builtin_logf(s.total);
  for (int64_t k = 0; k < labels.width; ++k) {
    if (target[k] == kNoLabel) continue;
    nll[k] = (1 - smoothing) * (s.top - nll[k]) + smoothing * (s.top - mean) + log_total;
    mass += score[k];
  }
  if (!gradient) return;

  const float factor = upstream * mass / s.total, floor = upstream * mass * smoothing / classes;
  for (int64_t c = 0; c < classes; c += W) store(z + c, load(z + c) * factor - floor);
  for (int64_t k = 0; k < labels.width; ++k)
    if (target[k] != kNoLabel) z[target[k]] -= upstream * (1 - smoothing) * score[k];
}

void softmax_sum(const SoftmaxSum& a, int64_t begin, int64_t end) {
  Scratch z(a.classes);
  for (int64_t row = begin; row < end; ++row) {
    for_lanes(a.classes, LANES(int64_t c, int n) {
      store(z + c, load(a.logits, row * a.classes + c, n) + (a.bias ? load(a.bias + c, n) : Vec{}));
    });
    emit_softmax(z, a.classes, a.share, a.add, a.out + row * a.classes);
  }
}

}  // namespace
}  // namespace fastvqa
