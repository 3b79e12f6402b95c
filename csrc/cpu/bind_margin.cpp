// Bindings of the head loss, the margin logits and the row normalisation.
#include <cmath>

#include "binding.h"

namespace fastvqa {
namespace {

Kind checked_kind(int64_t kind, Kind first) {
  STD_TORCH_CHECK(kind >= first && kind <= kCos, "kind is out of range");
  return Kind(kind);
}

void head_loss(Tensor product, Tensor target, Tensor score, Optional table, Optional group, Optional target_margin,
               Tensor nll, Tensor d_target_margin, int64_t kind, double scale, double blend, double noise_std,
               double smoothing, int64_t seed, int64_t first_row, bool gradient) {
  const int64_t rows = extent(product, "product", 0), classes = extent(product, "product", 1);
  const int64_t groups = table ? extent(*table, "table", 0) : 0;
  STD_TORCH_CHECK(groups > 0 || (kind == kPlain && !table), "table must have a row");
  const Labels l = labels(target, score, nll, rows, classes, smoothing);
  const HeadLoss a{buffer(product, "product", {rows, classes}),
                   classes,
                   l,
                   gradient,
                   checked_kind(kind, kPlain),
                   pointer<float>(table, "table", {groups, classes}),
                   group ? indices(*group, "group", {rows}, 0, groups) : nullptr,
                   pointer<float>(target_margin, "target_margin", {rows, l.width}),
                   pointer<float>(d_target_margin, "d_target_margin", {rows, l.width}),
                   float(scale),
                   float(blend),
                   float(noise_std),
                   uint64_t(seed),
                   first_row};
  run(kernels().head_loss, a, rows, classes);
}

// Each row's loss, or their sum or mean if `loss` has no dimension. `share` is what each row counts for.
void reduce_losses(Tensor nll, Tensor target, Tensor score, Tensor loss, Tensor share, bool mean) {
  const int64_t rows = extent(nll, "nll", 0);
  const Labels l = labels(target, score, nll, rows, INT64_MAX, 0);
  float* each = loss.dim() ? pointer<float>(loss, "loss", {rows}) : nullptr;
  double total = 0;
  int64_t labelled = 0;
  for (int64_t row = 0; row < rows; ++row) {
    double sum = 0;
    bool any = false;
    for (int64_t at = row * l.width; at < (row + 1) * l.width; ++at) {
      any |= l.target[at] != kNoLabel;
      if (l.score[at] != 0 || !std::isinf(l.nll[at])) sum += double(l.score[at]) * l.nll[at];  // 0 silences a label
    }
    if (each) each[row] = sum;
    total += sum;
    labelled += any;
  }
  const double factor = mean && labelled ? 1.0 / labelled : 1.0;
  std::fill_n(pointer<float>(share, "share", {rows}), rows, factor);
  if (!loss.dim()) *pointer<float>(loss, "loss", {}) = total * factor;
}

// `margin` is [1 or B, 1 or C], and `upstream` [1 or B, C].
void margin_logits(Tensor cosine, Tensor margin, Optional target, Optional upstream, Tensor out, Optional d_margin,
                   int64_t kind, double scale) {
  const int64_t rows = extent(cosine, "cosine", 0), classes = extent(cosine, "cosine", 1);
  const int64_t margin_rows = extent(margin, "margin", 0) == 1 ? 1 : rows;
  const int64_t margin_classes = extent(margin, "margin", 1) == 1 ? 1 : classes;
  const int64_t upstream_rows = upstream && extent(*upstream, "upstream", 0) == 1 ? 1 : rows;
  const int64_t width = target ? extent(*target, "target", 1) : -1;
  const MarginLogits a{buffer(cosine, "cosine", {rows, classes}),
                       buffer(margin, "margin", {margin_rows, margin_classes}),
                       classes,
                       margin_rows == 1 ? 0 : margin_classes,
                       margin_classes != 1,
                       target ? indices(*target, "target", {rows, width}, 0, classes, true) : nullptr,
                       width,
                       checked_kind(kind, kArc),
                       float(scale),
                       buffer(upstream, "upstream", {upstream_rows, classes}),
                       upstream_rows == 1 ? 0 : classes,
                       buffer(out, "out", {rows, classes}),
                       pointer<float>(d_margin, "d_margin", {rows, classes})};
  if (classes > 0) run(kernels().margin_logits, a, rows, classes);
}

void unit_rows(Tensor x, Optional upstream, Tensor out) {
  const int64_t rows = extent(x, "x", 0), width = extent(x, "x", 1);
  const UnitRows a{buffer(x, "x", {rows, width}), width, buffer(upstream, "upstream", {rows, width}),
                   buffer(out, "out", {rows, width})};
  run(kernels().unit_rows, a, rows, width);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastvqa_cpu, m) {
  m.def(
      "head_loss(Tensor(a!) product, Tensor target, Tensor score, Tensor? table, Tensor? group, "
      "Tensor? target_margin, Tensor(b!) nll, Tensor(c!) d_target_margin, int kind, float scale, float blend, "
      "float noise_std, float smoothing, int seed, int first_row, bool gradient) -> ()");
  m.def(
      "margin_logits(Tensor cosine, Tensor margin, Tensor? target, Tensor? upstream, Tensor(a!) out, "
      "Tensor(b!)? d_margin, int kind, float scale) -> ()");
  m.def("reduce_losses(Tensor nll, Tensor target, Tensor score, Tensor(a!) loss, Tensor(b!) share, bool mean) -> ()");
  m.def("unit_rows(Tensor x, Tensor? upstream, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CPU, m) {
  m.impl("head_loss", TORCH_BOX(&head_loss));
  m.impl("reduce_losses", TORCH_BOX(&reduce_losses));
  m.impl("margin_logits", TORCH_BOX(&margin_logits));
  m.impl("unit_rows", TORCH_BOX(&unit_rows));
}

}  // namespace fastvqa
