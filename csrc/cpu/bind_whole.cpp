// Bindings of the losses that run whole in one call each way: the products, the rows' losses and the reduction.
// cross_entropy/cpu_whole.py says what the tensors are. Rows without a label take no part in any product.
#include "bind_head.h"
#include "bind_layer.h"
#include "bind_small.h"

namespace fastvqa {
namespace {

enum Reduction : int64_t { kNone, kSum, kMean };

// What both passes start from: the rows that count, and the layers that they go through.
class Head {
 public:
  Head(const Tensor& x, const Optional& u, const Tensor& weight, const Tensor& target, int64_t ignore_index, Kind kind,
       int64_t centers, bool pairs)
      : batch(extent(x, "x", 0)),
        width(extent(x, "x", 1)),
        labels(target.dim() == 1 ? 1 : extent(target, "target", 1)),
        angular(kind == kArc || kind == kCos),
        all_x(pointer<float>(x, "x", {batch, width})),
        first(u ? layer_of(*u, "u", width, true, pairs) : Layer{}),
        last(layer_of(weight, "weight", u ? first.classes : width, u.has_value(), pairs)) {
    STD_TORCH_CHECK(centers > 0 && last.classes % centers == 0, "weight must have whole classes");
    STD_TORCH_CHECK(!(u && angular), "a margin loss takes no u");
    const int64_t* label = target.dim() == 1 ? pointer<int64_t>(target, "target", {batch})
                                             : pointer<int64_t>(target, "target", {batch, labels});
    targets = checked_targets(label, batch * labels, last.classes / centers, ignore_index);
    counted.reserve(batch);
    for (int64_t row = 0; row < batch; ++row) {
      const auto own = targets.begin() + row * labels;
      if (kind == kBinary || std::count(own, own + labels, kNoLabel) < labels) counted.push_back(row);
    }
    first.rows = last.rows = counted.size();
    first.x = last.x = gather();
  }

  // Whether the first layer reads a copy of x, and not x itself.
  bool copies_x() const { return angular || last.rows < batch; }

  const int64_t batch, width, labels;
  const bool angular;
  const float* const all_x;
  Layer first, last;  // `first` is a low-rank head's u, and otherwise has no classes
  std::vector<int64_t> targets, counted;

 private:
  // The counted rows of x, at length 1 for a margin.
  const float* gather() {
    if (!copies_x()) return all_x;
    float* copy = gathered_ = Floats(last.rows * width);
    parallel(last.rows, width, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        float* row = const_cast<float*>(all_x) + counted[i] * width;
        if (angular) kernels().unit_rows({{row}, width, {}, {copy + i * width}}, 0, 1);
        else std::copy_n(row, width, copy + i * width);
      }
    });
    return copy;
  }

  Floats gathered_{0};
};

// The tensors that the forward pass leaves for the backward pass.
struct Kept {
  float *gradient = nullptr, *cosines = nullptr, *inverse_norms = nullptr, *hidden = nullptr, *partials = nullptr;
  int64_t stride;
};

int64_t logit_stride(const Head& head) { return (head.last.classes + 15) / 16 * 16; }

Kept kept_tensors(const Head& head, const Optional& gradient, const Optional& extra, const Optional& partials) {
  Kept kept{.stride = logit_stride(head)};
  STD_TORCH_CHECK(!gradient || bool(extra) == (head.angular || head.first.classes), "extra does not suit this loss");
  kept.gradient = pointer<float>(gradient, "gradient", {head.batch, kept.stride});
  kept.partials = pointer<float>(partials, "partials", {head.batch, 1 + 2 * head.labels});
  if (gradient && head.angular) {
    kept.cosines = pointer<float>(extra, "extra", {head.batch + 1, kept.stride});
    kept.inverse_norms = kept.cosines + head.batch * kept.stride;
  } else if (gradient) {
    kept.hidden = pointer<float>(extra, "extra", {head.batch, head.first.classes});
  }
  return kept;
}

