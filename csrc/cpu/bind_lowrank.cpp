// Bindings of the low-rank heads' probabilities. Their loss is in bind_whole.cpp.
#include "bind_layer.h"
#include "bind_small.h"

namespace fastvqa {
namespace {

// A chunk of rows has at most so many bytes of logits, unless fewer rows would not repay reading v.
constexpr int64_t kMaxChunkBytes = 8 << 20, kMinChunkRows = 48;
constexpr int64_t kMaxTop = 16;                                   // `select_top` keeps its list in order by insertion

// The checked heads: an ensemble, or one head with no member axis.
class Heads {
 public:
  Heads(const Tensor& z, const Tensor& u, const Tensor& v, const Optional& bias, bool pairs) {
    if (pairs) check_multiplies_bf16();
    const bool ensemble = z.dim() == 3;
    members = ensemble ? z.size(0) : 1;
    rows = extent(z, "z", ensemble);
    classes = extent(v, "v", ensemble + 1);
    const int64_t width = extent(z, "z", ensemble + 1), rank = extent(v, "v", ensemble);
    STD_TORCH_CHECK(members > 0 && rank > 0 && classes > 0, "v must not be empty");
    const float* x = ensemble ? pointer<float>(z, "z", {members, rows, width}) : pointer<float>(z, "z", {rows, width});
    const Buffer first = ensemble ? matrices(u, "u", {members, width, rank}) : matrices(u, "u", {width, rank});
    const Buffer last = ensemble ? matrices(v, "v", {members, rank, classes}) : matrices(v, "v", {rank, classes});
    first_ = {x, 0, width, rank, first, !is_transposed(u), pairs};
    last_ = {nullptr, 0, rank, classes, last, !is_transposed(v), pairs};
    bias_ = ensemble ? pointer<float>(bias, "bias", {members, classes}) : pointer<float>(bias, "bias", {classes});
  }

  // Fills `probability` [B, C], or with `index` the k largest of each row.
  void answer(float* probability, int64_t* index, int64_t k) const {
    if (rows == 0) return;
    // One member's probabilities take the place of its logits. Anything else needs buffers, which chunks of rows reuse.
    const int64_t longest = members == 1 && !index ? rows : std::max(kMaxChunkBytes / (4 * classes), kMinChunkRows);
    const int64_t chunks = (rows + longest - 1) / longest, chunk = (rows + chunks - 1) / chunks;
    const Floats hidden(chunk * last_.width), own_mean(index ? chunk * classes : 0);
    const Floats later_logits(members > 1 ? chunk * classes : 0);
    for (int64_t row = 0; row < rows; row += chunk) {
      const int64_t count = std::min(chunk, rows - row);
      float* mean = index ? own_mean : probability + row * classes;
      for (int64_t e = 0; e < members; ++e) {
        float* logits = e ? later_logits : mean;
        make_logits(e, row, count, hidden, logits);
        SoftmaxSum softmax{{logits}, nullptr, classes, 1.f / members, e > 0, mean};
        if (index && e + 1 == members) softmax.top = {k, probability + row * k, index + row * k};
        run(kernels().softmax_sum, softmax, count, classes);
      }
    }
  }

  // From the gradient of the mean probability. `logits` [B, C] is working memory.
  void differentiate(const float* upstream, float* logits, float* d_z, Buffer d_u, Buffer d_v, float* d_bias) const {
    const int64_t width = first_.width, rank = last_.width;
    const Floats hidden(rows * rank), d_hidden(rows * rank);
    for (int64_t e = 0; e < members; ++e) {
      const auto [first, last] = make_logits(e, 0, rows, hidden, logits);
      run(kernels().softmax_gradient, SoftmaxGradient{logits, upstream, classes, 1.f / members}, rows, classes);
      backward({.layer = last,
                .gradient = logits,
                .stride = classes,
                .d_x = d_hidden,
                .d_weight = d_v.from(e * rank * classes),
                .d_bias = d_bias + e * classes});
      backward({.layer = first,
                .gradient = d_hidden,
                .stride = rank,
                .d_x = d_z + e * rows * width,
                .d_weight = d_u.from(e * width * rank)});
    }
  }

  int64_t members, rows, classes;

 private:
  // Makes a member's logits for `count` rows from `row` on, and returns its two layers.
  std::pair<Layer, Layer> make_logits(int64_t member, int64_t row, int64_t count, float* hidden, float* logits) const {
    const Layer first = of_member(first_, member, first_.x + (member * rows + row) * first_.width, count);
    const Layer last = of_member(last_, member, hidden, count);
    const float* bias = bias_ ? bias_ + member * classes : nullptr;
    forward({.layer = first, .out = hidden, .stride = last.width});
    forward({.layer = last, .bias = bias, .out = logits, .stride = classes});
    return {first, last};
  }

  static Layer of_member(Layer layer, int64_t member, const float* x, int64_t rows) {
    layer.weight = layer.weight.from(member * layer.width * layer.classes);
    layer.x = x;
    layer.rows = rows;
    return layer;
  }

