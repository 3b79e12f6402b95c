// For the `small_*` operators that work on each vector along the last axis of a float32 tensor.
#pragma once

#include <vector>

#include "bind_small.h"

namespace fastvqa {

inline bool is_dense_float(const Tensor& t) {
  return t.scalar_type() == ScalarType::Float && t.is_cpu() && t.is_contiguous();
}

// A contiguous float32 tensor with x's leading axes, and then these.
inline Tensor new_rows(const Tensor& x, Shape trailing) {
  const auto of_x = x.sizes();
  std::vector<int64_t> sizes(of_x.begin(), of_x.end() - 1);
  sizes.insert(sizes.end(), trailing);
  std::vector<int64_t> strides(sizes.size(), 1);
  for (int64_t axis = int64_t(sizes.size()) - 2; axis >= 0; --axis) strides[axis] = strides[axis + 1] * sizes[axis + 1];
  AtenTensorHandle handle = nullptr;
  const auto error = aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), aoti_torch_dtype_float32(),
                                              aoti_torch_device_type_cpu(), 0, &handle);
  STD_TORCH_CHECK(error == AOTI_TORCH_SUCCESS, "cannot allocate a tensor");
  return Tensor(handle);
}

// A tensor's vectors along its last axis.
struct Rows {
  int64_t count, width;
};

// Those of a contiguous float32 tensor that is neither empty nor so large that the Python no longer counts.
inline std::optional<Rows> small_rows(const Tensor& x) {
  constexpr int64_t kMostElements = 1 << 16;
  const int64_t elements = x.numel();
  if (!is_dense_float(x) || x.dim() == 0 || elements == 0 || elements > kMostElements) return {};
  const int64_t width = x.size(x.dim() - 1);
  return Rows{elements / width, width};
}

// Whether a tensor has x's leading axes, and then these.
inline bool has_rows_of(const Tensor& t, const Tensor& x, Shape trailing) {
  const auto sizes = t.sizes(), of_x = x.sizes();
  return sizes.size() == of_x.size() - 1 + trailing.size() && std::equal(of_x.begin(), of_x.end() - 1, sizes.begin()) &&
         std::equal(trailing.begin(), trailing.end(), sizes.end() - trailing.size());
}

}  // namespace fastvqa
