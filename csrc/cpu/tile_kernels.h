// What happens to a tile of logits while it is in the cache: a running softmax, or its gradient.
#pragma once

#include "softmax.h"
#include "tiles.h"

namespace fastvqa {
namespace {

// What moves a sum of exponentials from one top to a higher one.
INLINE float rescaling(float old_top, float top) { return old_top == top ? 1 : exp(splat(old_top - top))[0]; }

struct Sums {
  double total, logit_sum, by_scale;
};

// One row of a tile. Every array has room for a whole last vector.
class RowTerms {
 public:
  explicit RowTerms(const Unlabelled& a)
      : a_(a), angular_(a.kind == kArc || a.kind == kCos), z_(a.head.tile), slope_(a.head.tile),
        cosine_(a.head.tile), center_(a.head.tile) {}

  void start_tile(int64_t first_column, int64_t columns) {
    bias_ = a_.head.bias ? a_.head.bias + first_column : nullptr;
    first_ = a_.first_class + first_column / a_.centers;
    classes_ = columns / a_.centers;
  }

  // Sums the row's unlabelled classes, relative to `top`, which it first raises to their largest logit. The product
  // becomes the total's derivative by it, short of the margins' scale.
  Sums sum(int64_t row, float* product, float& top) const {
    float *z = z_, *slope = slope_, *cosine = a_.centers > 1 ? cosine_ : product;
    const int64_t classes = classes_, padded = round_up(classes, W);
    const bool sloped = angular_ ? shifts_every_class(a_.margins) : a_.softcap > 0;
    angular_ ? margin_logits(row, product, cosine) : linear_logits(product);
    Sums sums{};
    if (a_.sums_logits) {
      hide_labels(row, z, 0);
      Vec sum{};
      for_lanes(classes, LANES(int64_t c, int n) { sum += class_weights(c, n) * load(z + c, n); });
      sums.logit_sum = quick_sum(sum);
    }
    hide_labels(row, z, -kInf);
    for (int64_t c = classes; c < padded; ++c) z[c] = -kInf;

    Vec total{}, by_scale{};
    if (a_.kind == kBinary) {
      for (int64_t c = 0; c < padded; c += W) {
        const Logistic l = logistic(load(z + c));
        total += max(load(z + c), Vec{}) + l.remainder;
        store(product + c, l.sigmoid);
      }
    } else {
      Vec even = splat(top), odd = load(z + padded - W);
      for (int64_t c = 0; c + W < padded; c += 2 * W) {
        even = max(load(z + c), even);
        odd = max(load(z + c + W), odd);
      }
      top = lane_max(max(odd, even));
      const float origin = top == -kInf ? 0 : top;
      const bool learns_scale = a_.margins.learns_scale;
      for_exps(padded, LANES(int64_t c, int) { return load(z + c) - origin; }, LANES(int64_t c, int, Vec e) {
        total += e;
        if (learns_scale) by_scale += e * load(cosine + c);
        store(cosine + c, sloped ? e * load(slope + c) : e);
      });
    }
    if (a_.centers > 1)
      for (int64_t c = 0; c < classes; ++c)
        for (int64_t j = 0; j < a_.centers; ++j) product[c * a_.centers + j] = center_[c] == j ? cosine[c] : 0;
    sums.total = quick_sum(total);
    sums.by_scale = quick_sum(by_scale);
    return sums;
  }

  // Adds the gradient of the logits' sum. With a cap it needs the slopes that `sum` has just left.
  void add_logit_gradient(int64_t row, float upstream, float* gradient) const {
    for_lanes(classes_, LANES(int64_t c, int n) {
      add_to(gradient + c, upstream * class_weights(c, n) * (a_.softcap > 0 ? load(slope_ + c) : splat(1)));
    });
    hide_labels(row, gradient, 0);
  }

 private:
  INLINE Vec class_weights(int64_t c, int n) const {
    return a_.class_weight ? load(a_.class_weight + first_ + c, n) : splat(1);
  }

  INLINE void hide_labels(int64_t row, float* values, float fill) const {
    for (int64_t k = 0; k < a_.labels; ++k)
      if (const int64_t c = a_.target[row * a_.labels + k]; c >= first_ && c < first_ + classes_)
        values[c - first_] = fill;
  }

  INLINE void linear_logits(const float* product) const {
    float* z = z_;
    const float* bias = bias_;
    for_lanes(classes_, LANES(int64_t c, int n) {
      store(z + c, load(product + c) + (bias ? load(bias + c, n) : Vec{}));
    });
    if (a_.softcap > 0) cap_logits(z, classes_, a_.softcap, slope_);
  }

  // Leaves the cosines with their margins in `cosine`.
  INLINE void margin_logits(int64_t row, float* product, float* cosine) const {
    float *z = z_, *slope = slope_;
    const int64_t classes = classes_, first = first_;
    if (a_.centers > 1) {
      store(cosine + classes, Vec{});
      nearest_centers({product}, 0, classes, a_.centers, cosine, center_);
    }
    if (shifts_every_class(a_.margins)) {
      ClassMargins margin(a_.margins, row, row % a_.noise_rows, a_.all_classes);
      for_lanes(classes, LANES(int64_t c, int n) { store(slope + c, margin(first + c, n)); });
      const Kind kind = a_.kind;
      for (int64_t c = 0; c < classes; c += W) {
        const Shifted shifted = shift(load(cosine + c), load(slope + c), kind, 1);
        store(cosine + c, shifted.logit);
        store(slope + c, shifted.d_cosine);
      }
    }
    const float scale = a_.margins.scale;
    for (int64_t c = 0; c < classes; c += W) store(z + c, scale * load(cosine + c));
  }

