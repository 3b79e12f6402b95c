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

INLINE bool shifts_every_class(const Margins& m) { return m.table || m.fixed != 0 || m.noise_std > 0; }

// The margins that one row gives to its classes, noise included.
class ClassMargins {
 public:
  ClassMargins(const Margins& m, int64_t row, int64_t noise_row, int64_t classes)
      : table_(m.table ? m.table + (m.group ? m.group[row] * classes : 0) : nullptr),
        fixed_(m.fixed),
        noise_std_(m.noise_std),
        random_(m.seed, noise_row) {}

  INLINE Vec operator()(int64_t c, int n) {
    const Vec margin = table_ ? load(table_ + c, n) : splat(fixed_);
    widest = max(abs(margin), widest);
    return noise_std_ > 0 ? margin + noise_std_ * random_.normal(c) : margin;
  }

  Vec widest{};  // of those read so far, before the noise

 private:
  const float* table_;
  float fixed_, noise_std_;
  RowRandom random_;
};

// Each class's largest cosine, and which of its sub-centres has it.
INLINE void nearest_centers(Buffer product, int64_t at, int64_t classes, int64_t centers, float* cosine,
                            float* center) {
  for (int64_t c = 0; c < classes; ++c)
    for (int64_t j = 0; j < centers; ++j) {
      const float other = load(product, at + c * centers + j, 1)[0];
      const bool nearer = j == 0 || other > cosine[c] || other != other;
      cosine[c] = nearer ? other : cosine[c];
      center[c] = nearer ? j : center[c];
    }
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

// Brings a row of x to length 1. With `upstream`, it takes that gradient back through this instead.
INLINE void unit_row(Buffer x, Buffer upstream, Buffer out, int64_t width) {
  Vec squares{}, along{};
  for_lanes(width, LANES(int64_t i, int n) {
    const Vec value = load(x, i, n);
    squares += value * value;
    if (upstream.data) along += value * load(upstream, i, n);
  });
  const float norm = __builtin_sqrtf(lane_sum(squares)), inverse = norm == 0 ? 1 : 1 / norm;
  const float radial = lane_sum(along) * inverse;
  for_lanes(width, LANES(int64_t i, int n) {
    const Vec unit = load(x, i, n) * inverse;
    store(out, i, upstream.data ? (load(upstream, i, n) - unit * radial) * inverse : unit, n);
  });
}

void unit_rows(const UnitRows& arguments, int64_t begin, int64_t end) {
  const UnitRows a = arguments;
  for (int64_t at = begin * a.width; at < end * a.width; at += a.width)
    unit_row(a.x.from(at), a.upstream.from(at), a.out.from(at), a.width);
}

}  // namespace
}  // namespace fastvqa
