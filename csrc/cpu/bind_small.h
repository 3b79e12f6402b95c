// What the `small_*` operators share. _core/shortcut.py says what they are for.
#pragma once

#include <bit>

#include "binding.h"

namespace fastvqa {

// Whether the tensor is absent, or a contiguous one on the CPU in float32 or bfloat16.
inline bool is_plain(const Tensor& t) {
  const ScalarType type = t.scalar_type();
  return (type == ScalarType::Float || type == ScalarType::BFloat16) && t.is_contiguous() && t.is_cpu();
}

inline bool is_plain(const Optional& t) { return !t || is_plain(*t); }

inline bool is_bf16(const Tensor& t) { return t.scalar_type() == ScalarType::BFloat16; }

// Whether a head has so few multiply-adds that the Python around it would count. Reading a weight costs about 8 rows.
// A small call multiplies in float32, so it leaves a weight in bfloat16 to the usual route sooner.
inline bool is_small(int64_t rows, const Optional& u, const Tensor& weight) {
#if defined(__APPLE__)  // whose library has matrix units
  constexpr int64_t kMaxWork = 1 << 21;
#else
  constexpr int64_t kMaxWork = 1 << 25;
#endif
  return (rows + 8) * (weight.numel() + (u ? u->numel() : 0)) < kMaxWork / (is_bf16(weight) ? 2 : 1);
}

// A contiguous tensor of at most three axes. This spares the dispatcher, which takes as long as a small kernel.
inline Tensor new_tensor(torch::headeronly::IntHeaderOnlyArrayRef shape, int32_t dtype = aoti_torch_dtype_float32()) {
  int64_t strides[] = {1, 1, 1};
  for (int64_t axis = int64_t(shape.size()) - 2; axis >= 0; --axis)
    strides[axis] = strides[axis + 1] * std::max<int64_t>(shape[axis + 1], 1);
  AtenTensorHandle handle = nullptr;
  const auto error =
      aoti_torch_empty_strided(shape.size(), shape.data(), strides, dtype, aoti_torch_device_type_cpu(), 0, &handle);
  STD_TORCH_CHECK(error == AOTI_TORCH_SUCCESS, "cannot allocate a tensor");
  return Tensor(handle);
}

// The values of a float32 tensor that `new_tensor` has made.
inline float* floats(const Tensor& t) { return static_cast<float*>(t.data_ptr()); }
inline float* floats(const Optional& t) { return t ? floats(*t) : nullptr; }

// A tensor for which `is_plain` holds, in float32.
inline Tensor widened(const Tensor& t) {
  if (!is_bf16(t)) return t;
  STD_TORCH_CHECK(t.dim() <= 3, "a tensor has too many dimensions");
  const Tensor wide = new_tensor(t.sizes());
  const auto* from = static_cast<const uint16_t*>(t.data_ptr());
  std::transform(from, from + t.numel(), floats(wide), [](uint32_t bits) { return std::bit_cast<float>(bits << 16); });
  return wide;
}

inline Optional widened(const Optional& t) { return t ? Optional(widened(*t)) : std::nullopt; }

// Returns what `call` does, or nothing if one of its checks fails.
template <class Call>
auto if_valid(const Call& call) -> decltype(call()) {
  try {
    return call();
  } catch (const std::exception&) {
    return {};
  }
}

}  // namespace fastvqa
