// The one way from a tensor to a pointer: its device, dtype, layout and shape are checked first.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <type_traits>

#include "kernels.h"

namespace fastvqa {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Optional = std::optional<Tensor>;
using Shape = std::initializer_list<int64_t>;

inline const Kernels& kernels() { return *level().kernels; }

inline int64_t extent(const Tensor& t, const char* name, int64_t axis) {
  STD_TORCH_CHECK(axis < t.dim(), name, " has too few dimensions");
  return t.size(axis);
}

inline bool has_shape(const Tensor& t, Shape shape) {
  const auto sizes = t.sizes();
  return std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.end());
}

inline void check_shape(const Tensor& t, const char* name, Shape shape) {
  STD_TORCH_CHECK(t.is_cpu(), name, " must be a CPU tensor");
  STD_TORCH_CHECK(has_shape(t, shape), name, " has the wrong shape");
}

inline void* checked_data(const Tensor& t, const char* name, Shape shape) {
  STD_TORCH_CHECK(t.is_contiguous(), name, " must be contiguous");
  check_shape(t, name, shape);
  return t.data_ptr();
}

template <class T>
T* pointer(const Tensor& t, const char* name, Shape shape) {
  constexpr ScalarType type = std::is_same_v<T, float>     ? ScalarType::Float
                              : std::is_same_v<T, double>  ? ScalarType::Double
                              : std::is_same_v<T, int64_t> ? ScalarType::Long
                                                           : ScalarType::Bool;
  STD_TORCH_CHECK(t.scalar_type() == type, name, " has the wrong dtype");
  return static_cast<T*>(checked_data(t, name, shape));
}

template <class T>
T* pointer(const Optional& t, const char* name, Shape shape) {
  return t ? pointer<T>(*t, name, shape) : nullptr;
}

inline bool holds_bf16(const Tensor& t, const char* name) {
  const ScalarType type = t.scalar_type();
  STD_TORCH_CHECK(type == ScalarType::BFloat16 || type == ScalarType::Float, name, " must be float32 or bfloat16");
  return type == ScalarType::BFloat16;
}

inline Buffer buffer(const Tensor& t, const char* name, Shape shape) {
  return {checked_data(t, name, shape), holds_bf16(t, name)};
}

inline Buffer buffer(const Optional& t, const char* name, Shape shape) {
  return t ? buffer(*t, name, shape) : Buffer{};
}

// Rows of the last axis, in float32, bfloat16 or float16.
inline Features features(const Tensor& t, const char* name, Shape shape, const Optional& scale, const Optional& shift) {
  STD_TORCH_CHECK(scale.has_value() == shift.has_value(), "scale and shift come together");
  const int64_t width = shape.end()[-1];
  const bool half = t.scalar_type() == ScalarType::Half;
  return {half ? Buffer{checked_data(t, name, shape), true} : buffer(t, name, shape), half, width,
          pointer<float>(scale, "scale", {width}), pointer<float>(shift, "shift", {width})};
}

// An index tensor whose entries all lie in [low, high), or with `labels` are kNoLabel.
inline const int64_t* indices(const Tensor& t, const char* name, Shape shape, int64_t low, int64_t high,
                              bool labels = false) {
  const int64_t* index = pointer<int64_t>(t, name, shape);
  for (int64_t i = 0, n = t.numel(); i < n; ++i)
    STD_TORCH_CHECK((index[i] >= low && index[i] < high) || (labels && index[i] == kNoLabel), name, " ", index[i],
                    " is out of range: it must be from ", low, " to ", high - 1);
  return index;
}

inline Labels labels(const Tensor& target, const Tensor& score, const Tensor& nll, int64_t rows, int64_t classes,
                     double smoothing) {
  STD_TORCH_CHECK(classes > 0, "there must be at least one class");
  const int64_t width = extent(target, "target", 1);
  return {indices(target, "target", {rows, width}, 0, classes, true), pointer<float>(score, "score", {rows, width}),
          width, float(smoothing), pointer<float>(nll, "nll", {rows, width})};
}

inline Kind checked_kind(int64_t kind, Kind first, Kind last) {
  STD_TORCH_CHECK(kind >= first && kind <= last, "kind is out of range");
  return Kind(kind);
}

inline void refuse_degrees(bool degrees) {
  STD_TORCH_CHECK(!degrees, "a margin is above pi: margins are in radians, not degrees");
}

inline void check_multiplies_bf16() { STD_TORCH_CHECK(level().pairs, "this processor does not multiply bfloat16"); }

inline int64_t padded(int64_t n) { return (n + kernels().panel - 1) / kernels().panel * kernels().panel; }

// The margins of every class. The labels' own are left at 0.
inline Margins class_margins(const Optional& table, double fixed, const Optional& group, int64_t seed, double noise_std,
                             double scale, bool learns_scale, int64_t rows, int64_t classes) {
  const int64_t groups = table ? extent(*table, "table", 0) : 0;
  STD_TORCH_CHECK(groups > 0 || !table, "table must have a row");
  return {.table = pointer<float>(table, "table", {groups, classes}),
          .group = group ? indices(*group, "group", {rows}, 0, groups) : nullptr,
          .fixed = float(fixed),
          .noise_std = float(noise_std),
          .scale = float(scale),
          .seed = uint64_t(seed),
          .learns_scale = learns_scale};
}

// Runs body(begin, end) on torch's threads, where the items, of `cost` elements each, are worth it.
template <class Body>
void parallel(int64_t items, int64_t cost, const Body& body) {
  constexpr int64_t kElementsPerThread = 16384;
  const int64_t grain = kElementsPerThread / std::max<int64_t>(cost, 1) + 1;
  if (items > grain) torch::stable::parallel_for(0, items, grain, body);
  else if (items > 0) body(0, items);
}

template <class Arguments>
void run(void (*kernel)(const Arguments&, int64_t, int64_t), const Arguments& a, int64_t items, int64_t cost) {
  parallel(items, cost, [&](int64_t begin, int64_t end) { kernel(a, begin, end); });
}

}  // namespace fastvqa
