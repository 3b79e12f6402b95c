// From a row of the head's product to its loss and gradient. The row is read once and written once;
// all that lies between stays in the first-level cache.
#pragma once

#include "margin.h"
#include "softmax.h"

namespace fastvqa {
namespace {

// One row's labels. Their losses go where the row's partials hold the derivatives by the scores.
INLINE Labels labels_of(const HeadLoss& a, int64_t row) {
  Labels labels = a.labels;
  labels.target += row * labels.width;
  if (labels.score) labels.score += row * labels.width;
  labels.nll = a.partials + row * (1 + 2 * labels.width) + 1;
  return labels;
}

INLINE float softmax_row(const HeadLoss a, const Labels& labels, int64_t at, float* z, float* slope) {
  read_logits(a.product.from(at), a.bias, a.classes, z);
  if (a.softcap > 0) cap_logits(z, a.classes, a.softcap, slope);
  const float loss = cross_entropy(z, a.classes, labels, 0, a.gradient.data, next_row(a.product, at + a.stride));
  if (a.gradient.data)
    for_lanes(a.classes, LANES(int64_t c, int n) {
      store(a.gradient, at + c, a.softcap > 0 ? load(z + c) * load(slope + c) : load(z + c), n);
    });
  return loss;
}

// softplus(z) is max(z, 0) plus a remainder. They are summed apart, since the labels' terms cancel the first.
INLINE float binary_row(const HeadLoss a, const Labels& labels, int64_t at, float* d_z) {
  const auto logits = LANES(int64_t c, int n) {
    return pad(load(a.product, at + c, n) + (a.bias ? load(a.bias + c, n) : Vec{}), n, -kInf);
  };
  // What a positive counts for, beyond 1.
  const auto surplus = LANES(int64_t c) { return labels.class_weight ? labels.class_weight[c] - 1 : 0; };
  for (int64_t k = 0; k < labels.width; ++k) {
    const int64_t c = labels.target[k];
    if (c == kNoLabel) continue;
    const Vec z = logits(c, 1);
    labels.nll[k] = -z[0];
    if (surplus(c) == 0) continue;
    const float remainder = logistic(z).remainder[0];
    labels.nll[k] = z[0] > 0 ? surplus(c) * remainder - z[0] : surplus(c) * remainder - (surplus(c) + 1) * z[0];
  }
  double loss = weighted(labels, 0);
  for (int64_t block = 0; block < a.classes; block += 1024) {  // short float32 sums keep long rows accurate
    Vec positive{}, remainder{};
    for_lanes(smaller(1024, a.classes - block), LANES(int64_t i, int n) {
      const Vec z = logits(block + i, n);
      const Logistic l = logistic(z);
      positive += max(z, Vec{});
      remainder += l.remainder;
      store(d_z + block + i, l.sigmoid);
    });
    loss += double(lane_sum(positive)) + lane_sum(remainder);
  }
  if (!a.gradient.data) return loss;
  for (int64_t k = 0; k < labels.width; ++k)
    if (const int64_t c = labels.target[k]; c != kNoLabel)
      d_z[c] -= score_of(labels, k) * (1 + (surplus(c) == 0 ? 0 : surplus(c) * logistic(-logits(c, 1)).sigmoid[0]));
  for_lanes(a.classes, LANES(int64_t c, int n) { store(a.gradient, at + c, load(d_z + c), n); });
  return loss;
}

// weight·value, where a weight of 0 silences a masked class's infinite value.
INLINE Vec weigh(Vec weight, Vec value) { return weight == 0.f ? Vec{} : weight * value; }

// Either linear loss against one row of class probabilities, as torch defines it.
INLINE float probability_row(const HeadLoss a, const float* p, int64_t at, float* z, float* exponentials) {
  const float smoothing = a.labels.smoothing, *class_weight = a.labels.class_weight;
  const auto aim = LANES(int64_t c, int n) {
    const Vec smoothed = pad(load(p + c, n) * (1 - smoothing) + smoothing / a.classes, n, 0);
    return class_weight ? smoothed * load(class_weight + c, n) : smoothed;
  };
  read_logits(a.product.from(at), a.bias, a.classes, z);
  Vec loss{}, mass{};
  if (a.kind == kBinary) {
    for_lanes(a.classes, LANES(int64_t c, int n) {
      const Vec logit = load(z + c), yes = aim(c, n), no = pad(1.f - load(p + c, n), n, 0);
      const Logistic l = logistic(logit);
      loss += weigh(yes, max(-logit, Vec{}) + l.remainder) + weigh(no, max(logit, Vec{}) + l.remainder);
      if (a.gradient.data) store(a.gradient, at + c, (yes + no) * l.sigmoid - yes, n);
    });
    return quick_sum(loss);
  }
  __builtin_memcpy(exponentials, z, a.classes * sizeof(float));
  const Softmax s = exponentiate(exponentials, a.classes);
  for_lanes(a.classes, LANES(int64_t c, int n) {
    loss += weigh(aim(c, n), s.top - load(z + c));
    mass += aim(c, n);
  });
  const float all = quick_sum(mass), factor = all / s.total;
  if (a.gradient.data)
    for_lanes(a.classes, LANES(int64_t c, int n) {
      store(a.gradient, at + c, load(exponentials + c) * factor - aim(c, n), n);
    });
  return quick_sum(loss) + all * __builtin_logf(s.total);
}

// A label's cosine in float32, and its nearest sub-centre. Near 1, a bfloat16 cosine has lost the angle.
float exact_cosine(const HeadLoss& a, Buffer x, int64_t c, float* center) {
  float nearest = 0;
  for (int64_t j = 0; j < a.centers; ++j) {
    const Buffer weight = a.weight.from((c * a.centers + j) * a.width);
    Vec xw{}, xx{}, ww{};
    for_lanes(a.width, LANES(int64_t i, int n) {
      const Vec left = load(x, i, n), right = load(weight, i, n);
      xw += left * right;
      xx += left * left;
      ww += right * right;
    });
    const float lengths = __builtin_sqrtf(lane_sum(xx) * lane_sum(ww));  // rounding has moved them off 1
    const float cosine = lengths == 0 ? 0 : lane_sum(xw) / lengths;
    if (j == 0 || cosine > nearest || cosine != cosine) {
      nearest = cosine;
      if (a.centers > 1) center[c] = j;
    }
  }
  return nearest;
}

struct MarginScratch {
  float *z, *slope, *shifted, *cosine, *center;  // `shifted` is z before the scale
};

INLINE float margin_row(const HeadLoss a, const Labels& labels, int64_t at, int64_t row, const MarginScratch s) {
  const Margins m = a.margins;
  if (a.centers > 1) nearest_centers(a.product, at, a.classes, a.centers, s.cosine, s.center);
  const auto cosine = LANES(int64_t c, int n) {
    return a.centers > 1 ? load(s.cosine + c, n) : load(a.product, at + c, n);
  };
  const auto keep = LANES(int64_t c, Shifted shifted, int n) {
    store(s.z + c, m.scale * shifted.logit, n);
    store(s.slope + c, m.scale * shifted.d_cosine, n);
    if (m.learns_scale) store(s.shifted + c, shifted.logit, n);
  };
  ClassMargins class_margin(m, row, row, a.classes);

  if (shifts_every_class(m)) {
    // The margins get a loop of their own: two short dependency chains overlap better than one long one.
    for_lanes(a.classes, LANES(int64_t c, int n) { store(s.slope + c, class_margin(c, n)); });
    for_lanes(a.classes, LANES(int64_t c, int n) { keep(c, shift(cosine(c, n), load(s.slope + c), a.kind, 1), W); });
  } else {
    for_lanes(a.classes, LANES(int64_t c, int n) { keep(c, {cosine(c, n), splat(1), Vec{}}, W); });
  }

  float *d_scale = labels.nll - 1, *d_target_margin = labels.nll + labels.width;
  for (int64_t k = 0; k < labels.width; ++k) {
    const int64_t c = labels.target[k];
    if (c == kNoLabel) continue;
    const Vec aim = splat(m.target ? m.target[row * labels.width + k] : m.fixed_target);
    class_margin.widest = max(abs(aim), class_margin.widest);
    bool first = true;
    for (int64_t j = 0; first && j < k; ++j) first = labels.target[j] != c;
    if (!first) continue;  // a class's first label decides
    const Vec own = a.x.data ? splat(exact_cosine(a, a.x.from(at / a.stride * a.width), c, s.center)) : cosine(c, 1);
    const Shifted shifted = shift(own, (1 - m.blend) * class_margin(c, 1) + m.blend * aim, a.kind, 1);
    keep(c, shifted, 1);
    d_target_margin[k] = m.blend * m.scale * shifted.d_margin[0];
  }
  check_radians(class_margin.widest, m.degrees);

  const float loss = cross_entropy(s.z, a.classes, labels, 0, a.gradient.data, next_row(a.product, at + a.stride));
  if (!a.gradient.data) return loss;
  for (int64_t k = 0; k < labels.width; ++k)
    if (labels.target[k] != kNoLabel) d_target_margin[k] *= s.z[labels.target[k]];
  if (m.learns_scale) {
    Vec sum{};
    for_lanes(a.classes, LANES(int64_t c, int n) { sum += load(s.z + c, n) * load(s.shifted + c, n); });
    *d_scale = lane_sum(sum);
  }
  if (a.centers == 1)
    for_lanes(a.classes, LANES(int64_t c, int n) { store(a.gradient, at + c, load(s.z + c) * load(s.slope + c), n); });
  else
    for (int64_t c = 0; c < a.classes; ++c)
      for (int64_t j = 0; j < a.centers; ++j)
        store(a.gradient, at + c * a.centers + j, splat(s.center[c] == j ? s.z[c] * s.slope[c] : 0), 1);
  return loss;
}

// What a row adds to the mean's divisor.
INLINE float row_count(const HeadLoss& a, const Labels& labels) {
  float count = a.kind == kBinary || a.probabilities;
  for (int64_t k = 0; k < labels.width; ++k)
    if (labels.target[k] != kNoLabel) count = a.weighted_mean ? count + labels.class_weight[labels.target[k]] : 1;
  return count;
}

void head_loss(const HeadLoss& a, int64_t begin, int64_t end) {
  const int64_t pooled = a.centers > 1 ? a.classes : 0;
  Scratch z(a.classes), slope(a.classes), shifted(a.margins.learns_scale ? a.classes : 0);
  Scratch cosine(pooled), center(pooled);
  for (int64_t i = begin; i < end; ++i) {
    const int64_t row = a.rows ? a.rows[i] : a.first_row + i, at = i * a.stride;
    const Labels labels = labels_of(a, row);
    for (int64_t k = -1; k < 2 * labels.width; ++k) labels.nll[k] = 0;  // all of the row's partials
    a.losses[row] = a.probabilities      ? probability_row(a, a.probabilities + row * a.classes, at, z, slope)
                    : a.kind == kSoftmax ? softmax_row(a, labels, at, z, slope)
                    : a.kind == kBinary  ? binary_row(a, labels, at, z)
                                         : margin_row(a, labels, at, row, {z, slope, shifted, cosine, center});
    a.counts[row] = row_count(a, labels);
  }
}

}  // namespace
}  // namespace fastvqa
