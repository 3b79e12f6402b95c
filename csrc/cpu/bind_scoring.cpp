// Bindings of the passes over logits at inference.
#include "binding.h"

namespace fastvqa {
namespace {

int64_t class_count(const Tensor& logits) {
  const int64_t classes = extent(logits, "logits", 1);
  STD_TORCH_CHECK(classes > 0 && classes <= INT32_MAX, "the number of classes is out of range");
  return classes;
}

void mixed_log_softmax(Tensor first, Tensor second, double weight, double second_temperature, double temperature,
                       Tensor out) {
  const int64_t rows = extent(first, "first", 0), classes = class_count(first);
  const Mixture a{.first = pointer<float>(first, "first", {rows, classes}),
                  .second = pointer<float>(second, "second", {rows, classes}),
                  .classes = classes,
                  .weight = float(weight),
                  .second_temperature = float(second_temperature),
                  .temperature = float(temperature),
                  .out = pointer<float>(out, "out", {rows, classes})};
  run(kernels().mixed_log_softmax, a, rows, classes);
}

// `out` has a row for each of the four statistics.
void softmax_statistics(Tensor logits, double temperature, Optional without, Tensor out) {
  const int64_t rows = extent(logits, "logits", 0), classes = class_count(logits);
  float* results = pointer<float>(out, "out", {4, rows});
  const Statistics a{.logits = pointer<float>(logits, "logits", {rows, classes}),
                     .without = without ? indices(*without, "without", {rows}, 0, classes) : nullptr,
                     .classes = classes,
                     .temperature = float(temperature),
                     .top = results,
                     .log_total = results + rows,
                     .mean = results + 2 * rows,
                     .variance = results + 3 * rows};
  run(kernels().softmax_statistics, a, rows, classes);
}

void row_max(Tensor logits, Tensor value, Tensor index) {
  const int64_t rows = extent(logits, "logits", 0), classes = class_count(logits);
  const RowMax a{.logits = pointer<float>(logits, "logits", {rows, classes}),
                 .classes = classes,
                 .value = pointer<float>(value, "value", {rows}),
                 .index = pointer<int64_t>(index, "index", {rows})};
  run(kernels().row_max, a, rows, classes);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastvqa_cpu, m) {
  m.def(
      "mixed_log_softmax(Tensor first, Tensor second, float weight, float second_temperature, float temperature, "
      "Tensor(a!) out) -> ()");
  m.def("softmax_statistics(Tensor logits, float temperature, Tensor? without, Tensor(a!) out) -> ()");
  m.def("row_max(Tensor logits, Tensor(a!) value, Tensor(b!) index) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CPU, m) {
  m.impl("mixed_log_softmax", TORCH_BOX(&mixed_log_softmax));
  m.impl("softmax_statistics", TORCH_BOX(&softmax_statistics));
  m.impl("row_max", TORCH_BOX(&row_max));
}

}  // namespace fastvqa
