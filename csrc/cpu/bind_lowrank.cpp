// Bindings of the low-rank heads.
#include <memory>
#include <vector>

#include "binding.h"

namespace fastvqa {
namespace {

constexpr int64_t kMostKeptRows = 96;  // up to here, an answer's logits are made whole

// The checked heads: an ensemble, or one head with no member axis.
class Heads {
 public:
  Heads(const Tensor& hidden, const Tensor& v, const Optional& bias, bool ensemble) {
    const int64_t members = ensemble ? extent(hidden, "hidden", 0) : 1, rows = extent(hidden, "hidden", ensemble);
    const int64_t rank = extent(v, "v", ensemble), classes = extent(v, "v", ensemble + 1);
    STD_TORCH_CHECK(members > 0 && rank > 0 && classes > 0, "v must not be empty");
    a = {nullptr, nullptr, nullptr, nullptr, nullptr, members, rows, rank, classes, padded(classes)};
    a.hidden = ensemble ? pointer<float>(hidden, "hidden", {members, rows, rank})
                        : pointer<float>(hidden, "hidden", {rows, rank});
    a.v = ensemble ? pointer<float>(v, "v", {members, rank, classes}) : pointer<float>(v, "v", {rank, classes});
    a.bias = ensemble ? pointer<float>(bias, "bias", {members, classes}) : pointer<float>(bias, "bias", {classes});
  }

  // For many rows: v in panels, from which each thread makes the logits of a block of rows at a time.
  void pack() {
    a.panels = allocate(a.members * a.rank * a.padded);
    run(kernels().pack_panels, a, panels(), a.rank * kernels().panel);
  }

  // For few rows: all the logits, in `kept` if there is one.
  void make_logits(const Optional& kept = {}) {
    if (kept) use_logits(*kept);
    else a.logits = allocate(a.members * a.rows * a.padded);
    run(kernels().panel_logits, a, panels(), (a.rank + a.rows) * kernels().panel);
    for (int64_t row = 0; kept && row < a.rows; ++row)  // so that no part of an operator's output is left unwritten
      std::fill(a.logits + row * a.padded + a.classes, a.logits + (row + 1) * a.padded, 0.f);
  }

  void use_logits(const Tensor& kept) {
    const int64_t stride = extent(kept, "kept", 1);
    STD_TORCH_CHECK(stride >= a.padded, "kept must have room for whole panels");
    a.logits = pointer<float>(kept, "kept", {a.members * a.rows, stride});
    a.padded = stride;
  }

  LowRank a;

 private:
  int64_t panels() const { return a.members * padded(a.classes) / kernels().panel; }

  float* allocate(int64_t size) {  // from the start of a cache line
    storage_.reset(new float[size + 16]);
    return storage_.get() + -reinterpret_cast<uintptr_t>(storage_.get()) % 64 / sizeof(float);
  }

