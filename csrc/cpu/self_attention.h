// Attention of a sequence to itself, with no mask. One head's keys and values stay in the cache.
#pragma once

#include "products.h"
#include "softmax.h"

namespace fastvqa {
namespace {

template <bool Pairs>
void attend_heads(const SelfAttention& a, int64_t begin, int64_t end) {
  using P = Products<Pairs>;
  constexpr int64_t kQueries = 4 * kTileRows;  // at a time, so that their scores stay near the first-level cache
  const int64_t tokens = a.tokens, width = a.width, all = a.heads * width;
  const MatrixScratch head(tokens, width), key_panels(width, tokens), value_panels(tokens, width);
  const MatrixScratch scores(kQueries, tokens), weights(kQueries, tokens), results(kQueries, width);
  const MatrixScratch spare(kPanel + kQueries, width);
  for (int64_t item = begin; item < end; ++item) {
    const int64_t first_token = item / a.heads * tokens, column = item % a.heads * width;
    const auto read = [&](int part, float factor) {
      const Matrix m = head.view(tokens, width);
      for (int64_t t = 0; t < tokens; ++t) {
        const Buffer row = a.qkv.from(((first_token + t) * 3 + part) * all + column);
        for_lanes(width, LANES(int64_t c, int n) { store(m[t] + c, load(row, c, n) * factor); });
      }
      return m;
    };
    P::right_transposed(read(1, 1), key_panels, spare);
    P::right(read(2, 1), value_panels);
    const Matrix queries = read(0, 1 / __builtin_sqrtf(width));
    // A head's rows lie far apart, where the processor does not foresee them, so the products fetch the next head's.
    const int64_t bytes = a.qkv.bf16 ? 2 : 4;
    const Buffer next = a.qkv.from(first_token * 3 * all + column + width);
    Lookahead ahead = {static_cast<const char*>(next.data), 3 * tokens, width * bytes, all * bytes};
    for (int64_t first = 0; first < tokens; first += kQueries) {
      const int64_t rows = smaller(kQueries, tokens - first);
      const Matrix score = scores.view(rows, tokens), result = results.view(rows, width);
      P::product(P::left({queries[first], rows, width, queries.stride}, spare), key_panels, width, score, false);
      float totals[kQueries];
      for (int64_t r = 0; r < rows; ++r) totals[r] = exponentiate(score[r], tokens).total;
      P::product(P::left(score, weights), value_panels, tokens, result, false, &ahead);
      for (int64_t r = 0; r < rows; ++r) {
        const Buffer out = a.out.from((first_token + first + r) * all + column);
        const float factor = 1 / totals[r];
        for_lanes(width, LANES(int64_t c, int n) { store(out, c, load(result[r] + c) * factor, n); });
      }
    }
  }
}

void self_attention(const SelfAttention& a, int64_t begin, int64_t end) {
  (a.pairs ? attend_heads<true> : attend_heads<false>)(a, begin, end);
}

}  // namespace
}  // namespace fastvqa
