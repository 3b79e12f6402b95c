// UpDn's attention: ReLU, product, dropout, logit, masked softmax and weighted sum.
// An image's questions are served together, while its keys and values are in the cache.
#pragma once

#include "softmax.h"

namespace fastvqa {
namespace {

// The dropout factors of one question and region: 0 or 1 / (1 − p).
class Dropout {
 public:
  Dropout(const Attention& a, int64_t question, int64_t region)
      : random_(a.seed, question * a.regions + region),
        threshold_(uint32_t(double(a.dropout) * 0x1p32)),
        kept_(1 / (1 - a.dropout)) {}

  INLINE Vec operator()(int64_t unit) const {
    return threshold_ == 0 ? splat(1) : random_.bits(unit) >= threshold_ ? splat(kept_) : Vec{};
  }

 private:
  RowRandom random_;
  uint32_t threshold_;
  float kept_;
};

INLINE Vec relu(Vec x) { return x < 0.f ? Vec{} : x; }

void attend(const Attention& arguments, int64_t begin, int64_t end) {
  const Attention a = arguments;
  Scratch logits(a.regions), pooled_scratch(a.width);
  float* const pooled = pooled_scratch;
  for (int64_t image = begin; image < end; ++image) {
    const int64_t count = a.count[image], base = image * a.regions;
    for (int64_t j = a.first[image]; j < a.first[image + 1]; ++j) {
      const int64_t b = a.question[j];
      const float* query = a.query + b * a.hidden;
      float* weights = a.weights + b * a.regions;
      for (int64_t k = 0; k < count; ++k) {
        const Dropout dropout(a, b, k);
        Vec sum{};
        for_lanes(a.hidden, LANES(int64_t h, int n) {
          sum += relu(load(a.keys, (base + k) * a.hidden + h, n)) * dropout(h) * load(query + h, n);
        });
        logits[k] = lane_sum(sum);
      }
      emit_softmax(logits, count, 1, false, weights);
      for (int64_t k = count; k < a.regions; ++k) weights[k] = 0;

      for (int64_t d = 0; d < a.width; d += W) store(pooled + d, Vec{});
      for (int64_t k = 0; k < count; ++k) {
        const float weight = weights[k];
        for_lanes(a.width, LANES(int64_t d, int n) {
          add_to(pooled + d, weight * load(a.values, (base + k) * a.width + d, n));
        });
      }
      for_lanes(a.width, LANES(int64_t d, int n) { store(a.pooled, b * a.width + d, load(pooled + d), n); });
    }
  }
}

void attend_backward(const Attention& arguments, int64_t begin, int64_t end) {
  const Attention a = arguments;
  const int64_t stride = round_up(a.hidden, W);
  Scratch d_weights(a.regions), d_keys_scratch(a.regions * stride);
  float* const d_keys = d_keys_scratch;
  for (int64_t image = begin; image < end; ++image) {
    const int64_t count = a.count[image], base = image * a.regions;
    __builtin_memset(d_keys, 0, a.regions * stride * sizeof(float));
    for (int64_t j = a.first[image]; j < a.first[image + 1]; ++j) {
      const int64_t b = a.question[j];
      const float *query = a.query + b * a.hidden, *weights = a.weights + b * a.regions;
      float* d_query = a.d_query + b * a.hidden;
      float expected = 0;
      for (int64_t k = 0; k < count; ++k) {
        Vec sum{};
        for_lanes(a.width, LANES(int64_t d, int n) {
          sum += load(a.pooled, b * a.width + d, n) * load(a.values, (base + k) * a.width + d, n);
        });
        d_weights[k] = lane_sum(sum);
        expected += weights[k] * d_weights[k];
      }
      __builtin_memset(d_query, 0, a.hidden * sizeof(float));
      for (int64_t k = 0; k < count; ++k) {
        const Dropout dropout(a, b, k);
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
