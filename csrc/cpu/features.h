// Reads features as they are stored, and standardises them on the way.
#pragma once

#include "simd.h"

namespace fastvqa {
namespace {

INLINE Vec from_float16(Halves raw) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)raw);
#elif defined(__AVX2__) && defined(__F16C__)
  return _mm256_cvtph_ps((__m128i)raw);
#else
  const Bits bits = __builtin_convertvector(raw, Bits), size = bits & 0x7fff;
  const Vec denormal = __builtin_convertvector((Ints)size, Vec) * 0x1p-24f;
  const Bits normal = (size << 13) + (size >= 0x7c00 ? Bits{} + (224 << 23) : Bits{} + (112 << 23));
  return (Vec)((size < 0x400 ? (Bits)denormal : normal) | (bits & 0x8000) << 16);
#endif
}

// Writes `columns` values of one row, from `first` on. Zeros fill the last vector.
INLINE void read_features(const Features from, int64_t row, int64_t first, int64_t columns, float* to) {
  const Buffer x = from.x.from(row * from.stride + first);
  const auto copy = [&](auto value) __attribute__((always_inline)) {
    if (!from.scale) return for_lanes(columns, LANES(int64_t c, int n) { store(to + c, value(c, n)); });
    for_lanes(columns, LANES(int64_t c, int n) {
      store(to + c, value(c, n) * load(from.scale + first + c, n) + load(from.shift + first + c, n));
    });
  };
  if (from.half)
    copy(LANES(int64_t c, int n) { return from_float16(load_as<Halves>(static_cast<const uint16_t*>(x.data) + c, n)); });
  else
    copy(LANES(int64_t c, int n) { return load(x, c, n); });
}

}  // namespace
}  // namespace fastvqa
