// A frozen linear layer, with the layer norm before it and the activation or the residual after it.
// fastvqa_kernels/frozen/reference.py is its definition. A row's result never depends on the other rows or on the threads.
#pragma once

#include "functions.h"
#include "products.h"
#include "short_sums.h"

namespace fastvqa {
namespace {

INLINE bool is_bytes(Word word) { return word >= kBytes; }

// Each lane's partner, whose number differs from its own in this bit.
template <int Bit>
INLINE Vec partner(Vec x) {
  return [&]<int... I>(Lanes<I...>) __attribute__((always_inline)) {
    return shuffle<(I ^ Bit)...>(x, x);
  }(AllLanes{});
}

template <int Bit = 1>
INLINE Vec rotate_lanes(Vec x) {
  x = partner<Bit>(x) + x * ((lane_index() & Bit) != 0 ? splat(-1) : splat(1));
  if constexpr (2 * Bit < W) return rotate_lanes<2 * Bit>(x);
  return x;
}

// Multiplies each group by Sylvester's Hadamard matrix, whose entries are ±1, and returns the largest magnitude.
// That is NaN if the row is not finite.
INLINE float rotate(float* row, int64_t width) {
  constexpr int N = kRotated / W;
  Bits top{};  // as integers, magnitudes keep their order, and NaN is above them all
  for (float* group = row; group < row + width; group += kRotated) {
    Vec x[N];
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) x[i] = rotate_lanes(load(group + i * W));
#pragma GCC unroll 4
    for (int bit = 1; bit < N; bit *= 2)
#pragma GCC unroll 16
      for (int i = 0; i < N; ++i)
        if (!(i & bit)) {
          const Vec a = x[i], b = x[i + bit];
          x[i] = a + b, x[i + bit] = a - b;
        }
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) {
      store(group + i * W, x[i]);
      const Bits magnitude = (Bits)abs(x[i]);  // only with a name does GCC see a maximum in the next line
      top = magnitude > top ? magnitude : top;
    }
  }
  return lane_max((Vec)top) + fold((Vec)top * 0.f, [](auto a, auto b) { return a + b; });
}

// Rounds row / step to whole numbers, adds `zero`, and writes them as bytes.
INLINE void to_bytes(const float* row, int64_t width, float step, int zero, float* words) {
  const float factor = 1 / step, rounder = kRounder + zero;
  for (int64_t c = 0; c < width; c += W) store_bytes(words + c / 4, (Bits)(load(row + c) * factor + rounder));
}

INLINE void to_words(Word word, const float* row, int64_t width, float* words) {
  for (int64_t c = 0; c < width; c += W) store(Buffer{words, word == kPair}, c, load(row + c), W);
}

INLINE void read_row(Buffer from, int64_t inputs, float* row) {
  for (int64_t c = inputs / W * W; c < round_up(inputs, kRotated); c += W) store(row + c, Vec{});
  with_dtypes(from, Buffer{row, false}, LANES(Buffer from, Buffer) {
    for_lanes(inputs, LANES(int64_t c, int n) { store(row + c, load(from, c, n)); });
  });
}

// A row of zeros has the smallest step, and a NaN stays one.
INLINE float step_for(float top) { return (top < 1e-30f ? 1e-30f : top) / 127; }

void pack_weight(const FrozenWeight& w, const float* weight, int64_t begin, int64_t end) {
  const int64_t width = round_up(w.inputs, kRotated), words = row_words(w.word, w.inputs);
  const Scratch row(width);
  const MatrixScratch scratch(kPanel, words);
  const Matrix packed = scratch.view(kPanel, words);
  for (int64_t first = begin * kPanel; first < end * kPanel; first += kPanel) {
    for (int64_t r = 0, c = first; r < kPanel; ++r, ++c) {
      read_row({const_cast<float*>(weight) + smaller(c, w.outputs - 1) * w.inputs, false}, w.inputs, row);
      w.steps[c] = 1, w.starts[c] = 0;
      if (!is_bytes(w.word)) {
        to_words(w.word, row, width, packed[r]);
        continue;
      }
      const float top = rotate(row, width);
      Vec pairs{};
      for (int64_t i = 0; i < width; i += W) pairs = max(abs(load(row + i) + partner<1>(load(row + i))), pairs);
      const float step = step_for(lane_max(pairs) > top ? lane_max(pairs) : top);  // `add_bytes` says why pairs count
      to_bytes(row, width, step, 0, packed[r]);
      int32_t start = 0;  // takes away the offset of x's bytes
      for (int64_t i = 0; i < width; ++i)
        start -= zero_byte(w.word) * reinterpret_cast<const signed char*>(packed[r])[i];
      __builtin_memcpy(w.starts + c, &start, sizeof start);
      w.steps[c] = step / kRotated;  // the two rotations multiply a product by this
    }
    transpose(packed, w.panels + first * words, kPanel);
  }
}

