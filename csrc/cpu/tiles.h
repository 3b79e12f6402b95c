// A head's three products, one tile at a time: some hundreds of the weight's rows against a block of x's.
//
// The weight is read once, and is normalised and rounded on the way into the cache. Its gradient is written once.
#pragma once

#include "margin.h"
#include "products.h"

namespace fastvqa {
namespace {

constexpr int64_t kMostBlockRows = 22 * kTileRows;

// The working memory of one thread. Memory that a kernel does not use is never touched.
template <bool Pairs>
class Tile {
  using P = Products<Pairs>;

 public:
  explicit Tile(const TiledHead& head)
      : h_(head),
        weight_(h_.transposed ? h_.width : h_.tile, h_.transposed ? h_.tile : h_.width),
        by_class_(h_.width, h_.tile),
        by_feature_(h_.tile, h_.width),
        x_panels_(kMostBlockRows, h_.width),
        words_(kMostBlockRows, h_.tile > h_.width ? h_.tile : h_.width),
        logits_(kMostBlockRows, h_.tile),
        d_weight_(h_.tile, h_.width) {}

  int64_t first = 0, columns = 0;  // of the tile that is loaded

  // Loads the weight's tile for `logits`, for `add_d_x`, or for both.
  void load_weight(int64_t index, bool for_logits, bool for_d_x) {
    first = index * h_.tile;
    columns = smaller(h_.tile, h_.columns - first);
    if (!for_logits && !for_d_x) return;
    Matrix w = stored_tile();
    const bool in_place = index == expected_ && !h_.unit && !h_.weight.bf16;  // it is in the cache already
    if (in_place) w = {static_cast<float*>(stored_row(h_.weight, 0).data), w.rows, w.columns, stored_stride()};
    for (int64_t r = 0; !in_place && r < w.rows; ++r) {
      const Buffer row = stored_row(h_.weight, r);
      h_.unit ? unit_row(row, {}, {w[r]}, w.columns) : copy(row, {w[r]}, w.columns);
    }
    const auto pack = [&](bool transpose, float* panels) {
      transpose ? P::right_transposed(w, panels, words_) : P::right(w, panels);
    };
    if (for_logits) pack(!h_.transposed, by_class_);
    if (for_d_x) pack(h_.transposed, by_feature_);
  }

  // Calls body(first row, block), where the block is the tile's memory for some rows' logits.
  template <class Body>
  INLINE void for_blocks(Body body) const {
    for (int64_t row = 0; row < h_.rows; row += kMostBlockRows)
      body(row, logits_.view(smaller(kMostBlockRows, h_.rows - row), columns));
  }

  // Has `logits` fetch this tile of the weight meanwhile. That counts where the rows are too few to dwarf its reading.
  void expect(int64_t index) {
    const int64_t start = index * h_.tile, count = smaller(h_.tile, h_.columns - start), size = h_.weight.bf16 ? 2 : 4;
    ahead_ = {};
    if (count <= 0 || h_.rows > kMostBlockRows) return;
    expected_ = index;
    const auto* from = static_cast<const char*>(h_.weight.from(h_.transposed ? start : start * h_.width).data);
    ahead_ = h_.transposed ? Lookahead{from, h_.width, count * size, h_.columns * size}
                           : Lookahead{from, 1, count * h_.width * size};
  }

  // Without the bias.
  void logits(int64_t row, Matrix block) {
    P::product(P::left(x_rows(row, block.rows), words_), by_class_, h_.width, block, false, &ahead_);
  }

  void add_d_x(int64_t row, Matrix gradient, float* d_x) const {
    const int64_t stride = round_up(h_.width, kPanel);
    P::product(P::left(gradient, words_), by_feature_, columns, {d_x + row * stride, gradient.rows, h_.width, stride},
               true);
  }

  void add_d_weight(int64_t row, Matrix gradient) const {
    P::right(x_rows(row, gradient.rows), x_panels_);
    P::product(P::left_transposed(gradient, words_), x_panels_, gradient.rows, d_weight_.view(columns, h_.width),
               row > 0);
  }

  // After the last block.
  void store_d_weight(Buffer out) const {
    const Matrix sum = d_weight_.view(columns, h_.width), d = h_.transposed ? stored_tile() : sum;
    if (h_.rows == 0) __builtin_memset(sum.data, 0, sum.rows * sum.stride * sizeof(float));
    if (h_.transposed) transpose(sum, d.data, d.stride);
    for (int64_t r = 0; r < d.rows; ++r)
      h_.unit ? unit_row(stored_row(h_.weight, r), {d[r]}, stored_row(out, r), d.columns)
              : copy({d[r]}, stored_row(out, r), d.columns);
  }

 private:
  INLINE Matrix stored_tile() const {
    return h_.transposed ? weight_.view(h_.width, columns) : weight_.view(columns, h_.width);
  }

  INLINE int64_t stored_stride() const { return h_.transposed ? h_.columns : h_.width; }

  INLINE Buffer stored_row(Buffer weight, int64_t r) const {
    return weight.from(h_.transposed ? r * h_.columns + first : (first + r) * h_.width);
  }

  INLINE Matrix x_rows(int64_t row, int64_t count) const {
    return {const_cast<float*>(h_.x) + row * h_.width, count, h_.width, h_.width};
  }

  const TiledHead h_;
  int64_t expected_ = -1;
  Lookahead ahead_;
  const FlushDenormals flush_{};
  const MatrixScratch weight_, by_class_, by_feature_, x_panels_, words_, logits_, d_weight_;
};

}  // namespace
}  // namespace fastvqa