// The row kernel's arguments, but for each kind's options and the tensors that `run_forward` gives it.
HeadLoss row_arguments(const Head& head, const Tensor& target, const Optional& score, Kind kind, int64_t centers) {
  const float* scores = target.dim() == 1 ? pointer<float>(score, "score", {head.batch})
                                          : pointer<float>(score, "score", {head.batch, head.labels});
  return {.classes = head.last.classes / centers,
          .centers = centers,
          .rows = head.counted.data(),
          .kind = kind,
          .labels = {head.targets.data(), scores, head.labels, 0, nullptr}};
}

// Writes the loss, which is one number unless `reduction` is kNone, and returns a mean's share.
double run_forward(Head& head, HeadLoss a, Kept kept, int64_t reduction, float* loss) {
  const int64_t rows = head.last.rows, batch = head.batch, partials = 1 + 2 * head.labels;
  const Floats own_logits(kept.gradient ? 0 : rows * kept.stride);
  const Floats own_hidden(kept.gradient ? 0 : rows * head.first.classes);
  const Floats own_norms(kept.gradient || !head.angular ? 0 : kept.stride);
  if (head.first.classes) {
    float* hidden = kept.gradient ? kept.hidden : own_hidden;
    forward({.layer = head.first, .out = hidden, .stride = head.first.classes});
    head.last.x = hidden;
  }
  float* products = kept.cosines ? kept.cosines : kept.gradient ? kept.gradient : own_logits;
  forward({.layer = head.last,
           .out = products,
           .stride = kept.stride,
           .inverse_norms = kept.gradient ? kept.inverse_norms : own_norms});

  std::vector<float> results(batch * (2 + partials));  // zeros, which the rows without a label keep
  a.product = {products};
  a.gradient = {kept.gradient};
  a.stride = kept.stride;
  a.losses = results.data();
  a.counts = a.losses + batch;
  a.partials = a.counts + batch;
  run(kernels().head_loss, a, rows, head.last.classes);
  if (kept.partials) std::copy_n(a.partials, batch * partials, kept.partials);

  const double share = reduction == kMean ? mean_share(a.counts, batch) : 1;
  if (reduction == kNone) std::copy_n(a.losses, batch, loss);
  else *loss = sum(a.losses, batch) * share;
  return share;
}

float* loss_pointer(const Tensor& loss, int64_t reduction, int64_t batch) {
  STD_TORCH_CHECK(reduction >= kNone && reduction <= kMean, "reduction is out of range");
  return reduction == kNone ? pointer<float>(loss, "loss", {batch}) : pointer<float>(loss, "loss", {});
}

void finish_forward(Head& head, const HeadLoss& a, int64_t reduction, const Tensor& loss, const Optional& share,
                    const Optional& gradient, const Optional& extra, const Optional& partials) {
  const Kept kept = kept_tensors(head, gradient, extra, partials);
  float* out = pointer<float>(share, "share", {});
  const double found = run_forward(head, a, kept, reduction, loss_pointer(loss, reduction, head.batch));
  if (out) *out = found;
  // So that an operator's outputs are the same from call to call, but for the rows that no label fills.
  const auto clear_padding = [&](float* row) { std::fill(row + head.last.classes, row + kept.stride, 0.f); };
  for (float* rows : {kept.gradient, kept.cosines})
    for (int64_t i = 0; rows && i < head.last.rows; ++i) clear_padding(rows + i * kept.stride);
  if (kept.inverse_norms) clear_padding(kept.inverse_norms);
}

void whole_linear_loss(Tensor x, Optional u, Tensor weight, Tensor target, Optional score, int64_t ignore_index,
                       int64_t kind, bool pairs, int64_t reduction, Tensor loss, Optional share, Optional partials,
                       Optional gradient, Optional extra, Optional bias, Optional class_weight, bool weighted_mean,
                       double smoothing, double softcap, double z_loss) {
  Head head(x, u, weight, target, ignore_index, checked_kind(kind, kSoftmax, kBinary), 1, pairs);
  HeadLoss a = row_arguments(head, target, score, Kind(kind), 1);
  set_linear_options(a, bias, class_weight, weighted_mean, smoothing, softcap, z_loss);
  finish_forward(head, a, reduction, loss, share, gradient, extra, partials);
}

