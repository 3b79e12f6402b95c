// The angle transform, and the row normalisation that turns products into cosines.
#pragma once

#include "functions.h"

namespace fastvqa {
namespace {

struct Shifted {
  Vec logit, d_cosine, d_margin;
};

INLINE Shifted shift(Vec cosine, Vec margin, Kind kind, float scale) {
  if (kind == kCos) return {scale * (cosine - margin), splat(scale), splat(-scale)};
  const SinCos m = sincos(margin);
  const Vec square = (1.f - cosine) * (1.f + cosine);
  const Ints off_pole = square > 1e-12f, past_pi = cosine <= -m.cos;
  const Vec root = sqrt(off_pole ? square : splat(1));
  const Vec sine = off_pole ? root : Vec{}, cotangent = off_pole ? cosine / root : Vec{};
  return {scale * (past_pi ? cosine - margin * m.sin : cosine * m.cos - sine * m.sin),
          scale * (past_pi ? splat(1) : m.cos + cotangent * m.sin),
          -scale * (past_pi ? m.sin + margin * m.cos : cosine * m.sin + sine * m.cos)};
}

// A kernel cannot throw, so it leaves word for its binding.
INLINE void check_radians(Vec widest, bool* degrees) {
  if (lane_max(widest) > kMostMargin) __atomic_store_n(degrees, true, __ATOMIC_RELAXED);
}

template <bool Backward>
INLINE void margin_logits_row(const MarginLogits a, int64_t row) {
  const int64_t at = row * a.classes, margin_at = row * a.margin_row_stride;
  const Vec row_margin = splat(load(a.margin, margin_at, 1)[0]);
  Vec widest{};
  const auto apply = LANES(int64_t c, int n, bool shifted) {
    const Vec cosine = load(a.cosine, at + c, n);
    Shifted s{a.scale * cosine, splat(a.scale), Vec{}};
    const Vec margin = a.margin_per_class ? load(a.margin, margin_at + c, n) : row_margin;
    if (!Backward) widest = max(abs(margin), widest);
    if (shifted) s = shift(cosine, margin, a.kind, a.scale);
    if (!Backward) return store(a.out, at + c, s.logit, n);
    const Vec upstream = load(a.upstream, row * a.upstream_row_stride + c, n);
    store(a.out, at + c, upstream * s.d_cosine, n);
    if (a.d_margin) store(a.d_margin + at + c, upstream * s.d_margin, n);
  };
  for_lanes(a.classes, LANES(int64_t c, int n) { apply(c, n, a.width < 0); });
  for (int64_t k = 0; k < a.width; ++k)
    if (const int64_t c = a.target[row * a.width + k]; c != kNoLabel) apply(c, 1, true);
  check_radians(widest, a.degrees);
}

void margin_logits(const MarginLogits& a, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row)
    a.upstream.data ? margin_logits_row<true>(a, row) : margin_logits_row<false>(a, row);
}

void unit_rows(const UnitRows& arguments, int64_t begin, int64_t end) {
  const UnitRows a = arguments;
  for (int64_t row = begin; row < end; ++row) {
    const int64_t at = row * a.width;
    Vec squares{}, along{};
    for_lanes(a.width, LANES(int64_t i, int n) {
      const Vec x = load(a.x, at + i, n);
      squares += x * x;
      if (a.upstream.data) along += x * load(a.upstream, at + i, n);
    });
    const float norm = __builtin_sqrtf(lane_sum(squares)), inverse = norm == 0 ? 1 : 1 / norm;
    const float radial = lane_sum(along) * inverse;
    for_lanes(a.width, LANES(int64_t i, int n) {
      const Vec unit = load(a.x, at + i, n) * inverse;
      store(a.out, at + i, a.upstream.data ? (load(a.upstream, at + i, n) - unit * radial) * inverse : unit, n);
    });
  }
}

}  // namespace
}  // namespace fastvqa
