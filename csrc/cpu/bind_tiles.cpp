// Bindings of the kernels that work in tiles. The tiles are dealt out to parts, each with outputs of its own, so that
// no sum depends on the threads' timing.
#include "binding.h"

namespace fastvqa {
namespace {

void check(const TiledHead& head) {
  STD_TORCH_CHECK(head.tile > 0, "a tile must have a column");
  STD_TORCH_CHECK(!(head.unit && head.transposed), "a weight that is normalised must not be transposed");
  if (head.pairs) check_multiplies_bf16();
}

template <class Body>
void for_parts(int64_t parts, int64_t logits, const Body& body) {
  STD_TORCH_CHECK(parts > 0, "there must be a part");
  parallel(parts, logits, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) body(part);
  });
}

// Forward, this fills `sums` [parts, 4, B] and the kept tiles. Backward, `upstream` [3, B] holds the top and the
// gradients of the total and of the logits' sum, and it fills `d_weight` and adds to `d_x` and `d_bias`.
void unlabelled_tiles(Tensor x, Tensor weight, bool transposed, bool pairs, int64_t parts, Tensor kept,
                      Tensor kept_tops, Tensor target, int64_t kind, int64_t first_class, int64_t all_classes,
                      Optional bias, Optional class_weight, bool sums_logits, double softcap, int64_t centers,
                      Optional table, double fixed_margin, Optional group, int64_t seed, double noise_std,
                      int64_t noise_rows, double scale, bool learns_scale, Optional sums, Optional upstream,
                      Optional d_x, Optional d_weight, Optional d_bias) {
  const int64_t rows = extent(x, "x", 0), width = extent(x, "x", 1), columns = extent(weight, "weight", transposed);
  const int64_t kept_tiles = extent(kept, "kept", 0), tile = extent(kept, "kept", 2);
  const int64_t labels = extent(target, "target", 1);
  const bool angular = kind == kArc || kind == kCos;
  const Shape stored = {transposed ? width : columns, transposed ? columns : width};
  STD_TORCH_CHECK(centers > 0 && columns % centers == 0 && tile % centers == 0, "there must be whole classes");
  STD_TORCH_CHECK(angular ? !bias && !sums_logits : centers == 1, "an option does not suit this kind of loss");
  STD_TORCH_CHECK(first_class >= 0 && first_class + columns / centers <= all_classes, "the classes are out of range");
  STD_TORCH_CHECK(!(kept_tiles && sums_logits && softcap > 0), "a capped sum of logits needs its tiles made again");
  STD_TORCH_CHECK(noise_rows > 0 || rows == 0, "noise_rows must be positive");
  const Unlabelled a{
      .head = {pointer<float>(x, "x", {rows, width}), buffer(weight, "weight", stored),
               pointer<float>(bias, "bias", {columns}), rows, width, columns, tile, transposed, angular, pairs},
      .kind = checked_kind(kind, kSoftmax, kCos),
      .centers = centers,
      .first_class = first_class,
      .all_classes = all_classes,
      .noise_rows = noise_rows,
      .target = pointer<int64_t>(target, "target", {rows, labels}),
      .labels = labels,
      .class_weight = pointer<float>(class_weight, "class_weight", {all_classes}),
      .sums_logits = sums_logits,
      .softcap = float(softcap),
      .margins = class_margins(table, fixed_margin, group, seed, noise_std, scale, learns_scale, rows, all_classes),
      .kept_tiles = kept_tiles,
      .kept = buffer(kept, "kept", {kept_tiles, rows, tile}),
      .kept_tops = pointer<float>(kept_tops, "kept_tops", {kept_tiles, rows})};
  check(a.head);

  if (sums) {
    float* all = pointer<float>(sums, "sums", {parts, 4, rows});
    return for_parts(parts, rows * columns, [&](int64_t part) {
      float* out = all + part * 4 * rows;
      kernels().sum_tiles(a, {out, out + rows, out + 2 * rows, out + 3 * rows}, part, parts);
    });
  }
  STD_TORCH_CHECK(upstream, "either sums or upstream must be given");
  const float* top = pointer<float>(upstream, "upstream", {3, rows});
  const TileGradients all{top, top + rows, top + 2 * rows, pointer<float>(d_x, "d_x", {parts, rows, padded(width)}),
                          buffer(d_weight, "d_weight", stored), pointer<float>(d_bias, "d_bias", {columns})};
  for_parts(parts, rows * columns, [&](int64_t part) {
    TileGradients g = all;
    if (g.d_x) g.d_x += part * rows * padded(width);
    kernels().tile_gradients(a, g, part, parts);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastvqa_cpu, m) {
  m.def(
      "unlabelled_tiles(Tensor x, Tensor weight, bool transposed, bool pairs, int parts, Tensor(a!) kept, "
      "Tensor(b!) kept_tops, Tensor target, int kind, int first_class, int all_classes, Tensor? bias, "
      "Tensor? class_weight, bool sums_logits, float softcap, int centers, Tensor? table, float fixed_margin, "
      "Tensor? group, int seed, float noise_std, int noise_rows, float scale, bool learns_scale, Tensor(c!)? sums, "
      "Tensor? upstream, Tensor(d!)? d_x, Tensor(e!)? d_weight, Tensor(f!)? d_bias) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CPU, m) {
  m.impl("unlabelled_tiles", TORCH_BOX(&unlabelled_tiles));
}

}  // namespace fastvqa
