// Binding of the χ² solver.
#include "bind_small_rows.h"

namespace fastvqa {
namespace {

void chi2_solve(Tensor points, Optional mask, Optional radius, double fixed_radius, bool project, Tensor weights,
                Optional value, Optional gain) {
  const int64_t rows = extent(points, "points", 0), n = extent(points, "points", 1);
  const Chi2 a{pointer<float>(points, "points", {rows, n}),
               pointer<bool>(mask, "mask", {rows, n}),
               pointer<double>(radius, "radius", {rows}),
               fixed_radius,
               n,
               project,
               pointer<float>(weights, "weights", {rows, n}),
               pointer<float>(value, "value", {rows}),
               pointer<double>(gain, "gain", {rows})};
  for (int64_t row = 0; a.radius && row < rows; ++row)
    STD_TORCH_CHECK(a.radius[row] >= 0, "radius must be at least 0, got ", a.radius[row]);
  run(kernels().chi2, a, rows, n);
}

// The loss and its weights.
std::tuple<Optional, Optional> small_chi2_loss(Tensor losses, double radius) {
  return if_valid([&]() -> std::tuple<Optional, Optional> {
    const auto rows = small_rows(losses);
    if (!rows || rows->width == 1 || !(radius >= 0)) return {};
    const Tensor value = new_rows(losses, {}), weights = new_rows(losses, {rows->width});
    const Chi2 a{floats(losses), nullptr, nullptr, radius, rows->width, false, floats(weights), floats(value), nullptr};
    run(kernels().chi2, a, rows->count, rows->width);
    return {value, weights};
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastvqa_cpu, m) {
  m.def(
      "chi2_solve(Tensor points, Tensor? mask, Tensor? radius, float fixed_radius, bool project, "
      "Tensor(a!) weights, Tensor(b!)? value=None, Tensor(c!)? gain=None) -> ()");
  m.def("small_chi2_loss(Tensor losses, float radius) -> (Tensor?, Tensor?)");
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CompositeExplicitAutograd, m) {
  m.impl("small_chi2_loss", TORCH_BOX(&small_chi2_loss));
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CPU, m) { m.impl("chi2_solve", TORCH_BOX(&chi2_solve)); }

}  // namespace fastvqa
