// Makes an image's keys from its values and attends to them, while both are in the cache.
//
// A unit that none of the image's questions reads gets no key. So the product runs along the rows of both operands as
// they lie in memory, where any rows of the weight can make a tile and nothing is packed.
#pragma once

#include "attention.h"

namespace fastvqa {
namespace {

constexpr int kKeyRegions = 3, kKeyUnits = kTileVectors * 2, kKeyTile = kKeyRegions * kKeyUnits;
constexpr int64_t kRegionsAtOnce = 36;  // whose values stay in the second-level cache
constexpr int64_t kKeyDepth = 2048 / kKeyUnits;  // words of a tile's weights that stay in the first

// sums[kKeyRegions, kKeyUnits] += lane by lane, x's rows times the weight's, over the words from `start` to `stop`
template <bool Pairs>
OPAQUE void key_tile(Matrix x, const char* const* weight, int64_t start, int64_t stop, Vec* sums) {
  typedef float Unaligned __attribute__((vector_size(sizeof(Vec)), aligned(2), may_alias));
  Vec sum[kKeyTile];
#pragma GCC unroll 32
  for (int i = 0; i < kKeyTile; ++i) sum[i] = sums[i];
  for (int64_t d = start; d < stop; d += W) {
    Vec value[kKeyRegions];
#pragma GCC unroll 4
    for (int k = 0; k < kKeyRegions; ++k) value[k] = *reinterpret_cast<const Vec*>(x[k] + d);
#pragma GCC unroll 8
    for (int h = 0; h < kKeyUnits; ++h) {
      const Vec w = *reinterpret_cast<const Unaligned*>(weight[h] + 4 * d);
#pragma GCC unroll 4
      for (int k = 0; k < kKeyRegions; ++k) {
        Vec& total = sum[k * kKeyUnits + h];
        total = Pairs ? add_pairs((Bits)value[k], (Bits)w, total) : total + value[k] * w;
      }
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < kKeyTile; ++i) sums[i] = sum[i];
}

// The keys of up to kRegionsAtOnce regions, for up to kKeyUnits units. x is `values` as words.
template <bool Pairs>
INLINE void make_keys(const Projection& p, Matrix values, Matrix x, const int64_t* unit, int units, Buffer keys,
                      int64_t hidden) {
  const int64_t width = values.columns, words = width / (Pairs ? 2 : 1) / W * W, done = words * (Pairs ? 2 : 1);
  const char* weight[kKeyUnits];
  for (int h = 0; h < kKeyUnits; ++h)
    weight[h] = static_cast<const char*>(p.weight.from(unit[smaller(h, units - 1)] * width).data);
  Vec sums[kRegionsAtOnce * kKeyUnits];
  __builtin_memset(sums, 0, round_up(x.rows, kKeyRegions) * kKeyUnits * sizeof(Vec));
  for (int64_t d = 0; d < words; d += kKeyDepth)
    for (int64_t k = 0; k < x.rows; k += kKeyRegions)
      key_tile<Pairs>({x[k], kKeyRegions, words, x.stride}, weight, d, smaller(d + kKeyDepth, words),
                      sums + k * kKeyUnits);
  for (int h = 0; h < units; ++h) {
    for_lanes(width - done, LANES(int64_t d, int n) {
      const Vec w = load(p.weight, unit[h] * width + done + d, n);
      for (int64_t k = 0; k < x.rows; ++k) sums[k * kKeyUnits + h] += load(values[k] + done + d) * w;
    });
    const float bias = p.bias ? p.bias[unit[h]] : 0;
    for (int64_t k = 0; k < x.rows; ++k) {
      const float key = fold(sums[k * kKeyUnits + h], [](auto a, auto b) { return a + b; }) + bias;
      store(keys, k * hidden + unit[h], splat(key), 1);
    }
  }
}

template <bool Pairs>
void project_images(const Attention& a, const Projection& p, int64_t begin, int64_t end) {
  const int64_t room = round_up(a.regions, kKeyRegions);
  const Scratch logits(a.regions), unit_scratch(2 * a.hidden);
  const MatrixScratch value_scratch(room, a.width), word_scratch(Pairs ? room : 0, a.width);
  int64_t* const unit = reinterpret_cast<int64_t*>(static_cast<float*>(unit_scratch));
  for (int64_t image = begin; image < end; ++image) {
    int64_t units = 0;
    for (int64_t h = 0; h < a.hidden; ++h) {
      bool is_read = false;
      for (int64_t j = a.first[image]; j < a.first[image + 1]; ++j) is_read |= p.active[a.question[j] * a.hidden + h];
      unit[units] = h;
      units += is_read;
    }
    const Matrix values = read_values(a, image, value_scratch), x = Products<Pairs>::along(values, word_scratch);
    __builtin_memset(x[x.rows], 0, (round_up(x.rows, kKeyRegions) - x.rows) * x.stride * sizeof(float));
    const Buffer keys = a.keys.from(image * a.regions * a.hidden);
    __builtin_memset(keys.data, 0, a.regions * a.hidden * (keys.bf16 ? 2 : 4));
    for (int64_t k = 0; k < x.rows; k += kRegionsAtOnce) {
      const auto some = [&](Matrix m) { return Matrix{m[k], smaller(kRegionsAtOnce, m.rows - k), m.columns, m.stride}; };
      for (int64_t i = 0; i < units; i += kKeyUnits)
        make_keys<Pairs>(p, some(values), some(x), unit + i, smaller(kKeyUnits, units - i), keys.from(k * a.hidden),
                         a.hidden);
    }
    attend_image(a, image, values, logits);
  }
}

void project_and_attend(const Attention& a, const Projection& p, int64_t begin, int64_t end) {
  (p.weight.bf16 ? project_images<true> : project_images<false>)(a, p, begin, end);
}

}  // namespace
}  // namespace fastvqa
