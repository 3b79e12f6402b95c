// A matrix product that skips the zeros of its left operand, of which a ReLU or dropout leaves many.
//
// Each row of that operand becomes a list of its other entries. Each entry scales one row of a panel of the right
// operand, which lies in the first-level cache, into sums that stay in registers.
#pragma once

#include "features.h"
#include "products.h"

namespace fastvqa {
namespace {

constexpr int kSparseVectors = 8, kSparsePanel = kSparseVectors * W;
constexpr int64_t kPanelDepth = W == 16 ? 64 : 96;   // rows of a panel that stay in the first-level cache
constexpr int64_t kListedDepth = 16 * kPanelDepth;  // columns of the left operand that are listed at once

struct __attribute__((may_alias)) Entry {
  uint32_t at;  // where its row starts in the panel
  float value;
};

// Lists the rows of a block of the left operand, one after another. `ends` counts from `entries`.
uint32_t list_rows(Matrix block, Entry* entries, uint32_t count, uint32_t* ends) {
  for (int64_t r = 0; r < block.rows; ++r) {
    const float* row = block[r];
#pragma GCC unroll 4
    for (uint32_t k = 0; k < block.columns; ++k) {
      uint32_t bits;
      __builtin_memcpy(&bits, row + k, sizeof bits);
      entries[count] = {k * kSparsePanel, row[k]};
      count += bits << 1 != 0;
    }
    ends[r] = count;
  }
  return count;
}

// sums[rows, kSparsePanel] = the listed rows · panel, or with `add` sums += that
OPAQUE void multiply_listed(const Entry* entries, const uint32_t* ends, int64_t rows, const float* panel, float* sums,
                            bool add, Lookahead ahead) {
  const Entry* entry = entries + ends[-1];
  for (int64_t r = 0; r < rows; ++r) {
    ahead.step();
    Vec sum[kSparseVectors], *const out = reinterpret_cast<Vec*>(sums + r * kSparsePanel);
#pragma GCC unroll 16
    for (int j = 0; j < kSparseVectors; ++j) sum[j] = add ? out[j] : Vec{};
    for (const Entry* end = entries + ends[r]; entry < end; ++entry) {
      const Vec* row = reinterpret_cast<const Vec*>(panel + entry->at);
      asm("" : "+r"(row));  // an address with an index would cost each load another micro-operation
#pragma GCC unroll 16
      for (int j = 0; j < kSparseVectors; ++j) sum[j] += entry->value * row[j];
    }
#pragma GCC unroll 16
    for (int j = 0; j < kSparseVectors; ++j) out[j] = sum[j];
  }
}

// One thread's work on some rows of the result.
class SparseRows {
 public:
  SparseRows(const SparseProduct& a, int64_t first_row, int64_t rows)
      : a_(a),
        first_row_(first_row),
        rows_(rows),
        entries_(2 * rows * smaller(a.depth, kListedDepth)),
        ends_(1 + rows * (kListedDepth / kPanelDepth)),
        panel_(kPanelDepth * kSparsePanel),
        sums_(rows * kSparsePanel) {}

  void run(int64_t first_column, int64_t last_column) {
    for (int64_t start = 0; start < a_.depth; start += kListedDepth) {
      const int64_t stop = smaller(start + kListedDepth, a_.depth);
      list(start, stop);
      for (int64_t c = first_column; c < last_column; c += kSparsePanel) {
        const int64_t columns = smaller(kSparsePanel, last_column - c);
        Vec spoilt[kSparseVectors] = {};
        for (int64_t k = start; k < stop; k += kPanelDepth) {
          pack(k, smaller(kPanelDepth, stop - k), c, columns, spoilt);
          const Lookahead next = k + kPanelDepth < stop ? of_panel(k + kPanelDepth, c) : of_panel(start, c + columns);
          multiply_listed(entries(), ends(k - start), rows_, panel_, sums_, k > start, next);
        }
        write(c, columns, spoilt, a_.add || start > 0);
      }
    }
  }

 private:
  static constexpr int64_t kTurned = 16;  // rows that are transposed at once: a cache line of each column

  Entry* entries() const { return reinterpret_cast<Entry*>(static_cast<float*>(entries_)); }
  uint32_t* ends(int64_t k) const {
    return reinterpret_cast<uint32_t*>(static_cast<float*>(ends_)) + 1 + k / kPanelDepth * rows_;
  }

