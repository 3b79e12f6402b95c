// Bindings of the head loss, the margin logits and the row normalisation.
#include "bind_head.h"
#include "bind_small_rows.h"

namespace fastvqa {
namespace {

// The arguments that both losses have. The product holds the rows from `first_row` on, and all else the whole batch.
class Head {
 public:
  Head(const Tensor& product, const Tensor& target, const Optional& score, const Tensor& losses, const Tensor& counts,
       const Tensor& partials, int64_t first_row, bool gradient, int64_t ignore_index, Kind kind, int64_t centers)
      : batch(extent(target, "target", 0)), rows_(extent(product, "product", 0)) {
    const int64_t columns = extent(product, "product", 1), width = extent(target, "target", 1);
    STD_TORCH_CHECK(centers > 0 && columns > 0 && columns % centers == 0, "product must have whole classes");
    STD_TORCH_CHECK(first_row >= 0 && first_row <= batch - rows_, "product's rows must lie within the batch");
    const int64_t classes = columns / centers, *label = pointer<int64_t>(target, "target", {batch, width});
    target_ = checked_targets(label, batch * width, classes, ignore_index);
    a.product = buffer(product, "product", {rows_, columns});
    a.classes = classes;
    a.centers = centers;
    a.first_row = first_row;
    a.kind = kind;
    a.gradient = gradient ? a.product : Buffer{};
    a.stride = columns;
    a.labels = {target_.data(), pointer<float>(score, "score", {batch, width}), width, 0, nullptr};
    a.losses = pointer<float>(losses, "losses", {batch});
    a.counts = pointer<float>(counts, "counts", {batch});
    a.partials = pointer<float>(partials, "partials", {batch, 1 + 2 * width});
  }

  void run_rows() const { run(kernels().head_loss, a, rows_, a.classes * a.centers); }

  HeadLoss a{};
  const int64_t batch;