void whole_margin_loss(Tensor x, Optional u, Tensor weight, Tensor target, Optional score, int64_t ignore_index,
                       int64_t kind, bool pairs, int64_t reduction, Tensor loss, Optional share, Optional partials,
                       Optional gradient, Optional extra, int64_t centers, Optional table, double fixed_margin,
                       Optional group, int64_t seed, double noise_std, Optional target_margin,
                       double fixed_target_margin, double blend, double scale, bool learns_scale) {
  Head head(x, u, weight, target, ignore_index, checked_kind(kind, kArc, kCos), centers, pairs);
  HeadLoss a = row_arguments(head, target, score, Kind(kind), centers);
  bool degrees = false;
  set_margin_options(a, head.batch, &degrees, table, fixed_margin, group, seed, noise_std, target_margin,
                     fixed_target_margin, blend, scale, learns_scale);
  if (pairs) {  // the labels' cosines are then taken again, in float32
    STD_TORCH_CHECK(!head.last.transposed, "in bfloat16, a margin's weight must not be transposed");
    a.x = {const_cast<float*>(head.last.x)};
    a.weight = head.last.weight;
    a.width = head.width;
  }
  finish_forward(head, a, reduction, loss, share, gradient, extra, partials);
  refuse_degrees(degrees);
}

// From the gradient of the rows that `Head` has gathered to that of x.
void scatter(const Head& head, float* d_gathered, float* d_x) {
  const int64_t width = head.width;
  if (head.last.rows < head.batch) std::fill_n(d_x, head.batch * width, 0.f);
  parallel(head.last.rows, width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t at = head.counted[i] * width;
      float* from = d_gathered + i * width;
      if (head.angular) kernels().unit_rows({{const_cast<float*>(head.all_x) + at}, width, {from}, {d_x + at}}, 0, 1);
      else std::copy_n(from, width, d_x + at);
    }
  });
}

// Where the gradients go. Each that is absent is left out.
struct Gradients {
  float* d_x;
  Buffer d_u, d_weight;
  float* d_bias;
};

// Each row's upstream gradient is share·grad_output, of which the second is one number or one for each row.
void run_backward(Head& head, const Kept& kept, const Tensor& grad_output, float share, const Gradients& out) {
  const bool per_row = grad_output.dim() > 0, is_low_rank = head.first.classes > 0;
  const float* upstream = loss_pointer(grad_output, per_row ? kNone : kSum, head.batch);
  std::vector<float> factors(head.last.rows);
  for (int64_t i = 0; i < head.last.rows; ++i) factors[i] = share * upstream[per_row ? head.counted[i] : 0];

  const Floats d_copy(out.d_x && head.copies_x() ? head.last.rows * head.width : 0);
  float* d_rows = head.copies_x() ? d_copy : out.d_x;
  const bool reaches_u = is_low_rank && (out.d_x || out.d_u.data);
  const Floats d_hidden(reaches_u ? head.last.rows * head.first.classes : 0);
  if (is_low_rank) head.last.x = kept.hidden;
  const float* cosines = head.last.rows ? kept.cosines : nullptr;  // with no row, no norm was taken either
  backward({.layer = head.last,
            .gradient = kept.gradient,
            .stride = kept.stride,
            .factors = factors.data(),
            .cosines = cosines,
            .inverse_norms = kept.inverse_norms,
            .d_x = is_low_rank ? d_hidden : d_rows,
            .d_weight = out.d_weight,
            .d_bias = out.d_bias});
  if (reaches_u)
    backward(
        {.layer = head.first, .gradient = d_hidden, .stride = head.first.classes, .d_x = d_rows, .d_weight = out.d_u});
  if (out.d_x && head.copies_x()) scatter(head, d_rows, out.d_x);
}

