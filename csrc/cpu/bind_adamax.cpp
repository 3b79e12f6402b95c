// Bindings of the Adamax update and of the fused optimiser.
#include <cmath>
#include <cstring>
#include <vector>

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

// The blocks of a gradient that comes in pieces, each of which starts a block. A last one that is not whole is copied.
class GradientBlocks {
 public:
  GradientBlocks(const std::vector<Tensor>& pieces, const Blocks& a) {
    STD_TORCH_CHECK(a.width > 0, "blocks must have a width");
    for (const Tensor& piece : pieces) {
      const int64_t size = extent(piece, "gradient", 0);
      const Buffer values = buffer(piece, "gradient", {size});
      for (int64_t at = 0; at < size; at += a.width) {
        blocks_.push_back(values.from(at));
        if (size - at >= a.width) continue;
        void* copy = tails_.emplace_back(a.width).data();
        blocks_.back().data = std::memcpy(copy, blocks_.back().data, (size - at) * (values.bf16 ? 2 : 4));
      }
    }
    STD_TORCH_CHECK(int64_t(blocks_.size()) == a.blocks, "gradient has the wrong shape");
  }

  operator const Buffer*() const { return blocks_.data(); }

 private:
  std::vector<Buffer> blocks_;
  std::vector<std::vector<float>> tails_;
};

void block_dots(Tensor master, std::vector<Tensor> gradient, Tensor sums, int64_t normalised_blocks) {
  Blocks a = blocks_of(master);
  const GradientBlocks blocks(gradient, a);
  a.gradient = blocks;
  a.sums = pointer<float>(sums, "sums", {2, a.blocks});
  a.normalised_blocks = normalised_blocks;
  run(kernels().block_dots, a, a.blocks, a.width);
}

void update_blocks(Tensor master, Tensor mean, Tensor second, std::vector<Tensor> gradient, Tensor working,
                   Tensor owner, Tensor factors, Tensor sums, int64_t normalised_blocks, bool adamw, double beta1,
                   double beta2, double epsilon) {
  Blocks a = blocks_of(master);
  const GradientBlocks blocks(gradient, a);
  a.tensors = extent(factors, "factors", 1);
  a.working_blocks = extent(working, "working", 0);
  a.normalised_blocks = normalised_blocks;
  a.mean = pointer<float>(mean, "mean", {a.blocks, a.width});
  a.second = pointer<float>(second, "second", {a.blocks, a.width});
  a.gradient = blocks;
  a.working = buffer(working, "working", {a.working_blocks, a.width});
  a.owner = indices(owner, "owner", {a.blocks}, 0, a.tensors);
  a.factors = pointer<float>(factors, "factors", {6, a.tensors});
  a.sums = pointer<float>(sums, "sums", {a.blocks});
  a.adamw = adamw;
  a.beta1 = beta1, a.rest1 = 1 - beta1, a.beta2 = beta2, a.rest2 = 1 - beta2, a.epsilon = epsilon;
  run(kernels().update_blocks, a, a.blocks, a.width);
}

struct Counters {  // as COUNTERS in adamax/state.py
  int64_t step, updates, streak, longest_streak, bad_losses, clean, held;
};