 private:
  const int64_t rows_;
  std::vector<int64_t> target_;  // with kNoLabel for ignore_index
};

void linear_loss(Tensor product, Tensor target, Optional score, Tensor losses, Tensor counts, Tensor partials,
                 int64_t first_row, bool gradient, int64_t ignore_index, int64_t kind, Optional bias,
                 Optional class_weight, bool weighted_mean, double smoothing, double softcap, double z_loss) {
  Head head(product, target, score, losses, counts, partials, first_row, gradient, ignore_index,
            checked_kind(kind, kSoftmax, kBinary), 1);
  set_linear_options(head.a, bias, class_weight, weighted_mean, smoothing, softcap, z_loss);
  head.run_rows();
}

void margin_loss(Tensor product, Tensor target, Optional score, Tensor losses, Tensor counts, Tensor partials,
                 int64_t first_row, bool gradient, int64_t ignore_index, int64_t kind, int64_t centers, Optional table,
                 double fixed_margin, Optional group, int64_t seed, double noise_std, Optional target_margin,
                 double fixed_target_margin, double blend, double scale, bool learns_scale, Optional x,
                 Optional weight) {
  Head head(product, target, score, losses, counts, partials, first_row, gradient, ignore_index,
            checked_kind(kind, kArc, kCos), centers);
  bool degrees = false;
  set_margin_options(head.a, head.batch, &degrees, table, fixed_margin, group, seed, noise_std, target_margin,
                     fixed_target_margin, blend, scale, learns_scale);
  STD_TORCH_CHECK(!x == !weight, "x and weight must be given together");
  head.a.width = x ? extent(*x, "x", 1) : 0;
  head.a.x = buffer(x, "x", {product.size(0), head.a.width});
  head.a.weight = buffer(weight, "weight", {product.size(1), head.a.width});
  head.run_rows();
  refuse_degrees(degrees);
}

// Σ losses / Σ counts, and one over that divisor. A divisor of 0 counts as 1.
void mean_loss(Tensor losses, Tensor counts, Tensor loss, Tensor share) {
  const int64_t rows = extent(losses, "losses", 0);
  const double inverse = mean_share(pointer<float>(counts, "counts", {rows}), rows);
  *pointer<float>(loss, "loss", {}) = sum(pointer<float>(losses, "losses", {rows}), rows) * inverse;
  *pointer<float>(share, "share", {}) = inverse;
}

// `margin` is [1 or B, 1 or C], and `upstream` [1 or B, C].
void margin_logits(Tensor cosine, Tensor margin, Optional target, Optional upstream, Tensor out, Optional d_margin,
                   int64_t kind, double scale) {
  const int64_t rows = extent(cosine, "cosine", 0), classes = extent(cosine, "cosine", 1);
  const int64_t margin_rows = extent(margin, "margin", 0) == 1 ? 1 : rows;
  const int64_t margin_classes = extent(margin, "margin", 1) == 1 ? 1 : classes;
  const int64_t upstream_rows = upstream && extent(*upstream, "upstream", 0) == 1 ? 1 : rows;
  const int64_t width = target ? extent(*target, "target", 1) : -1;
  bool degrees = false;
  const MarginLogits a{buffer(cosine, "cosine", {rows, classes}),
                       buffer(margin, "margin", {margin_rows, margin_classes}),
                       classes,
                       margin_rows == 1 ? 0 : margin_classes,
                       margin_classes != 1,
                       target ? indices(*target, "target", {rows, width}, 0, classes, true) : nullptr,
                       width,
                       checked_kind(kind, kArc, kCos),
                       float(scale),
                       buffer(upstream, "upstream", {upstream_rows, classes}),
                       upstream_rows == 1 ? 0 : classes,
                       buffer(out, "out", {rows, classes}),
                       pointer<float>(d_margin, "d_margin", {rows, classes}),
                       &degrees};
  if (classes > 0) run(kernels().margin_logits, a, rows, classes);
  refuse_degrees(degrees);
}

void unit_rows(Tensor x, Optional upstream, Tensor out) {
  const int64_t rows = extent(x, "x", 0), width = extent(x, "x", 1);
  const UnitRows a{buffer(x, "x", {rows, width}), width, buffer(upstream, "upstream", {rows, width}),
                   buffer(out, "out", {rows, width})};
  run(kernels().unit_rows, a, rows, width);
}

// `margin` is [C] or shaped like cosine, and without it all have `fixed_margin`. `target` is [B].
Optional small_margin_logits(Tensor cosine, Optional margin, double fixed_margin, Optional target, int64_t kind,
                             double scale) {
  return if_valid([&]() -> Optional {
    const auto rows = small_rows(cosine);
    if (!rows || (margin && !is_dense_float(*margin))) return {};
    const int64_t classes = rows->width;
    const bool by_row = margin && !has_shape(*margin, {classes});
    if (by_row && !has_rows_of(*margin, cosine, {classes})) return {};
    if (target && cosine.dim() != 2) return {};
    float fixed = fixed_margin;
    bool degrees = false;
    const Tensor out = new_rows(cosine, {classes});
    const MarginLogits a{.cosine = {floats(cosine), false},
                         .margin = {margin ? floats(margin) : &fixed, false},
                         .classes = classes,
                         .margin_row_stride = by_row ? classes : 0,
                         .margin_per_class = margin.has_value(),
                         .target = target ? indices(*target, "target", {rows->count}, 0, classes, true) : nullptr,
                         .width = target ? 1 : -1,
                         .kind = checked_kind(kind, kArc, kCos),
                         .scale = float(scale),
                         .out = {floats(out), false},
                         .degrees = &degrees};
    run(kernels().margin_logits, a, rows->count, classes);
    return degrees ? Optional{} : out;
  });
}

}  // namespace

#define ROW_LOSSES                                                                                      \
  "(Tensor(a!) product, Tensor target, Tensor? score, Tensor(b!) losses, Tensor(c!) counts, "           \
  "Tensor(d!) partials, int first_row, bool gradient, int ignore_index, int kind, "

STABLE_TORCH_LIBRARY_FRAGMENT(fastvqa_cpu, m) {
  m.def("linear_loss" ROW_LOSSES LINEAR_OPTIONS ") -> ()");
  m.def("margin_loss" ROW_LOSSES MARGIN_OPTIONS ", Tensor? x=None, Tensor? weight=None) -> ()");
  m.def(
      "margin_logits(Tensor cosine, Tensor margin, Tensor? target, Tensor? upstream, Tensor(a!) out, "
      "Tensor(b!)? d_margin, int kind, float scale) -> ()");
  m.def("mean_loss(Tensor losses, Tensor counts, Tensor(a!) loss, Tensor(b!) share) -> ()");
  m.def("unit_rows(Tensor x, Tensor? upstream, Tensor(a!) out) -> ()");
  m.def(
      "small_margin_logits(Tensor cosine, Tensor? margin, float fixed_margin, Tensor? target, int kind, "
      "float scale) -> Tensor?");
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CompositeExplicitAutograd, m) {
  m.impl("small_margin_logits", TORCH_BOX(&small_margin_logits));
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CPU, m) {
  m.impl("linear_loss", TORCH_BOX(&linear_loss));
  m.impl("margin_loss", TORCH_BOX(&margin_loss));
  m.impl("mean_loss", TORCH_BOX(&mean_loss));
  m.impl("margin_logits", TORCH_BOX(&margin_logits));
  m.impl("unit_rows", TORCH_BOX(&unit_rows));
}

}  // namespace fastvqa
