// A layer's products for so few rows that laying the weight out would cost more than multiplying it.
// Each goes along the weight's memory once, whichever way it is stored, and multiplies in float32.
#pragma once

#include "products.h"

namespace fastvqa {
namespace {

constexpr int kFewRows = 4;
constexpr int kLines = kTileVectors;  // of the weight at a time

// A part of a weight or of its gradient: `count` lines of `length` values, which are contiguous.
struct Lines {
  Buffer values;
  int64_t count, length, stride;
};

// out[r][i] = left[r] · lines[i]. `squares`, unless it is null, gets each line's dot product with itself.
template <int Rows>
void dot_lines(Matrix left, Lines lines, Matrix out, float* squares) {
  for (int64_t first = 0; first < lines.count; first += kLines) {
    Vec sum[kLines][Rows + 1] = {};
    with_dtypes(lines.values, {}, LANES(Buffer values, Buffer) {
      for_lanes(lines.length, LANES(int64_t k, int n) {
#pragma GCC unroll 4
        for (int i = 0; i < kLines; ++i) {  // a short last group repeats its last line
          const Vec w = load(values, smaller(first + i, lines.count - 1) * lines.stride + k, n);
#pragma GCC unroll 5
          for (int r = 0; r <= Rows; ++r) sum[i][r] += w * (r < Rows ? load(left[r] + k, n) : w);
        }
      });
    });
#pragma GCC unroll 4
    for (int i = 0; i < kLines; ++i) {
      const int64_t line = smaller(first + i, lines.count - 1);
      if (squares) squares[line] = quick_sum(sum[i][Rows]);
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) out[r][line] = quick_sum(sum[i][r]);
    }
  }
}

// out[r] = Σ left[r][i] · lines[i]
template <int Rows>
void combine_lines(Matrix left, Lines lines, Matrix out) {
  constexpr int kTogether = 8;  // lines, whose sum is rounded before it joins the total
  for (int r = 0; r < Rows; ++r) __builtin_memset(out[r], 0, lines.length * sizeof(float));
  const auto add = [&]<int Count>(int64_t first) __attribute__((always_inline)) {
    float factor[Rows][Count];
    for (int r = 0; r < Rows; ++r) __builtin_memcpy(factor[r], left[r] + first, sizeof factor[r]);
    with_dtypes(lines.values.from(first * lines.stride), {}, LANES(Buffer values, Buffer) {
      for_lanes(lines.length, LANES(int64_t k, int n) {
        Vec sum[Rows] = {};
#pragma GCC unroll 8
        for (int i = 0; i < Count; ++i) {
          const Vec w = load(values, i * lines.stride + k, n);
          for (int r = 0; r < Rows; ++r) sum[r] += factor[r][i] * w;
        }
        for (int r = 0; r < Rows; ++r) add_to(out[r] + k, sum[r], n);
      });
    });
  };
  int64_t first = 0;
  for (; first + kTogether <= lines.count; first += kTogether) add.template operator()<kTogether>(first);
  for (; first < lines.count; ++first) add.template operator()<1>(first);
}

// lines[i] = Σ left[r][i] · right[r]
template <int Rows>
void fill_lines(Matrix left, Matrix right, Lines lines) {
  with_dtypes({}, lines.values, LANES(Buffer, Buffer values) {
    for (int64_t i = 0; i < lines.count; ++i) {
      float factor[Rows];
      for (int r = 0; r < Rows; ++r) factor[r] = left[r][i];
      for_lanes(lines.length, LANES(int64_t k, int n) {
        Vec sum{};
        for (int r = 0; r < Rows; ++r) sum += factor[r] * load(right[r] + k, n);
        store(values, i * lines.stride + k, sum, n);
      });
    }
  });
}

// Calls body<rows>(), for 1 to kFewRows rows.
template <class Body>
INLINE void with_rows(int64_t rows, Body body) {
  switch (rows) {
    case 1: return body.template operator()<1>();
    case 2: return body.template operator()<2>();
    case 3: return body.template operator()<3>();
    default: return body.template operator()<kFewRows>();
  }
}

}  // namespace
}  // namespace fastvqa
