// Binding of the frozen linear layer and of self-attention.
#include "bind_small_rows.h"

namespace fastvqa {
namespace {

constexpr int64_t kMostRows = 208;  // of a block. Each block reads the whole weight, and should itself stay in the cache.
constexpr int64_t kMostByteInputs = 65536;  // a longer sum of bytes' products could pass 32 bits

Word word_for(int64_t bits) {
  STD_TORCH_CHECK(bits == 8 || bits == 16 || bits == 32, "bits must be 8, 16 or 32");
  if (bits == 16) check_multiplies_bf16();
  return bits == 8 ? level().bytes : bits == 16 ? kPair : kFloat;
}

int64_t packed_size(int64_t outputs, int64_t inputs, int64_t bits) {
  return padded(outputs) * (row_words(word_for(bits), inputs) + 2);
}

FrozenWeight frozen_weight(const Tensor& packed, int64_t outputs, int64_t inputs, int64_t bits) {
  STD_TORCH_CHECK(outputs > 0 && inputs > 0, "the weight must not be empty");
  STD_TORCH_CHECK(bits != 8 || inputs <= kMostByteInputs, "int8 takes at most ", kMostByteInputs, " inputs");
  float* steps = pointer<float>(packed, "packed", {packed_size(outputs, inputs, bits)});
  return {word_for(bits), inputs, outputs, steps + 2 * padded(outputs), steps, steps + padded(outputs)};
}

void pack_weight(Tensor weight, int64_t bits, Tensor packed) {
  const int64_t outputs = extent(weight, "weight", 0), inputs = extent(weight, "weight", 1);
  const FrozenWeight w = frozen_weight(packed, outputs, inputs, bits);
  const float* values = pointer<float>(weight, "weight", {outputs, inputs});
  parallel(padded(outputs) / kernels().panel, inputs * kernels().panel,
           [&](int64_t begin, int64_t end) { kernels().pack_weight(w, values, begin, end); });
}

// The layer on the rows of x, which are checked already, as `residual` and `out` are.
void run_layer(Buffer x, int64_t rows, int64_t inputs, int64_t outputs, const Tensor& packed, int64_t bits,
               const Tensor& bias, const Optional& norm, double epsilon, int64_t activation, const float* residual,
               Buffer out) {
  STD_TORCH_CHECK(activation >= kIdentity && activation <= kQuickGelu, "activation is out of range");
  // With too few rows for every thread to have a block, the threads share each block's columns.
  const int64_t row_blocks = (rows + kMostRows - 1) / kMostRows, threads = torch::stable::get_num_threads();
  const int64_t column_blocks = row_blocks % threads ? std::min(threads, padded(outputs) / kernels().panel) : 1;
  const float* gain = pointer<float>(norm, "norm", {2, inputs});
  const FrozenLinear a{frozen_weight(packed, outputs, inputs, bits),
                       x,
                       gain,
                       gain ? gain + inputs : nullptr,
                       float(epsilon),
                       pointer<float>(bias, "bias", {outputs}),
                       Activation(activation),
                       residual,
                       out,
                       rows,
                       row_blocks,
                       column_blocks};
  run(kernels().frozen_linear, a, row_blocks * column_blocks, inputs * outputs / column_blocks);
}

void frozen_linear(Tensor x, Tensor packed, int64_t bits, Tensor bias, Optional norm, double epsilon, int64_t activation,
                   Optional residual, Tensor out) {
  const int64_t rows = extent(x, "x", 0), inputs = extent(x, "x", 1), outputs = extent(out, "out", 1);
  run_layer(buffer(x, "x", {rows, inputs}), rows, inputs, outputs, packed, bits, bias, norm, epsilon, activation,
            pointer<float>(residual, "residual", {rows, outputs}), buffer(out, "out", {rows, outputs}));
}

void self_attention(Tensor qkv, bool pairs, Tensor out) {
  const int64_t sequences = extent(out, "out", 0), tokens = extent(out, "out", 1);
  const int64_t heads = extent(out, "out", 2), width = extent(out, "out", 3);
  const SelfAttention a{buffer(qkv, "qkv", {sequences, tokens, 3, heads, width}),
                        buffer(out, "out", {sequences, tokens, heads, width}), tokens, heads, width, pairs};
  if (pairs) check_multiplies_bf16();
  if (out.numel() > 0) run(kernels().self_attention, a, sequences * heads, tokens * width);
}

// For a layer in float32 that has so many `inputs`.
Optional small_frozen_linear(Tensor x, Optional residual, int64_t inputs, Tensor packed, Tensor bias, Optional norm,
                             double epsilon, int64_t activation) {
  return if_valid([&]() -> Optional {
    const auto rows = small_rows(x);
    const int64_t outputs = bias.numel();
    if (!rows || rows->width != inputs) return {};
    if (residual && !(is_dense_float(*residual) && has_rows_of(*residual, x, {outputs}))) return {};
    const Tensor out = new_rows(x, {outputs});
    run_layer({floats(x), false}, rows->count, inputs, outputs, packed, 32, bias, norm, epsilon, activation,
              floats(residual), {floats(out), false});
    return out;
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastvqa_cpu, m) {
  m.def("packed_size(int outputs, int inputs, int bits) -> int");
  m.def("pack_weight(Tensor weight, int bits, Tensor(a!) packed) -> ()");
  m.def(
      "frozen_linear(Tensor x, Tensor packed, int bits, Tensor bias, Tensor? norm, float epsilon, int activation, "
      "Tensor? residual, Tensor(a!) out) -> ()");
  m.def("self_attention(Tensor qkv, bool pairs, Tensor(a!) out) -> ()");
  m.def(
      "small_frozen_linear(Tensor x, Tensor? residual, int inputs, Tensor packed, Tensor bias, Tensor? norm, "
      "float epsilon, int activation) -> Tensor?");
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CompositeExplicitAutograd, m) {
  m.impl("small_frozen_linear", TORCH_BOX(&small_frozen_linear));
  m.impl("packed_size", TORCH_BOX(&packed_size));
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CPU, m) {
  m.impl("pack_weight", TORCH_BOX(&pack_weight));
  m.impl("frozen_linear", TORCH_BOX(&frozen_linear));
  m.impl("self_attention", TORCH_BOX(&self_attention));
}

}  // namespace fastvqa
