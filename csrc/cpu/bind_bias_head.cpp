// Binding of the bias head.
#include <vector>

#include "binding.h"

namespace fastvqa {
namespace {

// The forward pass reads `logits` and writes the last four tensors. The backward pass reads those, with the gradients
// of the losses and margins in their places, and writes the gradient to `logits`.
void bias_head(Tensor logits, Optional bias, Tensor target, Tensor score, Tensor possible, Tensor group,
               double temperature, double ruled_out, Tensor probability, Tensor tempered, Optional losses,
               Optional margins, bool backward) {
  const int64_t rows = extent(logits, "logits", 0), classes = extent(logits, "logits", 1);
  const int64_t groups = extent(possible, "possible", 0), width = extent(target, "target", 1);
  STD_TORCH_CHECK(classes > 0, "there must be at least one class");
  STD_TORCH_CHECK(backward || (losses && margins), "the forward pass needs losses and margins");
  std::vector<float> nll(rows * width);
  const BiasHead a{buffer(logits, "logits", {rows, classes}),
                   pointer<float>(bias, "bias", {classes}),
                   pointer<bool>(possible, "possible", {groups, classes}),
                   indices(group, "group", {rows}, 0, groups),
                   {indices(target, "target", {rows, width}, 0, classes, true),
                    pointer<float>(score, "score", {rows, width}), width, 0, nll.data()},
                   classes,
                   float(temperature),
                   float(ruled_out),
                   pointer<float>(probability, "probability", {rows, classes}),
                   pointer<float>(tempered, "tempered", {rows, classes}),
                   pointer<float>(losses, "losses", {rows}),
                   pointer<float>(margins, "margins", {rows, width})};
  run(backward ? kernels().bias_head_backward : kernels().bias_head, a, rows, classes);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastvqa_cpu, m) {
  m.def(
      "bias_head(Tensor(a!) logits, Tensor? bias, Tensor target, Tensor score, Tensor possible, Tensor group, "
      "float temperature, float ruled_out, Tensor(b!) probability, Tensor(c!) tempered, Tensor(d!)? losses, "
      "Tensor(e!)? margins, bool backward) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CPU, m) { m.impl("bias_head", TORCH_BOX(&bias_head)); }

}  // namespace fastvqa
