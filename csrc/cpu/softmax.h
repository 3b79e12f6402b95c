// The row softmax and its cross-entropy, on a row of logits in scratch memory.
#pragma once

#include "functions.h"

namespace fastvqa {
namespace {

struct Softmax {
  float top, total;
};

// Replaces z by exp(z − top). The row has room for a whole last vector, whose padding becomes 0.
// The exponentials leave the memory idle, so it meanwhile fetches as many values from `next` on, unless that is null.
INLINE Softmax exponentiate(float* z, int64_t classes, const float* next = nullptr) {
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
    float* part = z + block;
    for_exps(smaller(1024, padded - block), LANES(int64_t c, int) { return load(part + c) - top; },
             LANES(int64_t c, int, Vec e) {
               store(part + c, e);
               sum += e;
               if (next) __builtin_prefetch(next + block + c, 0, 2);
             });
    total += quick_sum(sum);
  }
  return {top, float(total)};
}

// z = product + bias
INLINE void read_logits(Buffer product, const float* bias, int64_t classes, float* z) {
  if (!bias && !product.bf16) {
    store(z + classes / W * W, Vec{});
    __builtin_memcpy(z, product.data, classes * sizeof(float));
    return;
  }
  for_lanes(classes, LANES(int64_t c, int n) {
    store(z + c, load(product, c, n) + (bias ? load(bias + c, n) : Vec{}));
  });
}

// A row of float32 products for `exponentiate` to fetch. Past the last row, that does no harm.
INLINE const float* next_row(Buffer product, int64_t at) {
  return product.bf16 ? nullptr : static_cast<const float*>(product.data) + at;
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
INLINE void emit_softmax(float* z, int64_t classes, float share, bool add, float* out, const float* next = nullptr) {
  const float factor = share / exponentiate(z, classes, next).total;
  for_lanes(classes, LANES(int64_t c, int n) {
    const Vec p = load(z + c) * factor;
    store(out + c, add ? load(out + c, n) + p : p, n);
  });
}

// Lists the k largest of p in falling order, with the lower class first among equals.
void select_top(const float* p, int64_t classes, int64_t k, float* value, int64_t* index) {
  const auto insert = [&](int64_t c, int64_t place) {
    for (; place > 0 && p[c] > value[place - 1]; --place) {
      value[place] = value[place - 1];
      index[place] = index[place - 1];
    }
    value[place] = p[c];
    index[place] = c;
  };
  int64_t block = 0;
  for (; block < k; ++block) insert(block, block);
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

// Returns the row's loss, and writes each label's. With `gradient`, z becomes ∂loss/∂z.
// `next` is for `exponentiate`.
INLINE float cross_entropy(float* z, int64_t classes, const Labels& labels, int64_t row, bool gradient,
                           const float* next = nullptr) {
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
  const Softmax s = exponentiate(z, classes, next);
  const RowLoss r = label_losses(labels, row, classes, s, mean_z, mean_weight);
  if (!gradient) return r.loss;

  const float factor = r.mass / s.total, floor = r.floor;
  if (class_weight)
    for_lanes(classes, LANES(int64_t c, int n) {
      store(z + c, load(z + c) * factor - floor * load(class_weight + c, n));
    });
  else
    for (int64_t c = 0; c < classes; c += W) store(z + c, load(z + c) * factor - floor);
  for (int64_t at = first; at < last; ++at)
    if (target[at] != kNoLabel) z[target[at]] -= hard_weight(labels, at) * score_of(labels, at);
  return r.loss;
}

void softmax_sum(const SoftmaxSum& a, int64_t begin, int64_t end) {
  Scratch z(a.classes);
  for (int64_t row = begin; row < end; ++row) {
    read_logits(a.logits.from(row * a.classes), a.bias, a.classes, z);
    emit_softmax(z, a.classes, a.share, a.add, a.out + row * a.classes, next_row(a.logits, (row + 1) * a.classes));
    if (const int64_t k = a.top.k)
      select_top(a.out + row * a.classes, a.classes, k, a.top.probability + row * k, a.top.index + row * k);
  }
}

void softmax_gradient(const SoftmaxGradient& a, int64_t begin, int64_t end) {
  Scratch z(a.classes);
  for (int64_t row = begin; row < end; ++row) {
    float* logits = a.logits + row * a.classes;
    const float* upstream = a.upstream + row * a.classes;
    __builtin_memcpy(z, logits, a.classes * sizeof(float));
    const float inverse = 1 / exponentiate(z, a.classes).total;
    Vec sum{};
    for_lanes(a.classes, LANES(int64_t c, int n) { sum += load(z + c) * load(upstream + c, n); });
    const float mean = quick_sum(sum) * inverse, factor = a.share * inverse;
    for_lanes(a.classes, LANES(int64_t c, int n) {
      store(logits + c, load(z + c) * factor * (load(upstream + c, n) - mean), n);
    });
  }
}

}  // namespace
}  // namespace fastvqa
