// exp, log, sine, cosine and counter-based random numbers, a vector at a time.
// Each is a range reduction and a Taylor series that is accurate to float32 rounding.
#pragma once

#include "simd.h"

namespace fastvqa {
namespace {

// Adding this rounds a float to an integer, which then stands in the low bits.
constexpr float kRounder = 12582912.f;

// Exactly 0 below −80, which keeps slow denormal numbers out of the products that follow.
// Each step waits for the last, so several vectors go through the steps together.
template <int N>
INLINE void exp_each(Vec (&x)[N]) {
  Vec rounded[N], r[N], p[N];
  for (int i = 0; i < N; ++i) {
    const Vec bounded = x[i] > 88.f ? splat(88.f) : x[i];
    rounded[i] = bounded * 1.44269504f + kRounder;
    const Vec k = rounded[i] - kRounder;
    r[i] = bounded - k * 0.693145752f - k * 1.42860677e-6f;
  }
  for (int i = 0; i < N; ++i) p[i] = (r[i] * (1.f / 5040) + 1.f / 720) * r[i] + 1.f / 120;
  for (int i = 0; i < N; ++i) p[i] = (p[i] * r[i] + 1.f / 24) * r[i] + 1.f / 6;
  for (int i = 0; i < N; ++i) p[i] = (p[i] * r[i] + 0.5f) * r[i] + 1.f;
  for (int i = 0; i < N; ++i)
    x[i] = x[i] < -80.f ? Vec{} : (p[i] * r[i] + 1.f) * (Vec)(((Bits)rounded[i] + 127) << 23);
}

INLINE Vec exp(Vec x) {
  Vec one[] = {x};
  exp_each(one);
  return one[0];
}

// Calls use(c, n, exp(argument(c, n))) for each vector of a row, where n is as in `for_lanes`.
template <class Argument, class Use>
INLINE void for_exps(int64_t size, Argument argument, Use use) {
  constexpr int kTogether = 4;
  int64_t c = 0;
  for (; c + kTogether * W <= size; c += kTogether * W) {
    Vec x[kTogether];
    for (int i = 0; i < kTogether; ++i) x[i] = argument(c + i * W, W);
    exp_each(x);
    for (int i = 0; i < kTogether; ++i) use(c + i * W, W, x[i]);
  }
  for_lanes(size - c, LANES(int64_t i, int n) { use(c + i, n, exp(argument(c + i, n))); });
}

// For positive normal x.
INLINE Vec log(Vec x) {
  const Ints exponent = ((Ints)x - 0x3f3504f3) >> 23;  // so that the mantissa lies in [√½, √2)
  const Vec m = (Vec)((Bits)x - ((Bits)exponent << 23));
  const Vec s = (m - 1.f) / (m + 1.f), q = s * s;
  const Vec series = (((q * (2.f / 9) + 2.f / 7) * q + 2.f / 5) * q + 2.f / 3) * q + 2.f;
  return s * series + __builtin_convertvector(exponent, Vec) * 0.693147181f;
}

struct SinCos {
  Vec sin, cos;
};

INLINE SinCos sincos(Vec x) {
  const Vec rounded = x * 0.318309886f + kRounder, k = rounded - kRounder;
  const Vec r = x - k * 3.140625f - k * 9.67653590e-4f, q = r * r;
  Vec s = q * (-1.f / 39916800) + 1.f / 362880, c = q * (1.f / 479001600) - 1.f / 3628800;
  s = (((s * q - 1.f / 5040) * q + 1.f / 120) * q - 1.f / 6) * q * r + r;
  c = ((((c * q + 1.f / 40320) * q - 1.f / 720) * q + 1.f / 24) * q - 0.5f) * q + 1.f;
  const Bits sign = (Bits)rounded << 31;
  return {(Vec)((Bits)s ^ sign), (Vec)((Bits)c ^ sign)};
}

INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }
INLINE Vec tanh(Vec x) { return 2.f * sigmoid(2.f * x) - 1.f; }

INLINE Vec abs(Vec x) { return (Vec)((Bits)x & 0x7fffffffu); }

// With a series near 0, where tanh above has a small absolute error but a large relative one.
INLINE Vec precise_tanh(Vec x) {
  const Vec q = x * x, e = exp(-2.f * abs(x));
  const Vec series = ((((q * (62.f / 2835) - 17.f / 315) * q + 2.f / 15) * q - 1.f / 3) * q + 1.f) * x;
  return q < 0.0625f ? series : (x < 0.f ? e - 1.f : 1.f - e) / (1.f + e);
}

// log(1 + x) for x from 0 to 1, as the series of 2·atanh(s).
INLINE Vec log1p(Vec x) {
  const Vec s = x / (2.f + x), q = s * s;
  return s * ((((((q * (2.f / 13) + 2.f / 11) * q + 2.f / 9) * q + 2.f / 7) * q + 2.f / 5) * q + 2.f / 3) * q + 2.f);
}

// softplus(z) is max(z, 0) plus the remainder.
struct Logistic {
  Vec remainder, sigmoid;
};

INLINE Logistic logistic(Vec z) {
  const Vec e = exp(-abs(z));
  return {log1p(e), (z > 0.f ? splat(1) : e) / (1.f + e)};
}

template <class T>
INLINE T mix(T h) {
  h = (h ^ (h >> 16)) * 0x7feb352du;
  h = (h ^ (h >> 15)) * 0x846ca68bu;
  return h ^ (h >> 16);
}

// The random numbers of one row. fastvqa_kernels/_core/noise.py is their definition.
class RowRandom {
 public:
  RowRandom(uint64_t seed, int64_t row)
      : first_(mix(mix(uint32_t(seed) + 0x9e3779b9u) ^ uint32_t(row))),
        second_(mix(mix(uint32_t(seed >> 32) + 0x3c6ef372u) + first_)) {}

  INLINE Bits bits(int64_t column) const {
    return mix((((Bits)lane_index() + uint32_t(column)) ^ first_) * 0x2c1b3c6du + second_);
  }

  INLINE Vec normal(int64_t column) const {
    const Bits a = bits(column), b = mix(a + first_);
    const Vec u = __builtin_convertvector((Ints)(a >> 8) + 1, Vec) * 0x1p-24f;
    const Vec turn = __builtin_convertvector((Ints)(b >> 8), Vec) * 0x1p-24f;
    return sqrt(-2.f * log(u)) * sincos(turn * 3.14159265f).cos;
  }

 private:
  uint32_t first_, second_;
};

}  // namespace
}  // namespace fastvqa
