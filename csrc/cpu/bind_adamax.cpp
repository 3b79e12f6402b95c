// Binding of the Adamax update.
#include "binding.h"

namespace fastvqa {
namespace {

void adamax(Tensor parameter, Tensor gradient, Tensor average, Tensor peak, double gradient_factor, double step_size,
            double beta1, double beta2, double epsilon) {
  const int64_t n = extent(parameter, "parameter", 0);
  const Adamax a{pointer<float>(parameter, "parameter", {n}),
                 pointer<float>(average, "average", {n}),
                 pointer<float>(peak, "peak", {n}),
                 pointer<float>(gradient, "gradient", {n}),
                 float(gradient_factor),
                 float(step_size),
                 float(beta1),
                 float(beta2),
                 float(epsilon)};
  run(kernels().adamax, a, n, 1);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastvqa_cpu, m) {
  m.def(
      "adamax(Tensor(a!) parameter, Tensor gradient, Tensor(b!) average, Tensor(c!) peak, float gradient_factor, "
      "float step_size, float beta1, float beta2, float epsilon) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CPU, m) { m.impl("adamax", TORCH_BOX(&adamax)); }

}  // namespace fastvqa
