// Gradient scaling and the Adamax update in one pass, and the fused optimiser's three passes over its blocks.
#pragma once

#include "simd.h"

namespace fastvqa {
namespace {

// An unused word's moments would decay into denormals, which are slow.
INLINE Vec flushed(Vec x) { return max(x, -x) < 1e-30f ? Vec{} : x; }

void adamax(const Adamax& arguments, int64_t begin, int64_t end) {
  const Adamax a = arguments;
  for_lanes(end - begin, LANES(int64_t offset, int n) {
    const int64_t i = begin + offset;
    const Vec gradient = load(a.gradient + i, n) * a.gradient_factor;
    const Vec average = flushed(a.beta1 * load(a.average + i, n) + (1 - a.beta1) * gradient);
    const Vec peak = max(a.beta2 * load(a.peak + i, n), max(gradient, -gradient) + a.epsilon);
    store(a.average + i, average, n);
    store(a.peak + i, peak, n);
    add_to(a.parameter + i, -a.step_size * average / peak, n);
  });
}

void block_dots(const Blocks& arguments, int64_t begin, int64_t end) {
  const Blocks a = arguments;
  for (int64_t block = begin; block < end; ++block) {
    const Buffer gradient = a.gradient[block];
    Vec gg{}, gv{};
    for_lanes(a.width, LANES(int64_t offset, int n) {
      const int64_t i = block * a.width + offset;
      const Vec g = load(gradient, offset, n);
      gg += g * g;
      if (block < a.normalised_blocks) gv += g * load(a.master + i, n);
    });
    a.sums[block] = lane_sum(gg);
    a.sums[a.blocks + block] = lane_sum(gv);
  }
}

void update_blocks(const Blocks& arguments, int64_t begin, int64_t end) {
  const Blocks a = arguments;
  for (int64_t block = begin; block < end; ++block) {
    const Buffer gradient = a.gradient[block];
    const float* factor = a.factors + a.owner[block];
    const float of_gradient = factor[0], of_value = factor[a.tensors], step_size = factor[2 * a.tensors];
    const float kept = factor[3 * a.tensors], correction = factor[4 * a.tensors];
    if (factor[5 * a.tensors] > 0)
      for_lanes(a.width, LANES(int64_t offset, int n) {
        const int64_t i = block * a.width + offset;
        const Vec v = load(a.master + i, n), g = of_gradient * load(gradient, offset, n) + of_value * v;
        const Vec mean = flushed(a.beta1 * load(a.mean + i, n) + a.rest1 * g), decayed = a.beta2 * load(a.second + i, n);
        const Vec second = a.adamw ? flushed(decayed + a.rest2 * g * g) : max(decayed, max(g, -g) + a.epsilon);
        const Vec divisor = a.adamw ? sqrt(second) * correction + a.epsilon : second;
        store(a.mean + i, mean, n);
        store(a.second + i, second, n);
        store(a.master + i, kept * v - step_size * mean / divisor, n);
      });
    // One piece of code serves a step and a refresh, so that a resumed run has the same bits.
    Vec vv{};
    if (block < a.working_blocks)
      for_lanes(a.width, LANES(int64_t offset, int n) {
        const int64_t i = block * a.width + offset;
        const Vec v = load(a.master + i, n);
        if (block < a.normalised_blocks)
          vv += v * v;
        else
          store(a.working, i, v, n);
      });
    a.sums[block] = lane_sum(vv);
  }
}

void scale_blocks(const Blocks& arguments, int64_t begin, int64_t end) {
  const Blocks a = arguments;
  for (int64_t block = begin; block < end; ++block) {
    const float factor = a.factors[block];
    for_lanes(a.width, LANES(int64_t offset, int n) {
      const int64_t i = block * a.width + offset;
      store(a.working, i, factor * load(a.master + i, n), n);
    });
  }
}

}  // namespace
}  // namespace fastvqa