  std::unique_ptr<float[]> storage_;
};

Labels checked_labels(const LowRank& a, const Tensor& target, const Optional& score, double smoothing, float* nll) {
  const int64_t width = extent(target, "target", 1);
  return {indices(target, "target", {a.rows, width}, 0, a.classes, true),
          pointer<float>(score, "score", {a.rows, width}), width, float(smoothing), nll};
}

// Each row's upstream gradient: share·grad_output, of which the second is one number or one for each row.
std::vector<float> upstream(const Tensor& grad_output, const Optional& share, int64_t rows) {
  const bool per_row = grad_output.dim() > 0;
  const float* each = per_row ? pointer<float>(grad_output, "grad_output", {rows})
                              : pointer<float>(grad_output, "grad_output", {});
  const float factor = share ? *pointer<float>(share, "share", {}) : 1;
  std::vector<float> result(rows);
  for (int64_t row = 0; row < rows; ++row) result[row] = factor * each[per_row ? row : 0];
  return result;
}

void lowrank_answers(Tensor hidden, Tensor v, Optional bias, Tensor probability, Optional index) {
  Heads heads(hidden, v, bias, true);
  const LowRank& a = heads.a;
  a.rows <= kMostKeptRows ? heads.make_logits() : heads.pack();
  const int64_t k = index ? extent(*index, "index", 1) : a.classes;
  STD_TORCH_CHECK(k >= 1 && k <= a.classes, "k is out of range");
  const LowRankAnswers out{pointer<float>(probability, "probability", {a.rows, k}),
                           pointer<int64_t>(index, "index", {a.rows, k}), k};
  parallel(a.rows, a.members * a.classes,
           [&](int64_t begin, int64_t end) { kernels().lowrank_answers(a, out, begin, end); });
}

// With `kept`, that ends holding the gradient of each row's loss by its logits.
void lowrank_loss(Tensor hidden, Tensor v, Optional bias, Tensor target, Optional score, double smoothing,
                  Tensor losses, Tensor counts, Tensor nll, Optional kept) {
  Heads heads(hidden, v, bias, false);
  const LowRank& a = heads.a;
  float* each_nll = pointer<float>(nll, "nll", {a.rows, extent(target, "target", 1)});
  float *loss = pointer<float>(losses, "losses", {a.rows}), *count = pointer<float>(counts, "counts", {a.rows});
  const Labels l = checked_labels(a, target, score, smoothing, each_nll);
  kept || a.rows <= kMostKeptRows ? heads.make_logits(kept) : heads.pack();
  parallel(a.rows, a.classes,
           [&](int64_t begin, int64_t end) { kernels().lowrank_loss(a, l, loss, nullptr, begin, end); });
  for (int64_t row = 0; row < a.rows; ++row)
    count[row] = std::any_of(l.target + row * l.width, l.target + (row + 1) * l.width,
                             [](int64_t label) { return label != kNoLabel; });
}

// Threads share the ranks, so no sum depends on their timing.
void lowrank_kept_backward(Tensor grad_output, Optional share, Tensor hidden, Tensor v, Tensor kept, Tensor d_hidden,
                           Tensor d_v, Optional d_bias) {
  constexpr int64_t kRanks = 6;  // a whole number of the kernel's tiles
  Heads heads(hidden, v, {}, false);
  heads.use_logits(kept);
  const LowRank& a = heads.a;
  const std::vector<float> factors = upstream(grad_output, share, a.rows);
  std::vector<float> scaled(a.rows * (a.rank + 1));
  const RankGradients g{scaled.data(), pointer<float>(d_hidden, "d_hidden", {a.rows, a.rank}),
                        pointer<float>(d_v, "d_v", {a.rank, a.classes}), pointer<float>(d_bias, "d_bias", {a.classes})};
  std::fill_n(g.d_hidden, a.rows * a.rank, 0.f);
  for (int64_t row = 0; row < a.rows; ++row) {
    for (int64_t r = 0; r < a.rank; ++r) scaled[row * (a.rank + 1) + r] = factors[row] * a.hidden[row * a.rank + r];
    scaled[row * (a.rank + 1) + a.rank] = factors[row];
  }
  parallel((a.rank + kRanks - 1) / kRanks, a.rows * a.classes, [&](int64_t begin, int64_t end) {
    kernels().rank_gradients(a, g, begin * kRanks, std::min(end * kRanks, a.rank));
  });
  for (int64_t row = 0; row < a.rows; ++row)
    for (int64_t r = 0; r < a.rank; ++r) g.d_hidden[row * a.rank + r] *= factors[row];
}

// Each of d_v's parts takes a fixed share of the rows, so the sum does not depend on thread timing.
void lowrank_loss_backward(Tensor grad_output, Optional share, Tensor hidden, Tensor v, Optional bias, Tensor target,
                           Optional score, double smoothing, Tensor v_t, Tensor d_hidden, Tensor d_v) {
  Heads heads(hidden, v, bias, false);
  heads.pack();
  const LowRank& a = heads.a;
  std::vector<float> losses(a.rows), nll(target.numel());
  const std::vector<float> factors = upstream(grad_output, share, a.rows);
  const Labels l = checked_labels(a, target, score, smoothing, nll.data());
  const int64_t parts = extent(d_v, "d_v", 0), rank = padded(a.rank);
  const LowRankGradient all{factors.data(), pointer<float>(v_t, "v_t", {a.classes, rank}), rank,
                            pointer<float>(d_hidden, "d_hidden", {a.rows, rank}),
                            pointer<float>(d_v, "d_v", {parts, a.rank + 1, a.padded})};
  parallel(parts, a.rows * a.classes, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      LowRankGradient g = all;
      g.d_v += part * (a.rank + 1) * a.padded;
      kernels().lowrank_loss(a, l, losses.data(), &g, a.rows * part / parts, a.rows * (part + 1) / parts);
    }
  });
}

void softmax_sum(Tensor logits, Optional bias, Tensor out, double share, bool add) {
  const int64_t rows = extent(logits, "logits", 0), classes = extent(logits, "logits", 1);
  STD_TORCH_CHECK(classes > 0, "there must be at least one class");
  const SoftmaxSum a{buffer(logits, "logits", {rows, classes}), pointer<float>(bias, "bias", {classes}), classes,
                     float(share), add, pointer<float>(out, "out", {rows, classes})};
  run(kernels().softmax_sum, a, rows, classes);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastvqa_cpu, m) {
  m.def("padded(int n) -> int");
  m.def("lowrank_answers(Tensor hidden, Tensor v, Tensor? bias, Tensor(a!) probability, Tensor(b!)? index) -> ()");
  m.def(
      "lowrank_loss(Tensor hidden, Tensor v, Tensor? bias, Tensor target, Tensor? score, float smoothing, "
      "Tensor(a!) losses, Tensor(b!) counts, Tensor(c!) nll, Tensor(d!)? kept) -> ()");
  m.def(
      "lowrank_kept_backward(Tensor grad_output, Tensor? share, Tensor hidden, Tensor v, Tensor kept, "
      "Tensor(a!) d_hidden, Tensor(b!) d_v, Tensor(c!)? d_bias) -> ()");
  m.def(
      "lowrank_loss_backward(Tensor grad_output, Tensor? share, Tensor hidden, Tensor v, Tensor? bias, Tensor target, "
      "Tensor? score, float smoothing, Tensor v_t, Tensor(a!) d_hidden, Tensor(b!) d_v) -> ()");
  m.def("softmax_sum(Tensor logits, Tensor? bias, Tensor(a!) out, float share, bool add) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CompositeExplicitAutograd, m) { m.impl("padded", TORCH_BOX(&padded)); }

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CPU, m) {
  m.impl("lowrank_answers", TORCH_BOX(&lowrank_answers));
  m.impl("lowrank_loss", TORCH_BOX(&lowrank_loss));
  m.impl("lowrank_kept_backward", TORCH_BOX(&lowrank_kept_backward));
  m.impl("lowrank_loss_backward", TORCH_BOX(&lowrank_loss_backward));
  m.impl("softmax_sum", TORCH_BOX(&softmax_sum));
}

}  // namespace fastvqa
