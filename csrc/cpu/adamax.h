// Gradient scaling and the Adamax update in one pass.
#pragma once

#include "simd.h"

namespace fastvqa {
namespace {

void adamax(const Adamax& arguments, int64_t begin, int64_t end) {
  const Adamax a = arguments;
  for_lanes(end - begin, LANES(int64_t offset, int n) {
    const int64_t i = begin + offset;
    const Vec gradient = load(a.gradient + i, n) * a.gradient_factor;
    Vec average = a.beta1 * load(a.average + i, n) + (1 - a.beta1) * gradient;
    average = max(average, -average) < 1e-30f ? Vec{} : average;  // an unused word's would decay into denormals
    const Vec peak = max(a.beta2 * load(a.peak + i, n), max(gradient, -gradient) + a.epsilon);
    store(a.average + i, average, n);
    store(a.peak + i, peak, n);
    add_to(a.parameter + i, -a.step_size * average / peak, n);
  });
}

}  // namespace
}  // namespace fastvqa
