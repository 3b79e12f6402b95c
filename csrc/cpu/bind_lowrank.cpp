// Bindings of the low-rank heads.
#include <memory>

#include "binding.h"

namespace fastvqa {
namespace {

int64_t padded(int64_t n) { return (n + kernels().panel - 1) / kernels().panel * kernels().panel; }

// The checked heads, with v packed into panels that start on a cache line.
class Heads {
 public:
  Heads(const Tensor& hidden, const Tensor& v, const Optional& bias) {
    const int64_t members = extent(hidden, "hidden", 0), rows = extent(hidden, "hidden", 1);
    const int64_t rank = extent(v, "v", 1), classes = extent(v, "v", 2);
    STD_TORCH_CHECK(members > 0 && rank > 0 && classes > 0, "v must not be empty");
    const float* unpacked = pointer<float>(v, "v", {members, rank, classes});
    const int64_t size = members * rank * padded(classes);
    storage_.reset(new float[size + 16]);
    float* panels = storage_.get() + -reinterpret_cast<uintptr_t>(storage_.get()) % 64 / sizeof(float);
    a = {pointer<float>(hidden, "hidden", {members, rows, rank}), panels,
         pointer<float>(bias, "bias", {members, classes}), members, rows, rank, classes, padded(classes)};
    const int64_t panel_size = rank * kernels().panel;
    parallel(size / panel_size, panel_size,
             [&](int64_t begin, int64_t end) { kernels().pack_panels(a, unpacked, panels, begin, end); });
  }

  LowRank a;

 private:
  std::unique_ptr<float[]> storage_;
};

void lowrank_answers(Tensor hidden, Tensor v, Optional bias, Tensor probability, Optional index) {
  const Heads heads(hidden, v, bias);
  const LowRank& a = heads.a;
  const int64_t k = index ? extent(*index, "index", 1) : a.classes;
  STD_TORCH_CHECK(k >= 1 && k <= a.classes, "k is out of range");
  const LowRankAnswers out{pointer<float>(probability, "probability", {a.rows, k}),
                           pointer<int64_t>(index, "index", {a.rows, k}), k};
  parallel(a.rows, a.members * a.classes,
           [&](int64_t begin, int64_t end) { kernels().lowrank_answers(a, out, begin, end); });
}

void lowrank_loss(Tensor hidden, Tensor v, Optional bias, Tensor target, Tensor score, Tensor nll, double smoothing) {
  const Heads heads(hidden, v, bias);
  const LowRank& a = heads.a;
  const Labels l = labels(target, score, nll, a.rows, a.classes, smoothing);
  parallel(a.rows, a.classes, [&](int64_t begin, int64_t end) { kernels().lowrank_loss(a, l, nullptr, begin, end); });
}

// Each of d_v's parts takes a fixed share of the rows, so the sum does not depend on thread timing.
void lowrank_loss_backward(Tensor hidden, Tensor v, Optional bias, Tensor target, Tensor score, Tensor nll,
                           double smoothing, Tensor upstream, Tensor v_t, Tensor d_hidden, Tensor d_v) {
  const Heads heads(hidden, v, bias);
  const LowRank& a = heads.a;
  const Labels l = labels(target, score, nll, a.rows, a.classes, smoothing);
  const int64_t parts = extent(d_v, "d_v", 0), rank = padded(a.rank);
  const LowRankGradient all{pointer<float>(upstream, "upstream", {a.rows}),
                            pointer<float>(v_t, "v_t", {a.classes, rank}), rank,
                            pointer<float>(d_hidden, "d_hidden", {a.rows, rank}),
                            pointer<float>(d_v, "d_v", {parts, a.rank + 1, a.padded})};
  parallel(parts, a.rows * a.classes, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      LowRankGradient g = all;
      g.d_v += part * (a.rank + 1) * a.padded;
      kernels().lowrank_loss(a, l, &g, a.rows * part / parts, a.rows * (part + 1) / parts);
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
      "lowrank_loss(Tensor hidden, Tensor v, Tensor? bias, Tensor target, Tensor score, Tensor(a!) nll, "
      "float smoothing) -> ()");
  m.def(
      "lowrank_loss_backward(Tensor hidden, Tensor v, Tensor? bias, Tensor target, Tensor score, Tensor(a!) nll, "
      "float smoothing, Tensor upstream, Tensor v_t, Tensor(b!) d_hidden, Tensor(c!) d_v) -> ()");
  m.def("softmax_sum(Tensor logits, Tensor? bias, Tensor(a!) out, float share, bool add) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CompositeExplicitAutograd, m) { m.impl("padded", TORCH_BOX(&padded)); }

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CPU, m) {
  m.impl("lowrank_answers", TORCH_BOX(&lowrank_answers));
  m.impl("lowrank_loss", TORCH_BOX(&lowrank_loss));
  m.impl("lowrank_loss_backward", TORCH_BOX(&lowrank_loss_backward));
  m.impl("softmax_sum", TORCH_BOX(&softmax_sum));
}

}  // namespace fastvqa
