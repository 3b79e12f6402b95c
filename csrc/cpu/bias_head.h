// The bias head's two softmaxes of a row of logits, and their gradient. bias_head/reference.py is the definition.
#pragma once

#include "softmax.h"

namespace fastvqa {
namespace {

INLINE Ints load_mask(const bool* from, int n) {
  typedef int8_t Bytes __attribute__((vector_size(W)));
  const Bytes raw = load_as<Bytes>(from, n);
#if defined(__AVX2__) && !defined(__AVX512F__)  // GCC 12 would move them one at a time
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)raw)) != 0;
#else
  return __builtin_convertvector(raw, Ints) != 0;
#endif
}

void bias_head(const BiasHead& arguments, int64_t begin, int64_t end) {
  const BiasHead a = arguments;
  const Labels& labels = a.labels;
  const Scratch z(a.classes), masked(a.classes);
  for (int64_t row = begin, at = begin * a.classes; row < end; ++row, at += a.classes) {
    const bool* possible = a.possible + a.group[row] * a.classes;
    for_lanes(a.classes, LANES(int64_t c, int n) {
      const Vec logit = load(a.logits, at + c, n) + (a.bias ? load(a.bias + c, n) : Vec{});
      store(z + c, logit);
      store(masked + c, (load_mask(possible + c, n) ? logit : splat(a.ruled_out)) / a.temperature);
    });
    emit_softmax(masked, a.classes, 1, false, a.tempered + at);
    for (int64_t k = row * labels.width; k < (row + 1) * labels.width; ++k) {
      const int64_t c = labels.target[k];
      labels.nll[k] = c == kNoLabel ? 0 : z[c];
      a.margins[k] = c == kNoLabel ? 0 : 1 - a.tempered[at + c];
    }
    const Softmax s = exponentiate(z, a.classes);
    a.losses[row] = label_losses(labels, row, a.classes, s, 0, 0).loss;
    for_lanes(a.classes, LANES(int64_t c, int n) { store(a.probability + at + c, load(z + c) * (1 / s.total), n); });
  }
}

void bias_head_backward(const BiasHead& arguments, int64_t begin, int64_t end) {
  const BiasHead a = arguments;
  const Labels& labels = a.labels;
  const Scratch d_z(a.classes);
  for (int64_t row = begin, at = begin * a.classes; row < end; ++row, at += a.classes) {
    const bool* possible = a.possible + a.group[row] * a.classes;
    const auto for_labels = [&](auto use) __attribute__((always_inline)) {
      for (int64_t k = row * labels.width; k < (row + 1) * labels.width; ++k)
        if (const int64_t c = labels.target[k]; c != kNoLabel)
          use(c, a.losses ? a.losses[row] * score_of(labels, k) : 0,
              a.margins ? a.margins[k] * a.tempered[at + c] / a.temperature : 0);
    };
    float mass = 0, pulled = 0;
    for_labels([&](int64_t, float score, float pull) { mass += score, pulled += pull; });
    for_lanes(a.classes, LANES(int64_t c, int n) {
      const Vec by_margin = load_mask(possible + c, n) ? pulled * load(a.tempered + at + c, n) : Vec{};
      store(d_z + c, mass * load(a.probability + at + c, n) + by_margin);
    });
    for_labels([&](int64_t c, float score, float pull) { d_z[c] -= score + (possible[c] ? pull : 0); });
    for_lanes(a.classes, LANES(int64_t c, int n) { store(a.logits, at + c, load(d_z + c), n); });
  }
}

}  // namespace
}  // namespace fastvqa
