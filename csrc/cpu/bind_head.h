// What the bindings of the head losses share: the checked labels, and each kind's options.
#pragma once

#include <vector>

#include "binding.h"

// The schemas of the arguments that `set_linear_options` and `set_margin_options` take.
#define LINEAR_OPTIONS \
  "Tensor? bias, Tensor? class_weight, bool weighted_mean, float smoothing, float softcap, float z_loss"
#define MARGIN_OPTIONS                                                                         \
  "int centers, Tensor? table, float fixed_margin, Tensor? group, int seed, float noise_std, " \
  "Tensor? target_margin, float fixed_target_margin, float blend, float scale, bool learns_scale"

namespace fastvqa {

// The labels, with kNoLabel for `ignore_index`.
inline std::vector<int64_t> checked_targets(const int64_t* label, int64_t count, int64_t classes,
                                            int64_t ignore_index) {
  std::vector<int64_t> targets(label, label + count);
  for (int64_t& c : targets) {
    STD_TORCH_CHECK(c == ignore_index || (c >= 0 && c < classes), "target ", c,
                    " is out of range: it must be from 0 to ", classes - 1);
    if (c == ignore_index) c = kNoLabel;
  }
  return targets;
}

inline void set_linear_options(HeadLoss& a, const Optional& bias, const Optional& class_weight, bool weighted_mean,
                               double smoothing, double softcap, double z_loss) {
  a.bias = pointer<float>(bias, "bias", {a.classes});
  a.softcap = softcap;
  a.weighted_mean = weighted_mean && class_weight;
  a.labels.class_weight = pointer<float>(class_weight, "class_weight", {a.classes});
  a.labels.smoothing = smoothing;
  a.labels.z_loss = z_loss;
}

// The kernel sets `degrees` where a margin is above π.
inline void set_margin_options(HeadLoss& a, int64_t batch, bool* degrees, const Optional& table, double fixed_margin,
                               const Optional& group, int64_t seed, double noise_std, const Optional& target_margin,
                               double fixed_target_margin, double blend, double scale, bool learns_scale) {
  a.margins = class_margins(table, fixed_margin, group, seed, noise_std, scale, learns_scale, batch, a.classes);
  a.margins.degrees = degrees;
  a.margins.target = pointer<float>(target_margin, "target_margin", {batch, a.labels.width});
  a.margins.fixed_target = fixed_target_margin;
  a.margins.blend = blend;
}

inline double sum(const float* values, int64_t count) {
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += values[i];
  return total;
}

// One over a mean's divisor. A divisor of 0 counts as 1.
inline double mean_share(const float* counts, int64_t rows) {
  const double divisor = sum(counts, rows);
  return divisor == 0 ? 1 : 1 / divisor;
}

}  // namespace fastvqa
