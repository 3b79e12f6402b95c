// GRU cells along one level of a prefix tree. Threads divide the hidden units, not the edges,
// so siblings add into their parent's gradient without a race and in a fixed order.
#pragma once

#include "functions.h"
#include "products.h"

namespace fastvqa {
namespace {

void gru_cells(const GruCells& arguments, int64_t begin, int64_t end) {
  const GruCells a = arguments;
  const int64_t H = a.hidden;
  for (int64_t e = 0; e < a.count; ++e) {
    const int64_t parent = a.edges[3 * e], word = a.edges[3 * e + 1], child = a.edges[3 * e + 2];
    for_lanes(end - begin, LANES(int64_t offset, int n) {
      const int64_t h = begin + offset, x = word * 3 * H + h, s = parent * 3 * H + h;
      const Vec reset = sigmoid(load(a.from_word + x, n) + load(a.from_state + s, n));
      const Vec update = sigmoid(load(a.from_word + x + H, n) + load(a.from_state + s + H, n));
      const Vec memory = load(a.from_state + s + 2 * H, n), before = load(a.state + parent * H + h, n);
      const Vec fresh = tanh(load(a.from_word + x + 2 * H, n) + reset * memory);
      if (!a.d_state) return store(a.state + child * H + h, fresh + update * (before - fresh), n);

      const Vec upstream = load(a.d_state + child * H + h, n);
      const Vec d_fresh = upstream * (1.f - update) * (1.f - fresh * fresh);
      const Vec d_update = upstream * (before - fresh) * update * (1.f - update);
      const Vec d_reset = d_fresh * memory * reset * (1.f - reset);
      add_to(a.d_state + parent * H + h, upstream * update, n);
      add_to(a.d_from_word + x, d_reset, n);
      add_to(a.d_from_word + x + H, d_update, n);
      add_to(a.d_from_word + x + 2 * H, d_fresh, n);
      add_to(a.d_from_state + s, d_reset, n);
      add_to(a.d_from_state + s + H, d_update, n);
      add_to(a.d_from_state + s + 2 * H, d_fresh * reset, n);
    });
  }
}

// A narrow GRU on one thread. Its weight is packed once, where the library would pack it for each level.
void gru_levels(const GruCells& all, const GruLevels& a) {
  const bool backward = all.d_state;
  const int64_t H = all.hidden, depth = backward ? 3 * H : H, columns = backward ? H : 3 * H;
  constexpr int64_t kRows = 8 * kTileRows;
  const MatrixScratch panels(depth, columns), product_scratch(kRows, columns);
  const Matrix weight = {const_cast<float*>(a.weight), 3 * H, H, H};
  backward ? Products<false>::right(weight, panels) : Products<false>::right_transposed(weight, panels, panels);
  for (int64_t i = 0; i < a.count; ++i) {
    const int64_t* start = a.starts + 2 * (backward ? a.count - 1 - i : i);
    GruCells level = all;
    level.edges += 3 * start[0], level.count = start[2] - start[0];
    if (backward) gru_cells(level, 0, H);
    for (int64_t first = start[1]; first < start[3]; first += kRows) {
      const Matrix product = product_scratch.view(smaller(kRows, start[3] - first), columns);
      const float* left = (backward ? all.d_from_state : all.state) + first * depth;
      Products<false>::product({left, depth, 1}, panels, depth, product, false);
      for (int64_t r = 0; r < product.rows; ++r) {
        float* const out = (backward ? all.d_state : a.from_state) + (first + r) * columns;
        const float* addend = backward ? out : a.bias;
        for_lanes(columns, LANES(int64_t c, int n) { store(out + c, load(product[r] + c) + load(addend + c, n), n); });
      }
    }
    if (!backward) gru_cells(level, 0, H);
  }
}

}  // namespace
}  // namespace fastvqa
