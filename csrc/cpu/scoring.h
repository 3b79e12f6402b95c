// Passes over rows of logits at inference. Each row is read once and then stays in the cache.
#pragma once

#include "softmax.h"

namespace fastvqa {
namespace {

// Writes exp(z − top) for z = the row at length 1, over the temperature. Returns the sum of what it wrote.
INLINE float exponentiate_unit_row(const float* row, int64_t classes, float temperature, float* z) {
  Vec squares{};
  for_lanes(classes, LANES(int64_t c, int n) {
    const Vec x = load(row + c, n);
    store(z + c, x);
    squares += x * x;
  });
  const float norm = __builtin_sqrtf(quick_sum(squares));
  const float factor = 1 / ((norm == 0 ? 1 : norm) * temperature);
  for (int64_t c = 0; c < classes; c += W) store(z + c, load(z + c) * factor);
  return exponentiate(z, classes, row + classes).total;
}

void mixed_log_softmax(const Mixture& a, int64_t begin, int64_t end) {
  const int64_t classes = a.classes;
  const float inverse_temperature = 1 / a.temperature;
  Scratch z(classes), second(classes);
  for (int64_t row = begin; row < end; ++row) {
    const int64_t at = row * classes;
    const float first_share = a.weight / exponentiate_unit_row(a.first + at, classes, 1, z);
    const float second_share =
        (1 - a.weight) / exponentiate_unit_row(a.second + at, classes, a.second_temperature, second);

    Vec largest{};
    for (int64_t c = 0; c < classes; c += W) {
      const Vec p = max(load(z + c) * first_share + load(second + c) * second_share, splat(__FLT_MIN__));
      store(z + c, p);
      largest = max(p, largest);
    }
    // The logarithms are taken relative to the largest, so a low temperature magnifies less rounding.
    const float inverse_largest = 1 / lane_max(largest);
    float* out = a.out + at;
    for (int64_t c = 0; c < classes; c += W) {
      const Vec tempered = log(load(z + c) * inverse_largest) * inverse_temperature;
      store(z + c, tempered);
      store(second + c, tempered);
      __builtin_prefetch(out + c, 1, 2);
    }
    const Softmax s = exponentiate(second, classes);
    float log_total = s.top + __builtin_logf(s.total);
    if (__builtin_isnan(first_share + second_share)) log_total = __builtin_nanf("");  // which `max` has dropped
    for_lanes(classes, LANES(int64_t c, int n) { store(out + c, load(z + c) - log_total, n); });
  }
}

void softmax_statistics(const Statistics& a, int64_t begin, int64_t end) {
  const int64_t classes = a.classes;
  const float inverse_temperature = 1 / a.temperature;
  Scratch z(classes), e(classes);
  for (int64_t row = begin; row < end; ++row) {
    const float* logits = a.logits + row * classes;
    __builtin_memcpy(z, logits, classes * sizeof(float));
    for (int64_t c = classes; c < round_up(classes, W); ++c) z[c] = -kInf;
    if (a.without) z[a.without[row]] = -kInf;
    Vec largest = splat(-kInf);
    for (int64_t c = 0; c < classes; c += W) largest = max(load(z + c), largest);
    const float top = lane_max(largest);
    const float shift = top == -kInf ? 0 : top;
    for (int64_t c = 0; c < classes; c += W) store(e + c, (load(z + c) - shift) * inverse_temperature);

    double total = 0, first_moment = 0, second_moment = 0;
    for (int64_t block = 0; block < classes; block += 1024) {  // short float32 sums keep long rows accurate
      Vec sum{}, first{}, second{};
      for_exps(round_up(smaller(1024, classes - block), W), LANES(int64_t c, int) { return load(e + block + c); },
               LANES(int64_t c, int, Vec p) {
                 const Vec gap = p == 0.f ? Vec{} : load(z + block + c) - shift;  // 0 · ∞ would be NaN
                 sum += p;
                 first += p * gap;
                 second += p * gap * gap;
                 __builtin_prefetch(logits + classes + block + c, 0, 2);
               });
      total += quick_sum(sum);
      first_moment += quick_sum(first);
      second_moment += quick_sum(second);
    }
    const double mean = first_moment / total;
    a.top[row] = __builtin_isnan(total) && top < kInf ? float(total) : top;
    a.log_total[row] = __builtin_logf(float(total));
    a.mean[row] = float(mean);
    a.variance[row] = float(second_moment / total - mean * mean);
  }
}

// The first class with the largest logit, where NaN counts as the largest.
INLINE int64_t best_class(const float* logits, int64_t classes) {
  Vec best = splat(-kInf);
  Ints start{}, is_nan{};  // each lane's best lies in the vector that begins at `start`
  for_lanes(classes, LANES(int64_t c, int n) {
    const Vec x = pad(load(logits + c, n), n, -kInf);
    start = x > best ? Ints{} + int32_t(c) : start;
    best = max(x, best);
    is_nan |= x != x;
  });
  const float top = lane_max(best);
  int64_t first = classes;
  bool has_nan = false;
  for (int i = 0; i < W; ++i) {
    if (best[i] == top) first = smaller(first, start[i] + i);
    has_nan |= is_nan[i] != 0;
  }
  if (has_nan)
    for (int64_t c = 0; c < classes; ++c)
      if (__builtin_isnan(logits[c])) return c;
  return first;
}

void row_max(const RowMax& a, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    const float* logits = a.logits + row * a.classes;
    a.index[row] = best_class(logits, a.classes);
    a.value[row] = logits[a.index[row]];
  }
}

}  // namespace
}  // namespace fastvqa