void whole_loss_backward(Tensor x, Optional u, Tensor weight, Tensor target, int64_t ignore_index, int64_t kind,
                         int64_t centers, bool pairs, Tensor grad_output, Tensor share, Tensor gradient, Optional extra,
                         Optional d_x, Optional d_u, Optional d_weight, Optional d_bias) {
  Head head(x, u, weight, target, ignore_index, checked_kind(kind, kSoftmax, kCos), centers, pairs);
  STD_TORCH_CHECK(u || !d_u, "d_u needs u");
  run_backward(head, kept_tensors(head, gradient, extra, {}), grad_output, *pointer<float>(share, "share", {}),
               {pointer<float>(d_x, "d_x", {head.batch, head.width}), u ? gradient_of(*u, d_u, "d_u") : Buffer{},
                gradient_of(weight, d_weight, "d_weight"), pointer<float>(d_bias, "d_bias", {head.last.classes})});
}

// A small call keeps one tensor: the gradient of its logits, then any hidden rows, and last its share.
int64_t small_kept_size(const Head& head) { return head.batch * (logit_stride(head) + head.first.classes) + 1; }

Kept small_kept(const Head& head, float* kept) {
  const int64_t stride = logit_stride(head);
  return {.gradient = kept, .hidden = kept ? kept + head.batch * stride : nullptr, .stride = stride};
}

// The labels of a batch whose target is probabilities.
Tensor no_labels(const Tensor& x) { return new_tensor({extent(x, "x", 0), 0}, aoti_torch_dtype_int64()); }

// Returns the loss and, with `keep`, what `small_loss_backward` needs.
std::tuple<Optional, Optional> small_loss(Tensor x, Optional u, Tensor weight, Optional bias, Tensor target,
                                          Optional score, Optional class_weight, bool binary, int64_t reduction,
                                          double smoothing, int64_t ignore_index, bool keep) {
  if (reduction < kNone || reduction > kMean || !(smoothing >= 0 && smoothing <= 1)) return {};
  if (x.dim() != 2 || !is_small(x.size(0), u, weight)) return {};
  const bool has_labels = target.scalar_type() == ScalarType::Long;
  if (has_labels ? !target.is_contiguous() : score || !is_plain(target)) return {};
  if (!(is_plain(x) && is_plain(u) && is_plain(weight) && is_plain(bias) && is_plain(score) && is_plain(class_weight)))
    return {};
  return if_valid([&]() -> std::tuple<Optional, Optional> {
    const Kind kind = binary ? kBinary : kSoftmax;
    x = widened(x);
    for (Optional* option : {&bias, &score, &class_weight})
      if (*option) *option = widened(**option);
    if (!has_labels) target = widened(target);
    const Tensor labels = has_labels ? target : no_labels(x);
    Head head(x, u, weight, labels, ignore_index, has_labels ? kind : kBinary, 1, false);  // under which all rows count
    if (!score && head.labels == head.last.classes) return {};                             // it may be one-hot
    HeadLoss a = row_arguments(head, labels, score, kind, 1);
    if (!has_labels) a.probabilities = pointer<float>(target, "target", {head.batch, head.last.classes});
    set_linear_options(a, bias, class_weight, !binary && target.dim() == 1, smoothing, 0, 0);
    const Tensor loss = reduction == kNone ? new_tensor({head.batch}) : new_tensor({});
    const Optional kept = keep ? Optional(new_tensor({small_kept_size(head)})) : std::nullopt;
    const double share = run_forward(head, a, small_kept(head, floats(kept)), reduction, floats(loss));
    if (keep) floats(kept)[small_kept_size(head) - 1] = share;
    return {loss, kept};
  });
}

