// Binding of the attention over regions.
#include <numeric>
#include <vector>

#include "binding.h"

namespace fastvqa {
namespace {

// The forward pass writes `weights` and `pooled`. The backward pass, which d_keys and d_query ask for,
// reads the weights and takes the upstream gradient in `pooled`.
void attend(Tensor keys, Tensor values, Tensor query, Tensor count, Tensor image, double dropout, int64_t seed,
            Tensor weights, Tensor pooled, Optional d_keys, Optional d_query) {
  const int64_t images = extent(keys, "keys", 0), regions = extent(keys, "keys", 1), hidden = extent(keys, "keys", 2);
  const int64_t rows = extent(query, "query", 0), width = extent(values, "values", 2);
  STD_TORCH_CHECK(dropout >= 0 && float(dropout) < 1, "dropout must be at least 0 and below 1");
  STD_TORCH_CHECK(hidden > 0 && width > 0, "keys and values must have a width");
  STD_TORCH_CHECK(d_keys.has_value() == d_query.has_value(), "d_keys and d_query come together");

  const int64_t* of = indices(image, "image", {rows}, 0, images);
  std::vector<int64_t> first(images + 1), question(rows);
  for (int64_t b = 0; b < rows; ++b) ++first[of[b] + 1];
  std::partial_sum(first.begin(), first.end(), first.begin());
  std::vector<int64_t> next = first;
  for (int64_t b = 0; b < rows; ++b) question[next[of[b]]++] = b;

  const Attention a{buffer(keys, "keys", {images, regions, hidden}),
                    buffer(values, "values", {images, regions, width}),
                    pointer<float>(query, "query", {rows, hidden}),
                    indices(count, "count", {images}, 1, regions + 1),
                    first.data(),
                    question.data(),
                    regions,
                    hidden,
                    width,
                    float(dropout),
                    uint64_t(seed),
                    pointer<float>(weights, "weights", {rows, regions}),
                    buffer(pooled, "pooled", {rows, width}),
                    buffer(d_keys, "d_keys", {images, regions, hidden}),
                    pointer<float>(d_query, "d_query", {rows, hidden})};
  run(d_keys ? kernels().attend_backward : kernels().attend, a, images, regions * (hidden + width));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastvqa_cpu, m) {
  m.def(
      "attend(Tensor keys, Tensor values, Tensor query, Tensor count, Tensor image, float dropout, int seed, "
      "Tensor(a!) weights, Tensor(b!) pooled, Tensor(c!)? d_keys, Tensor(d!)? d_query) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CPU, m) { m.impl("attend", TORCH_BOX(&attend)); }

}  // namespace fastvqa
