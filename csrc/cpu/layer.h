// A linear layer's three products, on a weight as it is stored: class by class or transposed, in float32 or bfloat16.
//
// Each block of the weight is laid out in the first-level cache just before its use, so no pass packs or normalises the
// whole weight. That is what a batch of tens or hundreds of rows would otherwise spend its time on.
#pragma once

#include "few_rows.h"
#include "products.h"

namespace fastvqa {
namespace {

static_assert(kBlockColumns % kPanel == 0);
constexpr int64_t kBlockWords = 96;             // the depth of a block, which then fills half of the first-level cache
constexpr int64_t kMaxCachedBytes = 384 << 10;  // of an operand that should stay in the second-level cache

// out = start + left · right, for up to kBlockColumns columns. Only `right` has room for a whole last vector.
template <Word word>
void block_product(Strided left, Matrix right, const float* start, int64_t start_stride, Matrix out, Lookahead* ahead) {
  const int64_t depth = right.rows;
  int64_t c = 0;
  const auto in_steps_of = [&]<int Vectors>() {
    for (; c + Vectors * W <= out.columns; c += Vectors * W)
      multiply<word, kTileRows, Vectors>(out.rows, left, right.data + c, right.stride, depth, start + c, start_stride,
                                         out.data + c, out.stride, ahead);
  };
  in_steps_of.template operator()<kTileVectors>();
  in_steps_of.template operator()<2>();
  in_steps_of.template operator()<1>();

  constexpr int64_t kRows = 8 * kTileRows;
  const float zeros[W] = {};
  const int rest = out.columns - c;
  for (int64_t first = 0; rest && first < out.rows; first += kRows) {
    Vec sums[kRows];
    const int64_t rows = smaller(kRows, out.rows - first);
    multiply<word, kTileRows, 1>(rows, {left.data + first * left.row, left.row, left.depth}, right.data + c,
                                 right.stride, depth, zeros, 0, reinterpret_cast<float*>(sums), W);
    for (int64_t r = first; r < first + rows; ++r)
      store(out[r] + c, sums[r - first] + load(start + r * start_stride + c, rest), rest);
  }
}

// A matrix as it is stored, or its transpose.
struct Stored {
  Buffer values;
  int64_t stride;
  bool transposed;

  INLINE Buffer at(int64_t row, int64_t column) const {
    return values.from(transposed ? column * stride + row : row * stride + column);
  }

  void read(int64_t row, int64_t column, Matrix block) const {
    if (transposed) transpose(at(row, column), stride, block.columns, block.rows, {block.data}, block.stride);
    else copy_rows(at(row, column), stride, block.rows, block.columns, {block.data}, block.stride);
  }

  // A block to read from: in place if so few rows will multiply it that a copy would not repay, and else in `copy`.
  Matrix operand(int64_t row, int64_t column, Matrix copy, int64_t left_rows) const {
    const bool is_compact = stride <= kBlockColumns;
    if ((left_rows <= kTileRows || is_compact) && !transposed && !values.bf16 && copy.columns % W == 0)
      return {static_cast<float*>(at(row, column).data), copy.rows, copy.columns, stride};
    read(row, column, copy);
    return copy;
  }

  void write(int64_t row, int64_t column, Matrix block) const {
    if (transposed) transpose({block.data}, block.stride, block.rows, block.columns, at(row, column), stride);
    else copy_rows({block.data}, block.stride, block.rows, block.columns, at(row, column), stride);
  }