  void list(int64_t start, int64_t stop) {
    float* const left = const_cast<float*>(a_.left);
    uint32_t count = ends(0)[-1] = 0;
    for (int64_t k = start; k < stop; k += kPanelDepth)
      for (int64_t r = 0; r < rows_; r += kTurned) {
        const int64_t rows = smaller(kTurned, rows_ - r), depth = smaller(kPanelDepth, stop - k), row = first_row_ + r;
        Matrix block = {panel_, rows, depth, kPanelDepth};
        if (a_.left_transposed)
          transpose({left + k * a_.rows + row, depth, rows, a_.rows}, block.data, block.stride);
        else
          block = {left + row * a_.depth + k, rows, depth, a_.depth};
        count = list_rows(block, entries(), count, ends(k - start) + r);
      }
  }

  Lookahead of_panel(int64_t k, int64_t c) const {
    if (c >= a_.columns) return {};
    const int64_t depth = smaller(kPanelDepth, a_.depth - k), columns = smaller(kSparsePanel, a_.columns - c);
    const int64_t size = a_.right.x.bf16 ? 2 : 4, stride = a_.right.stride * size;
    const char* data = static_cast<const char*>(a_.right.x.data);
    if (a_.right_transposed) return {data + c * stride + k * size, columns, depth * size, stride};
    return {data + k * stride + c * size, depth, columns * size, stride};
  }

  // A column that is not finite makes `spoilt` NaN, as it would any sum in which it met a zero.
  void pack(int64_t k, int64_t depth, int64_t c, int64_t columns, Vec (&spoilt)[kSparseVectors]) {
    const Features right = a_.right;
    float* const panel = panel_;
    if (columns < kSparsePanel) __builtin_memset(panel, 0, depth * kSparsePanel * sizeof(float));
    if (a_.right_transposed)
      transpose({static_cast<float*>(right.x.data) + c * right.stride + k, columns, depth, right.stride}, panel,
                kSparsePanel);
    else
      for (int64_t i = 0; i < depth; ++i) read_features(right, k + i, c, columns, panel + i * kSparsePanel);
    Vec found[kSparseVectors] = {};
    for (int64_t i = 0; i < depth; ++i)
      for (int j = 0; j < kSparseVectors; ++j) found[j] += 0.f * load(panel + i * kSparsePanel + j * W);
    for (int j = 0; j < kSparseVectors; ++j) spoilt[j] += found[j];
  }

  void write(int64_t first_column, int64_t columns, const Vec (&spoilt)[kSparseVectors], bool add) {
    const Matrix sums = {sums_, rows_, columns, kSparsePanel};
    const auto put = LANES(float* to, Vec x, int n) { store(to, add ? load(to, n) + x : x, n); };
    if (!a_.out_transposed) {
      for (int64_t r = 0; r < rows_; ++r) {
        float* const out = a_.out + (first_row_ + r) * a_.columns + first_column;
        for_lanes(columns, LANES(int64_t c, int n) { put(out + c, load(sums[r] + c) + spoilt[c / W], n); });
      }
      return;
    }
    for (int64_t r = 0; r < rows_; r += kPanelDepth) {
      const Matrix turned = {panel_, columns, smaller(kPanelDepth, rows_ - r), kPanelDepth};
      transpose({sums[r], turned.columns, columns, sums.stride}, turned.data, turned.stride);
      for (int64_t c = 0; c < columns; ++c) {
        float *const out = a_.out + (first_column + c) * a_.rows + first_row_ + r, extra = spoilt[c / W][c % W];
        for_lanes(turned.columns, LANES(int64_t i, int n) { put(out + i, load(turned[c] + i, n) + extra, n); });
      }
    }
  }

  const SparseProduct a_;
  const int64_t first_row_, rows_;
  const Scratch entries_, ends_, panel_, sums_;
};

// Each sum is taken in the same order however the result is cut into blocks.
void sparse_product(const SparseProduct& a, int64_t begin, int64_t end) {
  const int64_t panels = (a.columns + kSparsePanel - 1) / kSparsePanel;
  for (int64_t block = begin; block < end; ++block) {
    const int64_t down = block / a.column_blocks, across = block % a.column_blocks;
    const auto row = [&](int64_t i) { return a.rows * i / a.row_blocks; };
    const auto column = [&](int64_t i) { return smaller(panels * i / a.column_blocks * kSparsePanel, a.columns); };
    SparseRows(a, row(down), row(down + 1) - row(down)).run(column(across), column(across + 1));
  }
}

}  // namespace
}  // namespace fastvqa