  const Unlabelled a_;
  const bool angular_;
  const Scratch z_, slope_, cosine_, center_;
  const float* bias_ = nullptr;
  int64_t first_ = 0, classes_ = 0;
};

// A part's tiles: one run of the kept ones, and one of the others, which cost more. Parts that took turns would fault
// on each fresh huge page together, and the system would then clear it once for each of them.
class Share {
 public:
  Share(int64_t columns, int64_t tile, int64_t kept, int64_t part, int64_t parts) {
    const int64_t tiles = (columns + tile - 1) / tile, cut = smaller(kept, tiles), mirrored = parts - 1 - part;
    first_ = cut * part / parts;
    gap_ = cut * (part + 1) / parts;
    second_ = cut + (tiles - cut) * mirrored / parts;  // so that no part gets both odd tiles
    end_ = cut + (tiles - cut) * (mirrored + 1) / parts;
  }

  int64_t first() const { return first_ == gap_ ? second_ : first_; }
  int64_t after(int64_t t) const { return t + 1 == gap_ ? second_ : t + 1; }
  int64_t end() const { return end_; }

 private:
  int64_t first_, gap_, second_, end_;
};

template <bool Pairs>
void sum_tiles(const Unlabelled& a, const RowSums& out, int64_t part, int64_t parts) {
  const int64_t rows = a.head.rows;
  Tile<Pairs> tile(a.head);
  RowTerms terms(a);
  const Scratch memory(rows * sizeof(Sums) / sizeof(float));
  Sums* running = new (static_cast<void*>(memory)) Sums[rows]{};
  for (int64_t row = 0; row < rows; ++row) out.top[row] = a.kind == kBinary ? 0 : -kInf;
  const Share share(a.head.columns, a.head.tile, a.kept_tiles, part, parts);
  for (int64_t t = share.first(); t < share.end(); t = share.after(t)) {
    tile.load_weight(t, true, false);
    tile.expect(share.after(t));
    terms.start_tile(tile.first, tile.columns);
    tile.for_blocks([&](int64_t first, Matrix block) {
      tile.logits(first, block);
      for (int64_t r = 0, row = first; r < block.rows; ++r, ++row) {
        const float old_top = out.top[row];
        const Sums s = terms.sum(row, block[r], out.top[row]), old = running[row];
        const float factor = rescaling(old_top, out.top[row]);
        running[row] = {old.total * factor + s.total, old.logit_sum + s.logit_sum, old.by_scale * factor + s.by_scale};
        if (t >= a.kept_tiles) continue;
        copy({block[r]}, a.kept.from((t * rows + row) * a.head.tile), block.columns);
        a.kept_tops[t * rows + row] = out.top[row];
      }
    });
  }
  for (int64_t row = 0; row < rows; ++row) {
    out.total[row] = running[row].total;
    out.logit_sum[row] = running[row].logit_sum;
    out.by_scale[row] = running[row].by_scale;
  }
}

template <bool Pairs>
void tile_gradients(const Unlabelled& a, const TileGradients& g, int64_t part, int64_t parts) {
  const int64_t rows = a.head.rows;
  Tile<Pairs> tile(a.head);
  RowTerms terms(a);
  const Share share(a.head.columns, a.head.tile, a.kept_tiles, part, parts);
  for (int64_t t = share.first(); t < share.end(); t = share.after(t)) {
    const bool kept = t < a.kept_tiles;
    tile.load_weight(t, !kept, g.d_x);
    terms.start_tile(tile.first, tile.columns);
    float* d_bias = g.d_bias ? g.d_bias + tile.first : nullptr;
    tile.for_blocks([&](int64_t first, Matrix block) {
      if (!kept) tile.logits(first, block);
      for (int64_t r = 0, row = first; r < block.rows; ++r, ++row) {
        float *gradient = block[r], top = kept ? a.kept_tops[t * rows + row] : g.top[row];
        if (!kept) terms.sum(row, gradient, top);
        const Buffer slopes = kept ? a.kept.from((t * rows + row) * a.head.tile) : Buffer{gradient};
        const float factor = g.d_total[row] * a.margins.scale * rescaling(top, g.top[row]);
        for_lanes(block.columns, LANES(int64_t c, int n) { store(gradient + c, factor * load(slopes, c, n)); });
        if (a.sums_logits) terms.add_logit_gradient(row, g.d_logit_sum[row], gradient);
        if (d_bias) for_lanes(block.columns, LANES(int64_t c, int n) { add_to(d_bias + c, load(gradient + c), n); });
      }
      if (g.d_x) tile.add_d_x(first, block, g.d_x);
      if (g.d_weight.data) tile.add_d_weight(first, block);
    });
    if (g.d_weight.data) tile.store_d_weight(g.d_weight);
  }
}

void sum_tiles(const Unlabelled& a, const RowSums& out, int64_t part, int64_t parts) {
  (a.head.pairs ? sum_tiles<true> : sum_tiles<false>)(a, out, part, parts);
}

void tile_gradients(const Unlabelled& a, const TileGradients& g, int64_t part, int64_t parts) {
  (a.head.pairs ? tile_gradients<true> : tile_gradients<false>)(a, g, part, parts);
}

}  // namespace
}  // namespace fastvqa
