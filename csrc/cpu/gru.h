// GRU cells along one level of a prefix tree. Threads divide the hidden units, not the edges,
// so siblings add into their parent's gradient without a race and in a fixed order.
#pragma once

#include "functions.h"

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

}  // namespace
}  // namespace fastvqa
