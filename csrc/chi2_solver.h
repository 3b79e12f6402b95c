// The arithmetic of the χ² solver, shared by the C++ and CUDA kernels.
//
// On its support of k entries, with mean μ, the solution is w = 1/k + gain·(x − μ). It is positive
// above the cut μ − 1/(k·gain). The cut of any superset of the true support lies below the true cut,
// so dropping the entries under it and solving again ends at the exact answer, with no sort.
#pragma once

#include <math.h>

#ifdef __CUDACC__
#define CHI2_INLINE __host__ __device__ __forceinline__
#else
#define CHI2_INLINE __attribute__((always_inline)) inline
#endif

namespace chi2 {

// Sums over the entries above a cut. Entries are measured from the row's largest, which makes
// ties exact zeros and bounds the cancellation in the variance.
struct Moments {
  double count, sum, squares;
};

struct Solution {
  double cut, base, mean, gain, value;

  CHI2_INLINE double weight(double x) const {
    const double w = base + gain * (x - mean);
    return x > cut && w > 0 ? w : 0;
  }
};

// `above(cut)` returns the row's Moments. A projection's gain stops at 1, where only the simplex binds.
template <class Above>
CHI2_INLINE Solution solve(Above above, double radius, bool project) {
  Solution s{-HUGE_VAL, 0, 0, 0, 0};
  Moments m = above(s.cut);
  const double n = m.count;
  while (m.count > 0) {
    const double k = m.count;
    s.base = 1 / k;
    s.mean = m.sum / k;
    const double spread = m.squares - m.sum * s.mean;
    const double slack = fmax((radius * k - (n - k)) / (n * k), 0.0);
    s.gain = spread > 0 ? sqrt(slack / spread) : 0;
    if (project) s.gain = spread > 0 || slack == 0 ? fmin(s.gain, 1.0) : 1;
    s.value = s.mean + s.gain * spread;
    if (!(spread > 0 && s.gain > 0)) break;
    const double cut = fmax(s.mean - s.base / s.gain, s.cut);
    m = above(cut);
    if (!(m.count < k)) break;
    s.cut = cut;
  }
  return s;
}

}  // namespace chi2