INLINE void layer_norm(const FrozenLinear& a, float* row) {
  const int64_t inputs = a.weight.inputs;
  const auto mean_of = [&](auto term) __attribute__((always_inline)) {
    Vec sum{};
    for_lanes(inputs, LANES(int64_t c, int n) { sum += pad(term(load(row + c)), n, 0); });
    return fold(sum, [](auto a, auto b) { return a + b; }) / inputs;
  };
  const float mean = mean_of([](Vec x) { return x; });
  const float factor = 1 / __builtin_sqrtf(mean_of([&](Vec x) { return (x - mean) * (x - mean); }) + a.epsilon);
  for_lanes(inputs, LANES(int64_t c, int n) {
    store(row + c, (load(row + c) - mean) * factor * load(a.gain + c, n) + load(a.shift + c, n));
  });
}

template <int N>
INLINE void activate(Activation activation, Vec (&x)[N]) {
  if (activation == kIdentity) return;
  Vec e[N];
  for (int i = 0; i < N; ++i)
    e[i] = x[i] * (activation == kGelu       ? x[i] * -0.5f
                   : activation == kGeluTanh ? x[i] * x[i] * -0.0713548163f - 1.59576912f
                                             : splat(-1.702f));
  exp_each(e);
  for (int i = 0; i < N; ++i) {
    if (activation != kGelu) {
      x[i] /= 1.f + e[i];
      continue;
    }
    // The normal distribution's tail, to 7.5e-8: Abramowitz and Stegun's formula 26.2.17.
    const Vec t = 1.f / (1.f + 0.2316419f * abs(x[i]));
    const Vec series = (((t * 1.330274429f - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f) * t + 0.31938153f;
    const Vec tail = 0.39894228f * t * series * e[i];
    x[i] *= x[i] < 0.f ? tail : 1.f - tail;
  }
}

// From one panel's sums to the result. `columns` is the constant kPanel except in the last panel.
INLINE void finish(const FrozenLinear& a, Matrix sums, const float* row_steps, int64_t first_row, int64_t first_column,
                   int64_t columns) {
  const bool bytes = is_bytes(a.weight.word);
  const Activation activation = a.activation;
  const auto lanes = LANES(int j) { return int(columns < j * W ? 0 : smaller(columns - j * W, W)); };
  Vec step[kTileVectors], bias[kTileVectors];
  for (int j = 0; j < kTileVectors; ++j) {
    step[j] = load(a.weight.steps + first_column + j * W);
    bias[j] = lanes(j) ? load(a.bias + first_column + j * W, lanes(j)) : Vec{};
  }
  const float* residual = a.residual;
  const Buffer out = a.out;
  for (int64_t r = 0, at = first_row * a.weight.outputs + first_column; r < sums.rows; ++r, at += a.weight.outputs) {
    Vec y[kTileVectors];
    for (int j = 0; j < kTileVectors; ++j) {
      const Vec sum = load(sums[r] + j * W);
      y[j] = (bytes ? __builtin_convertvector((Ints)sum, Vec) * row_steps[r] * step[j] : sum) + bias[j];
    }
    activate(activation, y);
    for (int j = 0; j < kTileVectors && lanes(j); ++j)
      store(out, at + j * W, residual ? y[j] + load(residual + at + j * W, lanes(j)) : y[j], lanes(j));
  }
}

// The block's rows as an operand. For bytes, `steps` gets what 1 stands for in each row.
template <Word word>
void prepare_rows(const FrozenLinear& a, int64_t first_row, Matrix x, float* steps) {
  const int64_t inputs = a.weight.inputs, width = round_up(inputs, kRotated);
  const Scratch row(width);
  for (int64_t r = 0; r < x.rows; ++r) {
    read_row(a.x.from((first_row + r) * inputs), inputs, row);
    if (a.gain) layer_norm(a, row);
    if (is_bytes(word))
      to_bytes(row, width, steps[r] = step_for(rotate(row, width)), zero_byte(word), x[r]);
    else
      to_words(word, row, width, x[r]);
  }
}

// sums = start + x[:, k : k + depth] · right. Only short sums read `limits`.
template <Word word>
INLINE void multiply_slice(Matrix x, int64_t k, int64_t depth, const float* limits, const float* right,
                           const float* start, int64_t start_stride, float* sums, Lookahead& ahead) {
  const Strided left = {x.data + k, x.stride, 1};
#ifdef SHORT_SUMS
  if (word == kBytes && x.rows >= kFewestRowsForShortSums)
    return multiply_by_groups(x.rows, left, right, depth, limits + k / kGroupWords, start, start_stride, sums, ahead);
#endif
  multiply<word>(x.rows, left, right, kPanel, depth, start, start_stride, sums, kPanel, &ahead);
}

// Makes the columns of a few panels. A slice of x stays in the second-level cache while they take their turns at it.
template <Word word>
void multiply_panels(const FrozenLinear& a, int64_t first_row, Matrix x, const float* row_steps, const float* limits,
                     int64_t first, int64_t last, float* all_sums) {
  const FrozenWeight& w = a.weight;
  const int64_t words = x.columns, slices = (words + kDepth - 1) / kDepth;
  const int64_t slice = round_up((words + slices - 1) / slices, is_bytes(word) ? kGroupWords : 1);
  for (int64_t k = 0; k < words; k += slice)
    for (int64_t p = first; p < last; ++p) {
      const int64_t depth = smaller(slice, words - k), column = p * kPanel;
      const bool is_final = k + slice >= words;
      const int64_t next = p + 1 < last ? (p + 1) * words + k : is_final ? last * words : first * words + k + slice;
      Lookahead ahead = {reinterpret_cast<const char*>(w.panels + next * kPanel), 1, slice * kPanel * 4};
      const Matrix sums = {all_sums + (slices > 1 ? p - first : 0) * x.rows * kPanel, x.rows, kPanel, kPanel};
      multiply_slice<word>(x, k, depth, limits, w.panels + (p * words + k) * kPanel, k ? sums.data : w.starts + column,
                           k ? kPanel : 0, sums.data, ahead);
      if (is_final && column + kPanel <= w.outputs)
        finish(a, sums, row_steps, first_row, column, kPanel);
      else if (is_final)
        finish(a, sums, row_steps, first_row, column, w.outputs - column);
    }
}

template <Word word>
void frozen_blocks(const FrozenLinear& a, int64_t begin, int64_t end) {
  constexpr int64_t kTogether = 128 / kPanel;
  const int64_t words = row_words(word, a.weight.inputs), panels = (a.weight.outputs + kPanel - 1) / kPanel;
  const int64_t most_rows = a.rows / a.row_blocks + 1;
  const Scratch row_steps(most_rows), sums(most_rows * kTogether * kPanel);
  const Scratch limits(word == kBytes ? words / kGroupWords : 0);
  const MatrixScratch operand(most_rows, words);
  for (int64_t block = begin; block < end; ++block) {
    const int64_t down = block / a.column_blocks, across = block % a.column_blocks;
    const int64_t first_row = a.rows * down / a.row_blocks, last = panels * (across + 1) / a.column_blocks;
    const Matrix x = operand.view(a.rows * (down + 1) / a.row_blocks - first_row, words);
    if (block == begin || across == 0) {
      prepare_rows<word>(a, first_row, x, row_steps);
#ifdef SHORT_SUMS
      if (word == kBytes) find_length_limits(x, limits);
#endif
    }
    for (int64_t p = panels * across / a.column_blocks; p < last; p += kTogether)
      multiply_panels<word>(a, first_row, x, row_steps, limits, p, smaller(p + kTogether, last), sums);
  }
}

void frozen_linear(const FrozenLinear& a, int64_t begin, int64_t end) {
  switch (a.weight.word) {
    case kFloat: return frozen_blocks<kFloat>(a, begin, end);
    case kPair: return frozen_blocks<kPair>(a, begin, end);
    case kBytes: return frozen_blocks<kBytes>(a, begin, end);
    default: return frozen_blocks<kFastBytes>(a, begin, end);
  }
}

}  // namespace
}  // namespace fastvqa
