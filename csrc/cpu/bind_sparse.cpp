// Binding of the product that skips zeros, and the choice of when it pays.
#include "binding.h"

namespace fastvqa {
namespace {

constexpr int64_t kMostRows = 512;  // of a block, whose sums stay in the second-level cache

// The time of the whole product, where that of a dense one at the library's rate is 1. The first term is for the
// entries, the second for listing them in each block of columns, and the third for packing in each block of rows.
double relative_time(const SparseProduct& a, double density) {
  return 1.2 * density + 0.06 + 32. * a.column_blocks / a.columns + 12. * a.row_blocks / a.rows + 12. / a.depth;
}

// Cuts the result so that every thread has as many blocks.
void choose_blocks(SparseProduct& a) {
  const int64_t threads = torch::stable::get_num_threads(), fewest = (a.rows + kMostRows - 1) / kMostRows;
  SparseProduct trial = a;
  a.row_blocks = fewest, a.column_blocks = threads;
  for (int64_t down = 1; down <= threads; ++down) {
    trial.row_blocks = (fewest + down - 1) / down * down, trial.column_blocks = threads / down;
    if (threads % down == 0 && trial.row_blocks <= a.rows && relative_time(trial, 0) < relative_time(a, 0)) a = trial;
  }
}

// From runs of neighbours that are spread over all the values.
double density(const float* values, int64_t size) {
  constexpr int64_t kRun = 16, kRuns = 61;
  if (size < kRun) return 1;
  int64_t found = 0;
  for (int64_t run = 0; run < kRuns; ++run)
    for (int64_t i = 0, at = (size - kRun) * run / (kRuns - 1); i < kRun; ++i) found += values[at + i] != 0;
  return double(found) / (kRun * kRuns);
}

void multiply(const SparseProduct& a) {
  run(kernels().sparse_product, a, a.row_blocks * a.column_blocks, a.rows * a.depth);
}

// out = left · right, if skipping the zeros of either is expected to take less than `limit` of a dense product's time.
// Returns whether it was. A transposed operand is given as it lies in memory.
bool sparse_product(Tensor left, bool left_transposed, Tensor right, bool right_transposed, Tensor out, double limit) {
  const int64_t rows = extent(out, "out", 0), columns = extent(out, "out", 1);
  const int64_t depth = extent(left, "left", !left_transposed);
  const auto operand = [](const Tensor& t, const char* name, int64_t down, int64_t across, bool transposed) {
    if (transposed) std::swap(down, across);
    return Features{{pointer<float>(t, name, {down, across}), false}, false, across, nullptr, nullptr};
  };
  const Features a = operand(left, "left", rows, depth, left_transposed);
  const Features b = operand(right, "right", depth, columns, right_transposed);
  float* result = pointer<float>(out, "out", {rows, columns});
  if (!rows || !columns || !depth) return false;
  SparseProduct ways[] = {
      {static_cast<float*>(a.x.data), b, result, left_transposed, right_transposed, false, false, rows, depth, columns},
      {static_cast<float*>(b.x.data), a, result, !right_transposed, !left_transposed, true, false, columns, depth, rows}};
  const SparseProduct* best = nullptr;
  for (SparseProduct& way : ways) {
    choose_blocks(way);
    if (relative_time(way, 0) >= limit) continue;
    if (const double time = relative_time(way, density(way.left, way.rows * depth)); time < limit)
      best = &way, limit = time;
  }
  if (best) multiply(*best);
  return best;
}

// d_weight [H, D] += d_keysᵀ · (values·scale + shift), for d_keys [N, H] and values [N, D]
void add_key_gradient(Tensor d_keys, Tensor values, Optional scale, Optional shift, Tensor d_weight) {
  const int64_t depth = extent(d_keys, "d_keys", 0), hidden = extent(d_keys, "d_keys", 1);
  const int64_t width = extent(values, "values", 1);
  SparseProduct a{pointer<float>(d_keys, "d_keys", {depth, hidden}),
                  features(values, "values", {depth, width}, scale, shift),
                  pointer<float>(d_weight, "d_weight", {hidden, width}),
                  true, false, false, true, hidden, depth, width};
  if (!hidden || !width || !depth) return;
  choose_blocks(a);
  multiply(a);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastvqa_cpu, m) {
  m.def(
      "sparse_product(Tensor left, bool left_transposed, Tensor right, bool right_transposed, Tensor(a!) out, "
      "float limit) -> bool");
  m.def("add_key_gradient(Tensor d_keys, Tensor values, Tensor? scale, Tensor? shift, Tensor(a!) d_weight) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CPU, m) {
  m.impl("sparse_product", TORCH_BOX(&sparse_product));
  m.impl("add_key_gradient", TORCH_BOX(&add_key_gradient));
}

}  // namespace fastvqa