// Returns the gradients that are asked for: of x, u, the weight and the bias. Probabilities need no `target`.
std::tuple<Optional, Optional, Optional, Optional> small_loss_backward(Tensor x, Optional u, Tensor weight,
                                                                       Optional target, bool binary,
                                                                       int64_t ignore_index, Tensor kept,
                                                                       Tensor grad_output, bool of_x, bool of_u,
                                                                       bool of_weight, bool of_bias) {
  STD_TORCH_CHECK(is_plain(x) && is_plain(u) && is_plain(weight), "x, u and weight must be contiguous and floating");
  x = widened(x);
  const bool all_rows_count = binary || !target;
  const Tensor labels = target ? *target : no_labels(x);
  Head head(x, u, weight, labels, ignore_index, all_rows_count ? kBinary : kSoftmax, 1, false);
  float* all = pointer<float>(kept, "kept", {small_kept_size(head)});
  const auto like = [](const Tensor& t) {
    return new_tensor(t.sizes(), is_bf16(t) ? aoti_torch_dtype_bfloat16() : aoti_torch_dtype_float32());
  };
  Optional d_x, d_u, d_weight, d_bias;
  if (of_x) d_x = like(x);
  if (of_u && u) d_u = like(*u);
  if (of_weight) d_weight = like(weight);
  if (of_bias) d_bias = new_tensor({head.last.classes});
  run_backward(head, small_kept(head, all), grad_output, all[small_kept_size(head) - 1],
               {floats(d_x), u ? gradient_of(*u, d_u, "d_u") : Buffer{}, gradient_of(weight, d_weight, "d_weight"),
                floats(d_bias)});
  return {d_x, d_u, d_weight, d_bias};
}

}  // namespace

#define WHOLE_LOSS                                                                                              \
  "(Tensor x, Tensor? u, Tensor weight, Tensor target, Tensor? score, int ignore_index, int kind, bool pairs, " \
  "int reduction, Tensor(a!) loss, Tensor(b!)? share, Tensor(c!)? partials, Tensor(d!)? gradient, Tensor(e!)? extra, "

STABLE_TORCH_LIBRARY_FRAGMENT(fastvqa_cpu, m) {
  m.def("whole_linear_loss" WHOLE_LOSS LINEAR_OPTIONS ") -> ()");
  m.def("whole_margin_loss" WHOLE_LOSS MARGIN_OPTIONS ") -> ()");
  m.def(
      "whole_loss_backward(Tensor x, Tensor? u, Tensor weight, Tensor target, int ignore_index, int kind, int centers, "
      "bool pairs, Tensor grad_output, Tensor share, Tensor gradient, Tensor? extra, Tensor(a!)? d_x, "
      "Tensor(b!)? d_u, Tensor(c!)? d_weight, Tensor(d!)? d_bias) -> ()");
  m.def(
      "small_loss(Tensor x, Tensor? u, Tensor weight, Tensor? bias, Tensor target, Tensor? score, Tensor? "
      "class_weight, "
      "bool binary, int reduction, float smoothing, int ignore_index, bool keep) -> (Tensor?, Tensor?)");
  m.def(
      "small_loss_backward(Tensor x, Tensor? u, Tensor weight, Tensor? target, bool binary, int ignore_index, "
      "Tensor kept, Tensor grad_output, bool of_x, bool of_u, bool of_weight, bool of_bias) "
      "-> (Tensor?, Tensor?, Tensor?, Tensor?)");
}

// For any device, so that it declines a tensor that is elsewhere.
STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CompositeExplicitAutograd, m) { m.impl("small_loss", TORCH_BOX(&small_loss)); }

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CPU, m) {
  m.impl("whole_linear_loss", TORCH_BOX(&whole_linear_loss));
  m.impl("whole_margin_loss", TORCH_BOX(&whole_margin_loss));
  m.impl("small_loss_backward", TORCH_BOX(&small_loss_backward));
  m.impl("whole_loss_backward", TORCH_BOX(&whole_loss_backward));
}

}  // namespace fastvqa
