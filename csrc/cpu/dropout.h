// Dropout whose mask follows from a seed, so that nothing is kept for the backward pass.
#pragma once

#include "functions.h"

namespace fastvqa {
namespace {

// The factors of one row: 0 or 1 / (1 − p).
class Dropout {
 public:
  Dropout(float dropout, uint64_t seed, int64_t row)
      : random_(seed, row), threshold_(uint32_t(double(dropout) * 0x1p32)), kept_(1 / (1 - dropout)) {}

  INLINE Vec operator()(int64_t unit) const {
    return threshold_ == 0 ? splat(1) : random_.bits(unit) >= threshold_ ? splat(kept_) : Vec{};
  }

 private:
  RowRandom random_;
  uint32_t threshold_;
  float kept_;
};

void dropout(const Dropped& arguments, int64_t begin, int64_t end) {
  const Dropped a = arguments;
  for (int64_t row = begin, at = begin * a.width; row < end; ++row, at += a.width) {
    const Dropout factor(a.dropout, a.seed, row);
    for_lanes(a.width, LANES(int64_t i, int n) { store(a.out, at + i, load(a.x, at + i, n) * factor(i), n); });
  }
}

}  // namespace
}  // namespace fastvqa