  Layer first_, last_;
  const float* bias_;
};

void lowrank_answers(Tensor z, Tensor u, Tensor v, Optional bias, bool pairs, Tensor probability, Optional index) {
  const Heads heads(z, u, v, bias, pairs);
  const int64_t k = index ? extent(*index, "index", 1) : heads.classes;
  STD_TORCH_CHECK(k >= 1 && k <= heads.classes, "k is out of range");
  heads.answer(pointer<float>(probability, "probability", {heads.rows, k}),
               pointer<int64_t>(index, "index", {heads.rows, k}), k);
}

void lowrank_answers_backward(Tensor z, Tensor u, Tensor v, Optional bias, bool pairs, Tensor upstream, Tensor logits,
                              Tensor d_z, Tensor d_u, Tensor d_v, Tensor d_bias) {
  const Heads heads(z, u, v, bias, pairs);
  const bool ensemble = z.dim() == 3;
  const int64_t members = heads.members, rows = heads.rows, classes = heads.classes, width = z.size(ensemble + 1);
  heads.differentiate(
      pointer<float>(upstream, "upstream", {rows, classes}), pointer<float>(logits, "logits", {rows, classes}),
      ensemble ? pointer<float>(d_z, "d_z", {members, rows, width}) : pointer<float>(d_z, "d_z", {rows, width}),
      gradient_of(u, d_u, "d_u"), gradient_of(v, d_v, "d_v"),
      ensemble ? pointer<float>(d_bias, "d_bias", {members, classes}) : pointer<float>(d_bias, "d_bias", {classes}));
}

bool are_small(const Tensor& z, const Tensor& u, const Tensor& v, const Optional& bias) {
  if (z.dim() < 2 || !is_small(z.size(z.dim() - 2), u, v)) return false;
  return is_plain(z) && is_plain(u) && is_plain(v) && is_plain(bias);
}

Optional small_softmax(Tensor z, Tensor u, Tensor v, Optional bias, bool ensemble) {
  if (z.dim() != 2 + ensemble || !are_small(z, u, v, bias)) return {};
  return if_valid([&]() -> Optional {
    z = widened(z);
    bias = widened(bias);
    const Heads heads(z, u, v, bias, false);
    const Tensor mean = new_tensor({heads.rows, heads.classes});
    heads.answer(floats(mean), nullptr, 0);
    return mean;
  });
}

std::tuple<Optional, Optional> small_predict(Tensor z, Tensor u, Tensor v, Optional bias, int64_t k) {
  if (k < 1 || k > kMaxTop || !are_small(z, u, v, bias)) return {};
  return if_valid([&]() -> std::tuple<Optional, Optional> {
    z = widened(z);
    bias = widened(bias);
    const Heads heads(z, u, v, bias, false);
    if (k > heads.classes) return {};
    const Tensor probability = new_tensor({heads.rows, k}),
                 index = new_tensor({heads.rows, k}, aoti_torch_dtype_int64());
    heads.answer(floats(probability), static_cast<int64_t*>(index.data_ptr()), k);
    return {probability, index};
  });
}

void softmax_sum(Tensor logits, Optional bias, Tensor out, double share, bool add) {
  const int64_t rows = extent(logits, "logits", 0), classes = extent(logits, "logits", 1);
  STD_TORCH_CHECK(classes > 0, "there must be at least one class");
  const SoftmaxSum a{
      buffer(logits, "logits", {rows, classes}),  pointer<float>(bias, "bias", {classes}), classes, float(share), add,
      pointer<float>(out, "out", {rows, classes})};
  run(kernels().softmax_sum, a, rows, classes);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastvqa_cpu, m) {
  m.def("padded(int n) -> int");
  m.def(
      "lowrank_answers(Tensor z, Tensor u, Tensor v, Tensor? bias, bool pairs, Tensor(a!) probability, "
      "Tensor(b!)? index) -> ()");
  m.def(
      "lowrank_answers_backward(Tensor z, Tensor u, Tensor v, Tensor? bias, bool pairs, Tensor upstream, "
      "Tensor(a!) logits, Tensor(b!) d_z, Tensor(c!) d_u, Tensor(d!) d_v, Tensor(e!) d_bias) -> ()");
  m.def("small_softmax(Tensor z, Tensor u, Tensor v, Tensor? bias, bool ensemble) -> Tensor?");
  m.def("small_predict(Tensor z, Tensor u, Tensor v, Tensor? bias, int k) -> (Tensor?, Tensor?)");
  m.def("softmax_sum(Tensor logits, Tensor? bias, Tensor(a!) out, float share, bool add) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CompositeExplicitAutograd, m) {
  m.impl("padded", TORCH_BOX(&padded));
  m.impl("small_softmax", TORCH_BOX(&small_softmax));
  m.impl("small_predict", TORCH_BOX(&small_predict));
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CPU, m) {
  m.impl("lowrank_answers", TORCH_BOX(&lowrank_answers));
  m.impl("lowrank_answers_backward", TORCH_BOX(&lowrank_answers_backward));
  m.impl("softmax_sum", TORCH_BOX(&softmax_sum));
}

}  // namespace fastvqa