  // The memory of a block, to be fetched over so many steps of a product.
  Lookahead lookahead(int64_t row, int64_t column, int64_t rows, int64_t columns, int64_t steps) const {
    if (rows <= 0 || columns <= 0) return {};
    const int64_t size = values.bf16 ? 2 : 4, runs = transposed ? columns : rows, run = transposed ? rows : columns;
    const auto* first = static_cast<const char*>(at(row, column).data);
    if (steps == 0) return {};  // a product of so few rows waits for the memory either way
    const int64_t per_step = runs * run * size / steps + 64;
    if (run == stride) return {first, 1, runs * run * size, 0, 0, per_step};
    return {first, runs, run * size, stride * size, 0, per_step};
  }
};

// Values that are laid out as the layer's weight is, as [classes, width].
INLINE Stored by_class(const Layer& a, Buffer values) {
  return {values, a.transposed ? a.classes : a.width, a.transposed};
}

INLINE int64_t count_blocks(int64_t size, int64_t block) { return (size + block - 1) / block; }

// The length of the fewest even slices of `size`, as a positive multiple of `unit` that is at most `longest`.
INLINE int64_t even_slice(int64_t size, int64_t longest, int64_t unit) {
  return size ? round_up(count_blocks(size, count_blocks(size, longest)), unit) : unit;
}

// How many steps `block_product` takes over these rows.
INLINE int64_t count_steps(int64_t rows) { return rows / kTileRows * (kBlockColumns / kPanel); }

// The block as a right operand. In bfloat16 that is written to `words`, which may be the block's own memory.
// Values that were stored in bfloat16 are `exact`, and need no rounding.
template <bool Pairs>
INLINE Matrix right_operand(Matrix block, float* words, bool exact) {
  if (!Pairs) return block;
  const Matrix out = {words, Products<Pairs>::words(block.rows), block.columns, kBlockColumns};
  for (int64_t k = 0; k < out.rows; ++k)
    if (exact && 2 * k + 1 < block.rows)
      for (int64_t c = 0; c < block.columns; c += W)
        store(out[k] + c, (Vec)((Bits)load(block[2 * k] + c) >> 16 | (Bits)load(block[2 * k + 1] + c)));
    else
      for (int64_t c = 0; c < block.columns; c += W) store(out[k] + c, Products<Pairs>::down(block, k, c, W));
  return out;
}

INLINE void add_squares(Matrix block, float* squares) {
  for (int64_t c = 0; c < block.columns; c += W) {
    Vec sum[4] = {};  // apart, so that no addition waits for the last
    for (int64_t k = 0; k < block.rows; k += 4)
      for (int i = 0; i < 4; ++i)
        if (k + i < block.rows) sum[i] += load(block[k + i] + c) * load(block[k + i] + c);
    add_to(squares + c, (sum[0] + sum[1]) + (sum[2] + sum[3]));
  }
}

// Divides each column by its class's norm, or by 1 for a vector of zeros. It overwrites `squares` with the norms'
// inverses, and copies those to `inverse_norms` unless that is null.
void divide_by_norms(Matrix out, float* squares, float* inverse_norms) {
  for (int64_t c = 0; c < out.columns; c += W) {
    const Vec norm = sqrt(load(squares + c));
    store(squares + c, norm == 0.f ? splat(1) : 1.f / norm);
  }
  for (int64_t r = 0; r < out.rows; ++r)
    for_lanes(out.columns, LANES(int64_t c, int n) { store(out[r] + c, load(out[r] + c, n) * load(squares + c), n); });
  if (inverse_norms) __builtin_memcpy(inverse_norms, squares, out.columns * sizeof(float));
}

template <bool Pairs>
void forward_part(const LayerForward& a, int64_t first_row, int64_t rows, int64_t begin, int64_t end) {
  using P = Products<Pairs>;
  constexpr int64_t kInputs = kBlockWords * (Pairs ? 2 : 1), kMaxTogether = 4 * kBlockColumns;
  const Layer& layer = a.layer;
  const Stored weight = {layer.weight, layer.transposed ? layer.classes : layer.width, !layer.transposed};
  const MatrixScratch x_words(Pairs ? rows : 0, P::words(layer.width));
  const Strided x =
      P::left({const_cast<float*>(layer.x) + first_row * layer.width, rows, layer.width, layer.width}, x_words);
  const int64_t slice = even_slice(layer.width, kInputs, 2 * W);
  // Where all of x does not stay in the cache, several blocks of classes take their turns at one slice of it.
  const int64_t together = rows * P::words(layer.width) * 4 > kMaxCachedBytes ? kMaxTogether : kBlockColumns;
  alignas(64) float values[kInputs * kBlockColumns];

  for (int64_t first = begin; first < end; first += together) {
    const int64_t classes = smaller(together, end - first);
    const Matrix out = {a.out + first_row * a.stride + first, rows, classes, a.stride};
    // A single block fetches the next one meanwhile. Several would not fit the cache twice, so each fetches a slice.
    const int64_t steps = count_steps(rows) * count_blocks(layer.width, slice);
    Lookahead ahead =
        weight.lookahead(0, first + together, layer.width, smaller(together, end - first - together), steps);
    float squares[kMaxTogether] = {}, bias[kMaxTogether] = {};
    if (a.bias) __builtin_memcpy(bias, a.bias + first, classes * sizeof(float));
    for (int64_t k = 0; k == 0 || k < layer.width; k += slice)
      for (int64_t c = 0; c < classes; c += kBlockColumns) {
        const Matrix copy = {values, smaller(slice, layer.width - k), smaller(kBlockColumns, classes - c),
                             kBlockColumns};
        const Matrix block = weight.operand(k, first + c, copy, rows);
        if (together > kBlockColumns)
          ahead = weight.lookahead(k + slice, first + c, smaller(slice, layer.width - k - slice), copy.columns,
                                   count_steps(rows));
        if (a.inverse_norms) add_squares(block, squares + c);
        block_product<P::kWord>({x.data + P::words(k), x.row, 1},
                                right_operand<Pairs>(block, values, layer.weight.bf16), k ? out.data + c : bias + c,
                                k ? out.stride : 0, {out.data + c, rows, block.columns, out.stride}, &ahead);
      }
    if (a.inverse_norms) divide_by_norms(out, squares, first_row ? nullptr : a.inverse_norms + first);
  }
}

// These classes and inputs of values that are laid out as the layer's weight is.
INLINE Lines lines_of(const Layer& a, Buffer values, int64_t first_class, int64_t classes, int64_t first_input,
                      int64_t inputs) {
  const Stored stored = by_class(a, values);
  return {stored.at(first_class, first_input), a.transposed ? inputs : classes, a.transposed ? classes : inputs,
          stored.stride};
}

template <int Rows>
void forward_few(const LayerForward& a, int64_t first_row, int64_t begin, int64_t end) {
  const Layer& layer = a.layer;
  const Matrix x = {const_cast<float*>(layer.x) + first_row * layer.width, Rows, layer.width, layer.width};
  const Matrix out = {a.out + first_row * a.stride + begin, Rows, end - begin, a.stride};
  const Lines weight = lines_of(layer, layer.weight, begin, out.columns, 0, layer.width);
  const Scratch squares(a.inverse_norms ? out.columns : 0);
  if (layer.transposed) combine_lines<Rows>(x, weight, out);
  else dot_lines<Rows>(x, weight, out, a.inverse_norms ? static_cast<float*>(squares) : nullptr);
  for (int r = 0; a.bias && r < Rows; ++r)
    for_lanes(out.columns, LANES(int64_t c, int n) { add_to(out[r] + c, load(a.bias + begin + c, n), n); });
  if (a.inverse_norms) divide_by_norms(out, squares, first_row ? nullptr : a.inverse_norms + begin);
}

void layer_forward(const LayerForward& a, int64_t first_row, int64_t last_row, int64_t begin, int64_t end) {
  [[maybe_unused]] const FlushDenormals flush{};
  const int64_t rows = last_row - first_row;
  if (rows == 0) return;
  if (rows <= kFewRows && !(a.layer.transposed && a.inverse_norms))
    return with_rows(rows, [&]<int Rows>() { forward_few<Rows>(a, first_row, begin, end); });
  (a.layer.pairs ? forward_part<true> : forward_part<false>)(a, first_row, rows, begin, end);
}

// Reads the gradient of some classes' products, from that of the layer's results. Where the weight is normalised,
// `radial` gets each class's gradient along its own direction, which the normalisation takes away.
INLINE void read_gradient(const LayerBackward& a, int64_t first, Matrix gradient, float* d_bias, float* radial) {
  for (int64_t r = 0; r < gradient.rows; ++r) {
    const float* from = a.gradient + r * a.stride + first;
    const float* cosines = a.cosines ? a.cosines + r * a.stride + first : nullptr;
    const float factor = a.factors ? a.factors[r] : 1;
    for_lanes(gradient.columns, LANES(int64_t c, int n) {
      const Vec g = load(from + c, n) * factor;
      add_to(d_bias + c, g);
      if (cosines) add_to(radial + c, g * load(cosines + c, n));
      store(gradient[r] + c, cosines ? g * load(a.inverse_norms + first + c, n) : g);
    });
  }
}

template <bool Pairs>
void backward_part(const LayerBackward& a, int64_t begin, int64_t end, int64_t first_input, int64_t last_input) {
  using P = Products<Pairs>;
  constexpr int64_t kClasses = kBlockWords * (Pairs ? 2 : 1), kMaxRows = 128 * (Pairs ? 2 : 1);
  const Layer& layer = a.layer;
  const Stored weight = by_class(layer, layer.weight), d_weight = by_class(layer, a.d_weight);
  const Stored x = {{const_cast<float*>(layer.x)}, layer.width, false};
  const Stored gradients = {{const_cast<float*>(a.gradient)}, a.stride, false};
  const bool writes_in_place = !d_weight.transposed && !d_weight.values.bf16;
  const int64_t rows = layer.rows, slice = even_slice(rows, kMaxRows, 2);
  const MatrixScratch gradient_scratch(rows, kClasses), along(Pairs ? rows : 0, kClasses),
      down(Pairs ? rows : 0, kClasses);
  const Scratch weight_values(kClasses * kBlockColumns), operand(kMaxRows * kBlockColumns);
  const float zeros[kBlockColumns] = {};

  for (int64_t first = begin; first < end; first += kClasses) {
    const int64_t classes = smaller(kClasses, end - first), next_classes = smaller(kClasses, end - first - kClasses);
    const Matrix gradient = gradient_scratch.view(rows, classes);
    float d_bias[kClasses] = {}, radial[kClasses] = {};
    read_gradient(a, first, gradient, d_bias, radial);
    if (a.d_bias && first_input == 0) __builtin_memcpy(a.d_bias + first, d_bias, classes * sizeof(float));
    const Strided by_row = a.d_x ? P::left(gradient, along) : Strided{};
    const Strided by_column = a.d_weight.data ? P::left_transposed(gradient, down) : Strided{};
    const int64_t blocks = count_blocks(last_input - first_input, kBlockColumns);
    Lookahead next_weight = weight.lookahead(first + kClasses, first_input, next_classes, last_input - first_input,
                                             blocks * count_steps(rows));
    Lookahead next_gradient = gradients.lookahead(0, first + kClasses, rows, next_classes,
                                                  blocks * count_steps(classes) * count_blocks(rows, slice));

    for (int64_t k = first_input; k < last_input; k += kBlockColumns) {
      const Matrix block = {weight_values, classes, smaller(kBlockColumns, last_input - k), kBlockColumns};
      const Matrix weights = a.d_x || a.cosines ? weight.operand(first, k, block, rows) : block;
      if (a.d_x) {
        const Matrix d_x = {a.d_x + k, rows, block.columns, layer.width};
        block_product<P::kWord>(by_row, right_operand<Pairs>(weights, operand, layer.weight.bf16),
                                first > begin ? d_x.data : zeros, first > begin ? d_x.stride : 0, d_x, &next_weight);
      }
      if (!a.d_weight.data) continue;

      // With few rows, transposing the result would count. So a transposed weight takes the transposed product.
      if (!Pairs && d_weight.transposed && !d_weight.values.bf16 && !a.cosines && rows <= kMaxRows) {
        const Matrix x_block = x.operand(0, k, {operand, rows, block.columns, kBlockColumns}, classes);
        for (int64_t c = 0; c < classes; c += kBlockColumns) {
          const int64_t columns = smaller(kBlockColumns, classes - c);
          float* to = static_cast<float*>(d_weight.at(first + c, k).data);
          block_product<kFloat>({x_block.data, 1, x_block.stride}, {gradient.data + c, rows, columns, gradient.stride},
                                zeros, 0, {to, block.columns, columns, d_weight.stride}, &next_gradient);
        }
        continue;
      }

      // From here on, `block` holds the sums of the weight's gradient.
      for (int64_t c = 0; a.cosines && c < classes; ++c) {
        const float inverse = a.inverse_norms[first + c], factor = -radial[c] * inverse;
        for (int64_t j = 0; j < block.columns; j += W) store(block[c] + j, load(weights[c] + j) * inverse * factor);
      }
      const Matrix result = {static_cast<float*>(d_weight.at(first, k).data), classes, block.columns, d_weight.stride};
      for (int64_t r = 0; r == 0 || r < rows; r += slice) {
        const Matrix x_block =
            x.operand(r, k, {operand, smaller(slice, rows - r), block.columns, kBlockColumns}, classes);
        const bool has_sums = r > 0 || a.cosines, is_last = r + slice >= rows;
        block_product<P::kWord>({by_column.data + P::words(r) * by_column.depth, 1, by_column.depth},
                                right_operand<Pairs>(x_block, operand, false), has_sums ? block.data : zeros,
                                has_sums ? block.stride : 0, is_last && writes_in_place ? result : block,
                                &next_gradient);
      }
      if (!writes_in_place) d_weight.write(first, k, block);
    }
  }
}

template <int Rows>
void backward_few(const LayerBackward& a, int64_t begin, int64_t end, int64_t first_input, int64_t last_input) {
  const Layer& layer = a.layer;
  const int64_t classes = end - begin, inputs = last_input - first_input, stride = round_up(classes, W);
  const Scratch values(Rows * stride), d_bias(stride);
  const Matrix gradient = {values, Rows, classes, stride};
  __builtin_memset(d_bias, 0, stride * sizeof(float));
  read_gradient(a, begin, gradient, d_bias, nullptr);
  if (a.d_bias && first_input == 0) __builtin_memcpy(a.d_bias + begin, d_bias, classes * sizeof(float));
  if (a.d_x) {
    const Lines weight = lines_of(layer, layer.weight, begin, classes, first_input, inputs);
    const Matrix d_x = {a.d_x + first_input, Rows, inputs, layer.width};
    layer.transposed ? dot_lines<Rows>(gradient, weight, d_x, nullptr) : combine_lines<Rows>(gradient, weight, d_x);
  }
  if (a.d_weight.data) {
    const Lines d_weight = lines_of(layer, a.d_weight, begin, classes, first_input, inputs);
    const Matrix x = {const_cast<float*>(layer.x) + first_input, Rows, inputs, layer.width};
    layer.transposed ? fill_lines<Rows>(x, gradient, d_weight) : fill_lines<Rows>(gradient, x, d_weight);
  }
}

void layer_backward(const LayerBackward& a, int64_t begin, int64_t end, int64_t first_input, int64_t last_input) {
  [[maybe_unused]] const FlushDenormals flush{};
  if (a.layer.rows > 0 && a.layer.rows <= kFewRows && !a.cosines)
    return with_rows(a.layer.rows, [&]<int Rows>() { backward_few<Rows>(a, begin, end, first_input, last_input); });
  (a.layer.pairs ? backward_part<true> : backward_part<false>)(a, begin, end, first_input, last_input);
}

void add_parts(const Parts& a, int64_t begin, int64_t end) {
  for (int64_t part = 0; part < a.count; ++part)
    for_lanes(end - begin, LANES(int64_t i, int n) { add_to(a.total + begin + i, load(a.parts + part * a.size + begin + i, n), n); });
}

}  // namespace
}  // namespace fastvqa
