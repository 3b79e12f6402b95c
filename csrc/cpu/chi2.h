// The χ² solver's passes over a row. Entries are compared in float32 and summed in float64.
#pragma once

#include "../chi2_solver.h"
#include "simd.h"

namespace fastvqa {
namespace {

constexpr int D = W / 2;
typedef double Doubles __attribute__((vector_size(8 * D)));
typedef float Narrow __attribute__((vector_size(4 * D)));

INLINE Doubles widen(const float* x) {
#if defined(__AVX512F__)  // GCC 12 would widen the two halves separately
  return _mm512_maskz_cvtps_pd(0xff, _mm256_loadu_ps(x));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm_loadu_ps(x));
#else
  return __builtin_convertvector(load_as<Narrow>(x, D), Doubles);
#endif
}

// x is padded to whole vectors, with −inf wherever an entry does not count.
INLINE chi2::Moments moments_above(const float* x, int64_t n, double top, double cut) {
  Doubles count[2] = {}, sum[2] = {}, squares[2] = {};
  for (int64_t i = 0; i < n; i += W) {
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const Doubles d = widen(x + i + half * D) - top, kept = d > cut ? d : Doubles{};
      count[half] += d > cut ? Doubles{} + 1 : Doubles{};
      sum[half] += kept;
      squares[half] += kept * kept;
    }
  }
  chi2::Moments m{0, 0, 0};
  for (int i = 0; i < D; ++i) {
    m.count += count[0][i] + count[1][i];
    m.sum += sum[0][i] + sum[1][i];
    m.squares += squares[0][i] + squares[1][i];
  }
  return m;
}

void chi2_rows(const Chi2& a, int64_t begin, int64_t end) {
  typedef uint8_t Bytes __attribute__((vector_size(W)));
  const int64_t size = a.n;
  Scratch scratch(size);
  float* const x = scratch;
  const auto report = [&](int64_t row, double value, double gain) {
    if (a.value) a.value[row] = value;
    if (a.gain) a.gain[row] = gain;
  };
  for (int64_t row = begin; row < end; ++row) {
    const float* points = a.points + row * size;
    const bool* mask = a.mask ? a.mask + row * size : nullptr;
    float* weights = a.weights + row * size;

    Vec tops = splat(-kInf), faults{};
    for_lanes(size, LANES(int64_t i, int n) {
      const Vec v = load(points + i, n);
      const Ints counts = mask ? __builtin_convertvector(load_as<Bytes>(mask + i, n), Ints) != 0 : lane_index() < n;
      const Vec kept = counts ? v : splat(-kInf);
      faults += counts ? v - v : Vec{};  // NaN unless v is finite
      tops = max(kept, tops);
      store(x + i, kept);
    });
    if (lane_sum(faults) != 0) {
      for (int64_t i = 0; i < size; ++i) weights[i] = !mask || mask[i] ? NAN : 0;
      report(row, NAN, NAN);
      continue;
    }
    const double top = lane_max(tops) == -kInf ? 0 : lane_max(tops);

    const auto above = [&](double cut) { return moments_above(x, size, top, cut); };
    const chi2::Solution s = chi2::solve(above, a.radius ? a.radius[row] : a.fixed_radius, a.project);
    for_lanes<D>(size, LANES(int64_t i, int n) {
      const Doubles d = widen(x + i) - top, w = s.base + s.gain * (d - s.mean), positive = w > 0 ? w : Doubles{};
      const Narrow narrow = __builtin_convertvector(d > s.cut ? positive : Doubles{}, Narrow);
      __builtin_memcpy(weights + i, &narrow, n * sizeof(float));
    });
    report(row, top + s.value, s.gain);
  }
}

}  // namespace
}  // namespace fastvqa
