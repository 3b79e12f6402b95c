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

// Turns each z into cap·tanh(z / cap). Both rows have room for a whole last vector.
INLINE void cap_logits(float* z, int64_t classes, float cap, float* slope) {
  for (int64_t c = 0; c < classes; c += W) {
    const Vec t = precise_tanh(load(z + c) * (1 / cap));
    store(z + c, cap * t);
    store(slope + c, (1.f - t) * (1.f + t));
  }
}

// Writes share·softmax(z) to `out`, or adds it. Overwrites z.
INLINE void emit_softmax(float* z, int64_t classes, float share, bool add, float* out) {
  const float factor = share / exponentiate(z, classes).total;
  for_lanes(classes, LANES(int64_t c, int n) {
    const Vec p = load(z + c) * factor;
    store(out + c, add ? load(out + c, n) + p : p, n);
  });
}

// Merges p, which has the classes from `first` on, into a list of the k largest that holds `held` so far.
// The list is in falling order, with the lower class first among equals.
void select_top(const float* p, int64_t first, int64_t classes, int64_t held, int64_t k, float* value, int64_t* index) {
  const auto insert = [&](int64_t c, int64_t place) {
    for (; place > 0 && p[c] > value[place - 1]; --place) {
      value[place] = value[place - 1];
      index[place] = index[place - 1];
    }
    value[place] = p[c];
    index[place] = first + c;
  };
  int64_t block = 0;
  for (; held < k && block < classes; ++block) insert(block, held++);
  for (; block < classes; block += 16 * W) {
    const int64_t size = smaller(16 * W, classes - block);
    Vec top{};
    for_lanes(size, LANES(int64_t i, int n) { top = max(load(p + block + i, n), top); });
    if (lane_max(top) > value[k - 1])
      for (int64_t c = block; c < block + size; ++c)
        if (p[c] > value[k - 1]) insert(c, k - 1);
  }
}

INLINE float score_of(const Labels& labels, int64_t at) { return labels.score ? labels.score[at] : 1; }

// Σ score·nll over a row's labels. A score of 0 silences its label, even at a masked class.
INLINE double weighted(const Labels& labels, int64_t row) {
  double sum = 0;
  for (int64_t at = row * labels.width; at < (row + 1) * labels.width; ++at) {
    const float score = score_of(labels, at);
    if (labels.target[at] != kNoLabel && (score != 0 || !__builtin_isinf(labels.nll[at])))
      sum += double(score) * labels.nll[at];
  }
  return sum;
}

// What a label counts for, before its score, once smoothing has taken its share.
INLINE float hard_weight(const Labels& labels, int64_t at) {
  return (1 - labels.smoothing) * (labels.class_weight ? labels.class_weight[labels.target[at]] : 1);
}

// The gradient is mass·softmax − floor·class_weight, less the labels' own part.
struct RowLoss {
  float loss, mass, floor;
};

// Turns the labels' logits, which `nll` holds, into their losses. The two means are over the classes, and weighted.
// It runs once for each row, so one copy serves every kernel.
__attribute__((noinline)) RowLoss label_losses(const Labels& labels, int64_t row, int64_t classes, Softmax s,
                                               float mean_z, float mean_weight) {
  const float log_total = __builtin_logf(s.total), smoothing = labels.smoothing;
  const float uniform_nll = smoothing * (mean_weight * s.top - mean_z + mean_weight * log_total);
  float mass = 0, scores = 0, logsumexp = 0;
  for (int64_t at = row * labels.width; at < (row + 1) * labels.width; ++at) {
    if (labels.target[at] == kNoLabel) continue;
    labels.nll[at] = hard_weight(labels, at) * (s.top - labels.nll[at] + log_total) + uniform_nll;
    mass += score_of(labels, at) * (hard_weight(labels, at) + smoothing * mean_weight);
    scores += score_of(labels, at);
    if (labels.z_loss > 0) logsumexp = s.top + log_total;
  }
  return {float(weighted(labels, row) + labels.z_loss * logsumexp * logsumexp), mass + 2 * labels.z_loss * logsumexp,
          scores * smoothing / classes};
}

// Returns the row's loss, and writes each label's. With `gradient`, z becomes upstream·∂loss/∂z.
INLINE float cross_entropy(float* z, int64_t classes, const Labels& labels, int64_t row, bool gradient,
                           float upstream = 1) {
  const int64_t first = row * labels.width, last = first + labels.width, *target = labels.target;
  const float* class_weight = labels.smoothing > 0 ? labels.class_weight : nullptr;
  float mean_z = 0, mean_weight = 0;
  if (labels.smoothing > 0) {
    Vec z_sum{}, weight_sum{};
    for_lanes(classes, LANES(int64_t c, int n) {
      const Vec weight = class_weight ? load(class_weight + c, n) : pad(splat(1), n, 0);
      z_sum += weight * load(z + c, n);
      weight_sum += weight;
    });
    mean_z = lane_sum(z_sum) / classes;
    mean_weight = lane_sum(weight_sum) / classes;
  }
  for (int64_t at = first; at < last; ++at) labels.nll[at] = target[at] == kNoLabel ? 0 : z[target[at]];
  const Softmax s = exponentiate(z, classes);
  const RowLoss r = label_losses(labels, row, classes, s, mean_z, mean_weight);
  if (!gradient) return r.loss;

  const float factor = upstream * r.mass / s.total, floor = upstream * r.floor;
  if (class_weight)
    for_lanes(classes, LANES(int64_t c, int n) {
      store(z + c, load(z + c) * factor - floor * load(class_weight + c, n));
    });
  else
    for (int64_t c = 0; c < classes; c += W) store(z + c, load(z + c) * factor - floor);
  for (int64_t at = first; at < last; ++at)
    if (target[at] != kNoLabel) z[target[at]] -= upstream * hard_weight(labels, at) * score_of(labels, at);
  return r.loss;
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