// `choose_factors` of adamax/reference.py, but for the loss scale's own update.
void choose_factors(Tensor block_sums, Tensor owner, Tensor squares, Tensor options, Tensor schedule, Tensor loss,
                    Tensor scale, Tensor gains, Tensor factors, Tensor counters, Tensor loss_sum, Tensor progress,
                    double clip, bool adamw, double beta1, double beta2, double epsilon) {
  const int64_t steps = extent(schedule, "schedule", 0);
  Counters c;
  int64_t* const counted = pointer<int64_t>(counters, "counters", {7});
  std::memcpy(&c, counted, sizeof c);
  STD_TORCH_CHECK(steps > 0 && c.step >= 0, "step is out of range");
  const double lr_scale = pointer<float>(schedule, "schedule", {steps})[std::min(c.step, steps - 1)];
  const double mean_loss = *pointer<float>(loss, "loss", {}), loss_scale = *pointer<float>(scale, "scale", {});
  double* const total_loss = pointer<double>(loss_sum, "loss_sum", {});
  float* const done = pointer<float>(progress, "progress", {});
  const int64_t blocks = extent(owner, "owner", 0), n = extent(squares, "squares", 0);
  const int64_t* of = indices(owner, "owner", {blocks}, 0, n);
  const float *dots = pointer<float>(block_sums, "block_sums", {3, blocks});
  const float* vv = pointer<float>(squares, "squares", {n});
  const float *lr = pointer<float>(options, "options", {4, n}), *decay = lr + n, *normalised = decay + n;
  const float* group = normalised + n;
  float *gain = pointer<float>(gains, "gains", {3, n}), *mean = gain + n, *second = mean + n;
  float* factor = pointer<float>(factors, "factors", {6, n});

  std::vector<double> gg(n), gv(n), stretch(n, 1), along(n), norm_squares(n);
  for (int64_t block = 0; block < blocks; ++block) gg[of[block]] += dots[block], gv[of[block]] += dots[blocks + block];
  double total = 0;
  for (int64_t i = 0; i < n; ++i) {
    STD_TORCH_CHECK(group[i] < n, "a clipping group is out of range");
    if (normalised[i] > 0) stretch[i] = gain[i] / std::sqrt(vv[i]), along[i] = gv[i] / vv[i];
    const double by_gain = along[i] * along[i] * vv[i];
    const double square = stretch[i] * stretch[i] * std::max(gg[i] - by_gain, 0.) + by_gain;
    total += square;
    if (group[i] >= 0) norm_squares[int64_t(group[i])] += square;
  }
  const bool proceed = std::isfinite(total) && std::isfinite(mean_loss) && !c.held;
  const double taken = c.updates + 1;
  const double correction = 1 / std::sqrt(1 - std::pow(beta2, taken)), debias = 1 - std::pow(beta1, taken);
  for (int64_t i = 0; i < n; ++i) {
    const double norm = clip > 0 && group[i] >= 0 ? std::sqrt(norm_squares[int64_t(group[i])]) / loss_scale : -1;
    const double scale = (norm < 0 ? 1 : std::min(clip / (norm + 1e-6), 1.)) / loss_scale;
    const double rate = lr[i] * lr_scale, g = scale * along[i] * std::sqrt(vv[i]);
    if (proceed) {
      mean[i] = beta1 * mean[i] + (1 - beta1) * g;
      second[i] = adamw ? beta2 * second[i] + (1 - beta2) * g * g : std::max(beta2 * second[i], std::abs(g) + epsilon);
      gain[i] -= rate / debias * mean[i] / (adamw ? std::sqrt(second[i]) * correction + epsilon : second[i]);
    }
    const double column[] = {scale * stretch[i], -scale * stretch[i] * along[i], rate / debias, 1 - rate * decay[i],
                             correction, double(proceed)};
    for (int row = 0; row < 6; ++row) factor[row * n + i] = column[row];
  }

  ++c.step, c.updates += proceed, c.streak = proceed ? 0 : c.streak + 1;
  c.longest_streak = std::max(c.longest_streak, c.streak);
  c.bad_losses = std::isfinite(mean_loss) ? 0 : c.bad_losses + 1;
  std::memcpy(counted, &c, sizeof c);
  if (proceed) *total_loss += mean_loss;
  *done = double(c.step) / steps;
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
  m.def("block_dots(Tensor master, Tensor[] gradient, Tensor(a!) sums, int normalised_blocks) -> ()");
  m.def(
      "update_blocks(Tensor(a!) master, Tensor(b!) mean, Tensor(c!) second, Tensor[] gradient, Tensor(d!) working, "
      "Tensor owner, Tensor factors, Tensor(e!) sums, int normalised_blocks, bool adamw, float beta1, float beta2, "
      "float epsilon) -> ()");
  m.def(
      "choose_factors(Tensor block_sums, Tensor owner, Tensor squares, Tensor options, Tensor schedule, Tensor loss, "
      "Tensor scale, Tensor(a!) gains, Tensor(b!) factors, Tensor(c!) counters, Tensor(d!) loss_sum, "
      "Tensor(e!) progress, float clip, bool adamw, float beta1, float beta2, float epsilon) -> ()");
  m.def("scale_blocks(Tensor master, Tensor factors, Tensor(a!) working) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CPU, m) {
  m.impl("adamax", TORCH_BOX(&adamax));
  m.impl("block_dots", TORCH_BOX(&block_dots));
  m.impl("update_blocks", TORCH_BOX(&update_blocks));
  m.impl("choose_factors", TORCH_BOX(&choose_factors));
  m.impl("scale_blocks", TORCH_BOX(&scale_blocks));
}

}  // namespace fastvqa
