// Bindings of the Adamax update and of the fused optimiser.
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

Blocks blocks_of(const Tensor& master) {
  Blocks a{};
  a.blocks = extent(master, "master", 0);
  a.width = extent(master, "master", 1);
  a.master = pointer<float>(master, "master", {a.blocks, a.width});
  return a;
}

void block_dots(Tensor gradient, Tensor master, Tensor sums, int64_t normalised_blocks) {
  Blocks a = blocks_of(master);
  a.gradient = buffer(gradient, "gradient", {a.blocks, a.width});
  a.sums = pointer<float>(sums, "sums", {2, a.blocks});
  a.normalised_blocks = normalised_blocks;
  run(kernels().block_dots, a, a.blocks, a.width);
}

void update_blocks(Tensor master, Tensor mean, Tensor second, Tensor gradient, Tensor working, Tensor owner,
                   Tensor factors, Tensor sums, int64_t normalised_blocks, bool adamw, double beta1, double beta2,
                   double epsilon) {
  Blocks a = blocks_of(master);
  a.tensors = extent(factors, "factors", 1);
  a.working_blocks = extent(working, "working", 0);
  a.normalised_blocks = normalised_blocks;
  a.mean = pointer<float>(mean, "mean", {a.blocks, a.width});
  a.second = pointer<float>(second, "second", {a.blocks, a.width});
  a.gradient = buffer(gradient, "gradient", {a.blocks, a.width});
  a.working = buffer(working, "working", {a.working_blocks, a.width});
  a.owner = indices(owner, "owner", {a.blocks}, 0, a.tensors);
  a.factors = pointer<float>(factors, "factors", {6, a.tensors});
  a.sums = pointer<float>(sums, "sums", {a.blocks});
  a.adamw = adamw;
  a.beta1 = beta1, a.rest1 = 1 - beta1, a.beta2 = beta2, a.rest2 = 1 - beta2, a.epsilon = epsilon;
  run(kernels().update_blocks, a, a.blocks, a.width);
}

void scale_blocks(Tensor master, Tensor factors, Tensor working) {
  Blocks a = blocks_of(master);
  a.factors = pointer<float>(factors, "factors", {a.blocks});
  a.working = buffer(working, "working", {a.blocks, a.width});
  run(kernels().scale_blocks, a, a.blocks, a.width);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastvqa_cpu, m) {
  m.def(
      "adamax(Tensor(a!) parameter, Tensor gradient, Tensor(b!) average, Tensor(c!) peak, float gradient_factor, "
      "float step_size, float beta1, float beta2, float epsilon) -> ()");
  m.def("block_dots(Tensor gradient, Tensor master, Tensor(a!) sums, int normalised_blocks) -> ()");
  m.def(
      "update_blocks(Tensor(a!) master, Tensor(b!) mean, Tensor(c!) second, Tensor gradient, Tensor(d!) working, "
      "Tensor owner, Tensor factors, Tensor(e!) sums, int normalised_blocks, bool adamw, float beta1, float beta2, "
      "float epsilon) -> ()");
  m.def("scale_blocks(Tensor master, Tensor factors, Tensor(a!) working) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CPU, m) {
  m.impl("adamax", TORCH_BOX(&adamax));
  m.impl("block_dots", TORCH_BOX(&block_dots));
  m.impl("update_blocks", TORCH_BOX(&update_blocks));
  m.impl("scale_blocks", TORCH_BOX(&scale_blocks));
}

}  // namespace fastvqa
