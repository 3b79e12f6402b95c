// Bindings of the attention over regions, and of dropout.
#include <numeric>
#include <vector>

#include "bind_small_rows.h"

namespace fastvqa {
namespace {

float checked_dropout(double dropout) {
  STD_TORCH_CHECK(dropout >= 0 && float(dropout) < 1, "dropout must be at least 0 and below 1");
  return dropout;
}

// The forward pass writes `weights` and `pooled`. Given `weight`, it first makes the keys.
// The backward pass, which d_keys and d_query ask for, reads the weights and takes the upstream gradient in `pooled`.
// It serves as many images as d_keys holds, from `first_image` on, and writes only their questions' rows of d_query.
void attend(Tensor keys, Tensor values, Optional scale, Optional shift, Tensor query, Tensor count, Tensor image,
            double dropout, int64_t seed, Tensor weights, Tensor pooled, Optional weight, Optional bias,
            Optional active, Optional d_keys, Optional d_query, int64_t first_image) {
  const int64_t images = extent(keys, "keys", 0), regions = extent(keys, "keys", 1), hidden = extent(keys, "keys", 2);
  const int64_t rows = extent(query, "query", 0), width = extent(values, "values", 2);
  const int64_t served = d_keys ? extent(*d_keys, "d_keys", 0) : images;
  STD_TORCH_CHECK(hidden > 0 && width > 0, "keys and values must have a width");
  STD_TORCH_CHECK(d_keys.has_value() == d_query.has_value(), "d_keys and d_query come together");
  STD_TORCH_CHECK(weight.has_value() == active.has_value(), "weight and active come together");
  STD_TORCH_CHECK(first_image >= 0 && first_image <= images - served, "first_image is out of range");

  const int64_t* of = indices(image, "image", {rows}, 0, images);
  std::vector<int64_t> first(images + 1), question(rows);
  for (int64_t b = 0; b < rows; ++b) ++first[of[b] + 1];
  std::partial_sum(first.begin(), first.end(), first.begin());
  std::vector<int64_t> next = first;
  for (int64_t b = 0; b < rows; ++b) question[next[of[b]]++] = b;

  Attention a{buffer(keys, "keys", {images, regions, hidden}).from(first_image * regions * hidden),
              features(values, "values", {images, regions, width}, scale, shift),
              pointer<float>(query, "query", {rows, hidden}),
              indices(count, "count", {images}, 1, regions + 1) + first_image,
              first.data() + first_image,
              question.data(),
              regions,
              hidden,
              width,
              checked_dropout(dropout),
              uint64_t(seed),
              pointer<float>(weights, "weights", {rows, regions}),
              buffer(pooled, "pooled", {rows, width}),
              buffer(d_keys, "d_keys", {served, regions, hidden}),
              pointer<float>(d_query, "d_query", {rows, hidden})};
  a.values.x = a.values.x.from(first_image * regions * width);
  const int64_t cost = regions * (hidden + width);
  if (!weight) return run(d_keys ? kernels().attend_backward : kernels().attend, a, served, cost);
  const Projection projection{buffer(weight, "weight", {hidden, width}), pointer<float>(bias, "bias", {hidden}),
                              pointer<bool>(active, "active", {rows, hidden})};
  if (projection.weight.bf16) check_multiplies_bf16();
  parallel(served, cost, [&](int64_t begin, int64_t end) { kernels().project_and_attend(a, projection, begin, end); });
}

void dropout(Tensor x, double dropout, int64_t seed, Tensor out) {
  const int64_t rows = extent(x, "x", 0), width = extent(x, "x", 1);
  const Dropped a{buffer(x, "x", {rows, width}), buffer(out, "out", {rows, width}), width, checked_dropout(dropout),
                  uint64_t(seed)};
  run(kernels().dropout, a, rows, width);
}

Optional small_dropout(Tensor x, double dropout, int64_t seed) {
  return if_valid([&]() -> Optional {
    const auto rows = small_rows(x);
    if (!rows) return {};
    const Tensor out = new_rows(x, {rows->width});
    const Dropped a{{floats(x), false}, {floats(out), false}, rows->width, checked_dropout(dropout), uint64_t(seed)};
    run(kernels().dropout, a, rows->count, rows->width);
    return out;
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastvqa_cpu, m) {
  m.def(
      "attend(Tensor(a!) keys, Tensor values, Tensor? scale, Tensor? shift, Tensor query, Tensor count, Tensor image, "
      "float dropout, int seed, Tensor(b!) weights, Tensor(c!) pooled, Tensor? weight=None, Tensor? bias=None, "
      "Tensor? active=None, Tensor(d!)? d_keys=None, Tensor(e!)? d_query=None, int first_image=0) -> ()");
  m.def("dropout(Tensor x, float dropout, int seed, Tensor(a!) out) -> ()");
  m.def("small_dropout(Tensor x, float dropout, int seed) -> Tensor?");
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CompositeExplicitAutograd, m) {
  m.impl("small_dropout", TORCH_BOX(&small_dropout));
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CPU, m) {
  m.impl("attend", TORCH_BOX(&attend));
  m.impl("dropout", TORCH_BOX(&dropout));
}

}  // namespace fastvqa
