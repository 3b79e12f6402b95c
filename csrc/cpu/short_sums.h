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

// One group of a panel's words, which stays in registers while all the rows pass by. Their sums stay in the cache: a
// tile of sums in registers would leave room for only half of the group.
class WeightGroup {
 public:
  INLINE explicit WeightGroup(const float* right) {
    for (int i = 0; i < kGroupWords; ++i)
      for (int j = 0; j < kTileVectors; ++j) words_[i][j] = (__m256i)load(right + i * kPanel + j * W);
  }

  // Whether each short sum's eight weights, which are the same half of each word, have a squared length within `limit`.
  INLINE bool is_within(float limit) const {
    __m256i excess{};
    for (int j = 0; j < kTileVectors; ++j) {
      __m256i squares{};
      for (int i = 0; i < kGroupWords; ++i) {
        const __m256i magnitudes = _mm256_abs_epi8(words_[i][j]);
        squares = _mm256_adds_epu16(squares, _mm256_maddubs_epi16(magnitudes, magnitudes));
      }
      excess |= _mm256_subs_epu16(squares, _mm256_set1_epi16(int(limit)));
    }
    return _mm256_testz_si256(excess, excess);
  }

  // sums[rows, kPanel] += left[rows, kGroupWords] · this, through short sums. The left bytes are 128 too large, so
  // each short sum starts at -128 times the sum of its weights, or it would not fit. `taken` totals what that removes.
  INLINE void add_short_sums(int64_t rows, Strided left, float* sums, Bits (&taken)[kTileVectors]) const {
    __m256i offset[kTileVectors];
    for (int j = 0; j < kTileVectors; ++j) {
      __m256i weights{};
      for (int i = 0; i < kGroupWords; ++i)
        weights = _mm256_add_epi16(weights, _mm256_maddubs_epi16(_mm256_set1_epi8(1), words_[i][j]));
      offset[j] = _mm256_mullo_epi16(weights, _mm256_set1_epi16(-zero_byte(kBytes)));
      taken[j] += (Bits)_mm256_madd_epi16(weights, _mm256_set1_epi16(zero_byte(kBytes)));
    }
#pragma GCC unroll 2
    for (const float* end = sums + rows * kPanel; sums != end; sums += kPanel, left.data += left.row) {
      __m256i total[kTileVectors] = {offset[0], offset[1]};
      for (int i = 0; i < kGroupWords; ++i) {
        const __m256i word = (__m256i)_mm256_broadcast_ss(left.data + i);
        for (int j = 0; j < kTileVectors; ++j)
          total[j] = _mm256_add_epi16(total[j], _mm256_maddubs_epi16(word, words_[i][j]));
      }
      for (int j = 0; j < kTileVectors; ++j) {
        const Bits widened = (Bits)_mm256_madd_epi16(total[j], _mm256_set1_epi16(1));
        store(sums + j * W, (Vec)((Bits)load(sums + j * W) + widened));
      }
    }
  }

  // sums[rows, kPanel] += left[rows, kGroupWords] · this, with each word's products widened on their own.
  INLINE void add_words(int64_t rows, Strided left, float* sums) const {
    for (const float* end = sums + rows * kPanel; sums != end; sums += kPanel, left.data += left.row) {
      Vec sum[kTileVectors] = {load(sums), load(sums + W)};
      for (int i = 0; i < kGroupWords; ++i)
        for (int j = 0; j < kTileVectors; ++j) sum[j] = multiply_add<kBytes>(left.data + i, (Vec)words_[i][j], sum[j]);
      for (int j = 0; j < kTileVectors; ++j) store(sums + j * W, sum[j]);
    }
  }

 private:
  static_assert(kTileVectors == 2);
  __m256i words_[kGroupWords][kTileVectors];
};

// out[rows, kPanel] = start + left[rows, depth] · right[depth, kPanel]
// `depth` is whole groups, and a row's words are adjacent. `start` may be `out`, with a stride of kPanel.
OPAQUE void multiply_by_groups(int64_t rows, Strided left, const float* right, int64_t depth, const float* limits,
                               const float* start, int64_t start_stride, float* out, Lookahead& ahead) {
  if (start != out) copy_rows({const_cast<float*>(start)}, start_stride, rows, kPanel, {out}, kPanel);
  Bits taken[kTileVectors] = {};
  ahead.bytes_per_step = kGroupWords * kPanel * sizeof(float);  // one group of the next slice for each of this one
  for (int64_t k = 0; k < depth; k += kGroupWords) {
    ahead.step();
    const WeightGroup group(right + k * kPanel);
    const Strided words = {left.data + k, left.row, 1};
    if (group.is_within(limits[k / kGroupWords]))
      group.add_short_sums(rows, words, out, taken);
    else
      group.add_words(rows, words, out);
  }
  // Puts back what the short sums took out, so that the result is that of `multiply`.
  for (int64_t r = 0; r < rows; ++r)
    for (int j = 0; j < kTileVectors; ++j)
      store(out + r * kPanel + j * W, (Vec)((Bits)load(out + r * kPanel + j * W) + taken[j]));
}

#endif

}  // namespace
}  // namespace fastvqa
