// Products of bytes on AVX2 without VNNI, with 5 multiplications for each 8 that `multiply<kBytes>` takes.
//
// vpmaddubsw leaves a sum of two products in 16 bits, and widening that takes a second multiplication. Here the sums of
// a group of four words are added in 16 bits, and widened once. They may wrap on the way. The result is exact if the
// true sum of those eight products fits, which Cauchy-Schwarz shows from the lengths of their factors. A group whose
// factors are too long, about one in ten in SigLIP, is widened word by word. So the result is always that of `multiply`.
#pragma once

#include "products.h"

namespace fastvqa {
namespace {

constexpr int kGroupWords = 4;

#if defined(__AVX2__) && !defined(__AVX512F__)
#define SHORT_SUMS

constexpr int64_t kFewestRowsForShortSums = 14;  // fewer do not repay the look at the weights

// For each of x's groups, the largest squared length that a weight's eight bytes may have.
void find_length_limits(Matrix x, float* limits) {
  static_assert(W == 2 * kGroupWords);
  for (int64_t k = 0; k < x.columns; k += W) {
    Bits longest = Bits{} + 1;
    for (int64_t r = 0; r < x.rows; ++r) {
      const __m256i magnitudes = _mm256_abs_epi8((__m256i)((Bits)load(x[r] + k) ^ 0x80808080u));
      const Bits pairs = (Bits)_mm256_maddubs_epi16(magnitudes, magnitudes);
      for (int shift = 0; shift < 32; shift += 16) {  // the two halves of a word belong to different sums
        Bits squares = pairs >> shift & 0xffff;
        squares += (Bits)_mm256_shuffle_epi32((__m256i)squares, 0xb1);
        squares += (Bits)_mm256_shuffle_epi32((__m256i)squares, 0x4e);
        longest = squares > longest ? squares : longest;
      }
    }
    for (int i = 0; i < W; i += kGroupWords)  // a weight's squared length saturates at 65535, which must never pass
      limits[(k + i) / kGroupWords] = smaller(32767 * 32767 / longest[i], 65534);
  }
}

// A slice of a panel, with its groups sorted by whether their sums fit 16 bits.
class ShortSums {
 public:
  ShortSums(const float* right, int64_t depth, const float* limits) : right_(right), groups_(depth / kGroupWords) {
    for (int group = 0, others = groups_; group < groups_; ++group) {
      const __m256i limit = _mm256_set1_epi16(int(limits[group]));
      __m256i excess{};
      for (int j = 0; j < kTileVectors; ++j) {
        __m256i squares{}, offset{};
        for (int i = 0; i < kGroupWords; ++i) {
          const __m256i word = (__m256i)load(right + (group * kGroupWords + i) * kPanel + j * W);
          const __m256i magnitudes = _mm256_abs_epi8(word);
          squares = _mm256_adds_epu16(squares, _mm256_maddubs_epi16(magnitudes, magnitudes));
          offset = _mm256_add_epi16(offset, _mm256_maddubs_epi16(_mm256_set1_epi8(1), word));
        }
        excess |= _mm256_subs_epu16(squares, limit);
        offsets_[group][j] = (Bits)offset;
      }
      const bool fits = _mm256_testz_si256(excess, excess);
      order_[fits ? short_groups_++ : --others] = group;
      for (int j = 0; fits && j < kTileVectors; ++j) {
        const __m256i weights = (__m256i)offsets_[group][j];
        offsets_[group][j] = (Bits)_mm256_mullo_epi16(weights, _mm256_set1_epi16(-zero_byte(kBytes)));
        restored_[j] += (Bits)_mm256_madd_epi16(weights, _mm256_set1_epi16(zero_byte(kBytes)));
      }
    }
  }

  // out[rows, kPanel] = start + left[rows, depth] · right[depth, kPanel]
  template <int Rows = 7>
  OPAQUE void multiply(int64_t rows, Strided left, const float* start, int64_t start_stride, float* out,
                       Lookahead& ahead) const {
    for (; rows >= Rows; rows -= Rows) {
      ahead.step();
      for (int j = 0; j < kTileVectors; ++j) tile<Rows>(left, j, start, start_stride, out);
      left.data += Rows * left.row;
      start += Rows * start_stride;
      out += Rows * kPanel;
    }
    if constexpr (Rows > 1) multiply<Rows / 2>(rows, left, start, start_stride, out, ahead);
  }

 private:
  // Makes vector j of each row. The registers hold no more than that beside a group's weights.
  template <int Rows>
  INLINE void tile(Strided left, int j, const float* start, int64_t start_stride, float* out) const {
    Vec sum[Rows];
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) sum[r] = (Vec)restored_[j];
    for (int i = 0; i < short_groups_; ++i) {
      const int64_t group = order_[i];
      const float* b = right_ + group * kGroupWords * kPanel + j * W;
      const Vec b0 = load(b), b1 = load(b + kPanel), b2 = load(b + 2 * kPanel), b3 = load(b + 3 * kPanel);
      const Bits offset = offsets_[group][j], ones = Bits{} + 0x10001u;
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
        const float* a = left.data + r * left.row + group * kGroupWords;
        Bits total, pairs;
        // As one block, for the reason that `add_bytes` gives.
        asm("vpbroadcastd %3, %1; vpmaddubsw %7, %1, %1; vpaddw %11, %1, %1\n"
            "vpbroadcastd %4, %2; vpmaddubsw %8, %2, %2; vpaddw %2, %1, %1\n"
            "vpbroadcastd %5, %2; vpmaddubsw %9, %2, %2; vpaddw %2, %1, %1\n"
            "vpbroadcastd %6, %2; vpmaddubsw %10, %2, %2; vpaddw %2, %1, %1\n"
            "vpmaddwd %12, %1, %1; vpaddd %1, %0, %0"
            : "+x"(sum[r]), "=&x"(total), "=&x"(pairs)
            : "m"(a[0]), "m"(a[1]), "m"(a[2]), "m"(a[3]), "x"(b0), "x"(b1), "x"(b2), "x"(b3), "x"(offset), "x"(ones));
      }
    }
    for (int i = short_groups_; i < groups_; ++i)
#pragma GCC unroll 1
      for (int64_t k = order_[i] * kGroupWords; k < (order_[i] + 1) * kGroupWords; ++k) {
        const Vec b = load(right_ + k * kPanel + j * W);
#pragma GCC unroll 8
        for (int r = 0; r < Rows; ++r) sum[r] = multiply_add<kBytes>(left.data + r * left.row + k, b, sum[r]);
      }
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r)
      store(out + r * kPanel + j * W, (Vec)((Bits)load(start + r * start_stride + j * W) + (Bits)sum[r]));
  }

  static_assert(kDepth % kGroupWords == 0);
  // The left bytes are 128 too large. `offsets_` take that out of each short sum, so that it fits. `restored_` puts
  // their total back in 32 bits, since `start` takes it out of the whole row's sum.
  Bits offsets_[kDepth / kGroupWords][kTileVectors], restored_[kTileVectors] = {};
  int order_[kDepth / kGroupWords];  // the groups, those with short sums first
  const float* right_;
  int groups_, short_groups_ = 0;
};

#endif

}  // namespace
}  // namespace fastvqa
