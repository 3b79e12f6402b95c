// UpDn's attention: ReLU, product, dropout, logit, masked softmax and weighted sum.
// An image's questions are served together, while its keys and values are in the cache.
#pragma once

#include "dropout.h"
#include "features.h"
#include "products.h"
#include "softmax.h"

namespace fastvqa {
namespace {

INLINE Vec relu(Vec x) { return x < 0.f ? Vec{} : x; }

// The values of an image's real regions.
Matrix read_values(const Attention& a, int64_t image, const MatrixScratch& scratch) {
  const Matrix values = scratch.view(a.count[image], a.width);
  for (int64_t k = 0; k < values.rows; ++k) read_features(a.values, image * a.regions + k, 0, a.width, values[k]);
  return values;
}

INLINE void attend_image(const Attention a, int64_t image, Matrix values, float* logits) {
  constexpr int kTogether = 4;  // sums that do not wait for each other
  for (int64_t j = a.first[image]; j < a.first[image + 1]; ++j) {
    const int64_t b = a.question[j];
    const float* query = a.query + b * a.hidden;
    float* weights = a.weights + b * a.regions;
    for (int64_t k = 0; k < values.rows; ++k) {
      const Dropout dropout(a.dropout, a.seed, b * a.regions + k);
      Vec sum{};
      for_lanes(a.hidden, LANES(int64_t h, int n) {
        sum += relu(load(a.keys, (image * a.regions + k) * a.hidden + h, n)) * dropout(h) * load(query + h, n);
      });
      logits[k] = lane_sum(sum);
    }
    emit_softmax(logits, values.rows, 1, false, weights);
    for (int64_t k = values.rows; k < a.regions; ++k) weights[k] = 0;

    const auto pool = [&]<int N>(int64_t d, int n) __attribute__((always_inline)) {
      Vec sum[N] = {};
      for (int64_t k = 0; k < values.rows; ++k)
        for (int i = 0; i < N; ++i) sum[i] += weights[k] * load(values[k] + d + i * W);
      for (int i = 0; i < N; ++i) store(a.pooled, b * a.width + d + i * W, sum[i], n);
    };
    int64_t d = 0;
    for (; d + kTogether * W <= a.width; d += kTogether * W) pool.template operator()<kTogether>(d, W);
    for_lanes(a.width - d, LANES(int64_t i, int n) { pool.template operator()<1>(d + i, n); });
  }
}

void attend(const Attention& a, int64_t begin, int64_t end) {
  const Scratch logits(a.regions);
  const MatrixScratch values(a.regions, a.width);
  for (int64_t image = begin; image < end; ++image) attend_image(a, image, read_values(a, image, values), logits);
}

// Of two rows that have zeros up to a whole vector.
INLINE float dot(const float* left, const float* right, int64_t size) {
  Vec sum[4] = {};
  int64_t d = 0;
  for (; d + 4 * W <= size; d += 4 * W)
    for (int i = 0; i < 4; ++i) sum[i] += load(left + d + i * W) * load(right + d + i * W);
  for (; d < size; d += W) sum[0] += load(left + d) * load(right + d);
  return lane_sum(sum[0] + sum[1] + sum[2] + sum[3]);
}

void attend_backward(const Attention& arguments, int64_t begin, int64_t end) {
  const Attention a = arguments;
  const int64_t stride = round_up(a.hidden, W);
  Scratch d_weights(a.regions), d_keys_scratch(a.regions * stride), upstream(a.width);
  const MatrixScratch value_scratch(a.regions, a.width);
  float* const d_keys = d_keys_scratch;
  for (int64_t image = begin; image < end; ++image) {
    const int64_t count = a.count[image], base = image * a.regions;
    const Matrix values = read_values(a, image, value_scratch);
    __builtin_memset(d_keys, 0, a.regions * stride * sizeof(float));
    for (int64_t j = a.first[image]; j < a.first[image + 1]; ++j) {
      const int64_t b = a.question[j];
      const float *query = a.query + b * a.hidden, *weights = a.weights + b * a.regions;
      float* d_query = a.d_query + b * a.hidden;
      for_lanes(a.width, LANES(int64_t d, int n) { store(upstream + d, load(a.pooled, b * a.width + d, n)); });
      float expected = 0;
      for (int64_t k = 0; k < count; ++k) {
        d_weights[k] = dot(upstream, values[k], a.width);
        expected += weights[k] * d_weights[k];
      }
      __builtin_memset(d_query, 0, a.hidden * sizeof(float));
      for (int64_t k = 0; k < count; ++k) {
        const Dropout dropout(a.dropout, a.seed, b * a.regions + k);
        const float d_logit = weights[k] * (d_weights[k] - expected);
        for_lanes(a.hidden, LANES(int64_t h, int n) {
          const Vec key = load(a.keys, (base + k) * a.hidden + h, n);
          const Vec through = key > 0.f ? d_logit * dropout(h) : Vec{};
          add_to(d_query + h, through * key, n);
          add_to(d_keys + k * stride + h, through * load(query + h, n));
        });
      }
    }
    for (int64_t k = 0; k < a.regions; ++k)
      for_lanes(a.hidden, LANES(int64_t h, int n) {
        store(a.d_keys, (base + k) * a.hidden + h, load(d_keys + k * stride + h), n);
      });
  }
}

}  // namespace
}  // namespace fastvqa
