// Checks a linear layer's tensors, and shares the products of layer.h among the threads.
// The shares follow from the sizes and the number of threads, so no sum depends on their timing.
#pragma once

#include <sys/mman.h>

#include <memory>

#include "binding.h"

namespace fastvqa {

// Working memory that starts on a cache line, and is not initialised.
class Floats {
 public:
  explicit Floats(int64_t size) : storage_(size ? new float[size + 16] : nullptr) {
#if defined(MADV_HUGEPAGE)  // as in _core/memory.py, which says why
    constexpr uintptr_t kHugeFrom = 32 << 20, kPage = 2 << 20;
    if (size * sizeof(float) < kHugeFrom) return;
    const uintptr_t first = reinterpret_cast<uintptr_t>(storage_.get()), start = (first + kPage - 1) / kPage * kPage;
    madvise(reinterpret_cast<void*>(start), (first + size * sizeof(float) - start) / kPage * kPage, MADV_HUGEPAGE);
#endif
  }
  operator float*() const { return storage_.get() + -reinterpret_cast<uintptr_t>(storage_.get()) % 64 / sizeof(float); }

 private:
  std::unique_ptr<float[]> storage_;
};

// Whether the last two axes are laid out as their transpose would be, and the tensor has no gaps.
inline bool is_transposed(const Tensor& t) {
  const int64_t axes = t.dim();
  if (axes < 2 || axes > 3 || t.is_contiguous()) return false;
  const auto sizes = t.sizes(), strides = t.strides();
  const int64_t rows = sizes[axes - 2], columns = sizes[axes - 1];
  const bool members_follow = axes == 2 || sizes[0] == 1 || strides[0] == rows * columns;
  return members_follow && strides[axes - 2] == 1 && strides[axes - 1] == rows;
}

// As `buffer`, for matrices that may also be transposed.
inline Buffer matrices(const Tensor& t, const char* name, Shape shape) {
  STD_TORCH_CHECK(t.is_contiguous() || is_transposed(t), name, " or its transpose must be contiguous");
  check_shape(t, name, shape);
  return {t.data_ptr(), holds_bf16(t, name)};
}

// The layer of a weight [classes, width], or with `by_input` [width, classes]. It has no rows yet.
inline Layer layer_of(const Tensor& weight, const char* name, int64_t width, bool by_input, bool pairs) {
  if (pairs) check_multiplies_bf16();
  const int64_t classes = extent(weight, name, by_input);
  STD_TORCH_CHECK(classes > 0, name, " must not be empty");
  const Buffer values = by_input ? matrices(weight, name, {width, classes}) : matrices(weight, name, {classes, width});
  return {nullptr, 0, width, classes, values, is_transposed(weight) != by_input, pairs};
}

// Where a weight's gradient goes, which must be laid out as the weight is.
inline Buffer gradient_of(const Tensor& weight, const Optional& gradient, const char* name) {
  if (!gradient) return {};
  const Buffer values = weight.dim() == 3 ? matrices(*gradient, name, {weight.size(0), weight.size(1), weight.size(2)})
                                          : matrices(*gradient, name, {weight.size(0), weight.size(1)});
  STD_TORCH_CHECK(is_transposed(*gradient) == is_transposed(weight), name, " must be laid out as its weight is");
  return values;
}

// How many threads repay their start on a product of this layer.
inline int64_t count_threads(const Layer& a) {
  constexpr int64_t kWorkPerThread = 1 << 19;  // multiply-adds; reading the weight costs about as much as 4 rows
  const int64_t most = (a.rows + 4) * a.width * a.classes / kWorkPerThread;
  return most < 2 ? 1 : std::min<int64_t>(most, torch::stable::get_num_threads());
}

// Where a part begins, when `size` is cut evenly at multiples of `unit`.
inline int64_t cut(int64_t size, int64_t unit, int64_t part, int64_t parts) {
  return std::min(size, (size + unit - 1) / unit * part / parts * unit);
}

template <class Body>
void for_each_part(int64_t parts, const Body& body) {
  if (parts == 1) return body(0);
  torch::stable::parallel_for(0, parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) body(part);
  });
}

inline void forward(const LayerForward& a) {
  constexpr int64_t kMaxRows = 516;  // at a time, so that their sums stay in the second-level cache
  const Layer& layer = a.layer;
  const int64_t threads = count_threads(layer);
  const int64_t class_parts = std::clamp<int64_t>(layer.classes / (2 * kBlockColumns), 1, threads);
  const int64_t row_parts = std::clamp<int64_t>(layer.rows / 6, 1, threads / class_parts);
  const int64_t row_blocks = row_parts * (layer.rows / (row_parts * kMaxRows) + 1);
  for_each_part(class_parts * row_parts, [&](int64_t part) {
    const int64_t across = part % class_parts;
    for (int64_t block = part / class_parts; block < row_blocks; block += row_parts)
      kernels().layer_forward(a, cut(layer.rows, 2, block, row_blocks), cut(layer.rows, 2, block + 1, row_blocks),
                              cut(layer.classes, 16, across, class_parts),
                              cut(layer.classes, 16, across + 1, class_parts));
  });
}

// Parts that share the classes each need a gradient of x of their own, so the inputs are shared too where they are
// many.
inline void backward(const LayerBackward& a) {
  const Layer& layer = a.layer;
  const int64_t threads = count_threads(layer), size = layer.rows * layer.width;
  const int64_t class_parts = std::clamp<int64_t>(layer.classes / (4 * kBlockColumns), 1, threads);
  const int64_t input_parts = std::clamp<int64_t>(layer.width / kBlockColumns, 1, threads / class_parts);
  const Floats other_sums(a.d_x ? (class_parts - 1) * size : 0);
  for_each_part(class_parts * input_parts, [&](int64_t part) {
    const int64_t down = part % class_parts, across = part / class_parts;
    LayerBackward own = a;
    if (a.d_x && down > 0) own.d_x = other_sums + (down - 1) * size;
    kernels().layer_backward(
        own, cut(layer.classes, 16, down, class_parts), cut(layer.classes, 16, down + 1, class_parts),
        cut(layer.width, kBlockColumns, across, input_parts), cut(layer.width, kBlockColumns, across + 1, input_parts));
  });
  if (a.d_x && class_parts > 1)
    run(kernels().add_parts, Parts{other_sums, class_parts - 1, size, a.d_x}, size, class_parts);
}

}  // namespace fastvqa
