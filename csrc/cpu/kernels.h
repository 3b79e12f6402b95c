// What the bindings hand to the row kernels. Every pointer here has been checked.
#pragma once

#include <cstdint>

namespace fastvqa {

constexpr int64_t kNoLabel = -100;
constexpr float kMostMargin = 3.1416f;  // π, rounded up
enum Kind : int64_t { kSoftmax, kBinary, kArc, kCos };
// What 32 bits of a product's operand hold: one float32, two bfloat16 or four bytes. Bytes are summed in int32, by
// plain instructions, by x86's VNNI or by ARM's sdot.
enum Word : int64_t { kFloat, kPair, kBytes, kVnniBytes, kSdotBytes };
enum Activation : int64_t { kIdentity, kGelu, kGeluTanh, kQuickGelu };

// Contiguous float32 or bfloat16 values. `data` is null for an absent tensor.
struct Buffer {
  void* data;
  bool bf16;

  __attribute__((always_inline)) Buffer from(int64_t at) const {
    return {data ? static_cast<char*>(data) + at * (bf16 ? 2 : 4) : nullptr, bf16};
  }
};

struct Labels {
  const int64_t* target;  // [B, K]
  const float* score;     // [B, K]; null means 1
  int64_t width;          // K
  float smoothing;
  float* nll;  // [B, K], written: each label's loss before its score
  const float* class_weight = nullptr;  // [C]; for the binary loss, the weight of a positive
  float z_loss = 0;
};

// A `fixed` number stands in where its pointer is null.
struct Margins {
  const float* table;    // [G, C]
  const int64_t* group;  // [B]
  const float* target;   // [B, K]
  float fixed, fixed_target, blend, noise_std, scale;
  uint64_t seed;
  bool learns_scale;
  bool* degrees;  // set where a margin is above π
};

struct HeadLoss {
  Buffer product;   // some rows of [B, C·centers], `stride` apart
  Buffer gradient;  // written unless absent: each row's loss differentiated by the product, which it may overwrite
  int64_t stride, classes, centers, first_row;
  const int64_t* rows;  // each row's number in the batch; null means that they follow from `first_row` on
  Kind kind;
  bool weighted_mean;
  Labels labels;
  const float* probabilities;  // [B, C], unless null: a linear loss's target, in the place of the labels
  const float* bias;           // [C]
  float softcap;
  Margins margins;
  Buffer x, weight;  // the factors of a bfloat16 product of cosines, [rows, M] and [C·centers, M]; otherwise absent
  int64_t width;     // M
  float *losses, *counts, *partials;  // written; see RowResults in cross_entropy/rows.py
};

// The product x·weightᵀ + bias, to be made a tile at a time. Its columns are the weight's rows.
struct TiledHead {
  const float* x;     // [B, M]
  Buffer weight;      // [columns, M], or [M, columns] if `transposed`
  const float* bias;  // [columns]
  int64_t rows, width, columns, tile;  // `tile` is the number of columns in one
  bool transposed;
  bool unit;   // whether the weight's rows are first brought to length 1
  bool pairs;  // whether to multiply in bfloat16
};

// The classes of each row that are not among its labels. cross_entropy/unlabelled.py says what is summed over them.
struct Unlabelled {
  TiledHead head;
  Kind kind;
  int64_t centers, first_class, all_classes, noise_rows;
  const int64_t* target;  // [B, K], counted over all classes
  int64_t labels;         // K
  const float* class_weight;  // [all_classes]
  bool sums_logits;
  float softcap;
  Margins margins;
  int64_t kept_tiles;
  Buffer kept;       // [kept_tiles, B, tile]: each class's term of the total, differentiated by the product
  float* kept_tops;  // [kept_tiles, B]: the top that those terms are relative to
};

struct RowSums {
  float *top, *total, *logit_sum, *by_scale;  // [B]
};

struct TileGradients {
  const float *top, *d_total, *d_logit_sum;  // [B]
  float* d_x;                                // [B, M rounded up to whole panels], accumulated
  Buffer d_weight;                           // laid out as the weight is
  float* d_bias;
};

struct MarginLogits {
  Buffer cosine, margin;
  int64_t classes, margin_row_stride;
  bool margin_per_class;
  const int64_t* target;
  int64_t width;
  Kind kind;
  float scale;
  Buffer upstream;  // absent in the forward pass
  int64_t upstream_row_stride;
  Buffer out;  // the logits, or the gradient of the cosine
  float* d_margin;
  bool* degrees;  // set where a margin is above π
};

struct UnitRows {
  Buffer x;
  int64_t width;
  Buffer upstream;  // absent in the forward pass
  Buffer out;
};

constexpr int64_t kBlockColumns = 64;  // of the right operand that layer.h keeps in the first-level cache

struct Layer {
  const float* x;  // [rows, width]
  int64_t rows, width, classes;
  Buffer weight;  // [classes, width], or [width, classes] if `transposed`
  bool transposed;
  bool pairs;  // whether to multiply in bfloat16
};

// out = x·weightᵀ + bias
struct LayerForward {
  Layer layer;
  const float* bias;  // [classes], or null
  float* out;         // [rows, stride]
  int64_t stride;
  float* inverse_norms;  // [classes], written. If it is not null, the weight's rows count as of length 1.
};

// Each result that is null is left out.
struct LayerBackward {
  Layer layer;
  const float* gradient;  // [rows, stride], of `out`
  int64_t stride;
  const float* factors;                  // [rows], by which to multiply it; null means 1
  const float *cosines, *inverse_norms;  // what the forward pass wrote, if it normalised the weight
  float* d_x;                            // [rows, width]
  Buffer d_weight;                       // laid out as the weight is
  float* d_bias;
};

// total += the sum of the parts [count, size]
struct Parts {
  const float* parts;
  int64_t count, size;
  float* total;
};

// Each row's k largest probabilities and their classes, both [rows, k].
struct Top {
  int64_t k;
  float* probability;
  int64_t* index;
};

struct SoftmaxSum {
  Buffer logits;
  const float* bias;
  int64_t classes;
  float share;
  bool add;
  float* out;  // which may be the logits themselves
  Top top;     // of `out`, if k is not 0
};

// Turns rows of logits into their gradient, for the result share·softmax(logits).
struct SoftmaxGradient {
  float* logits;
  const float* upstream;
  int64_t classes;
  float share;
};

struct Chi2 {
  const float* points;  // [rows, N]
  const bool* mask;
  const double* radius;  // [rows]; null to use `fixed_radius`
  double fixed_radius;
  int64_t n;
  bool project;
  float *weights, *value;  // `value` and `gain` may be null
  double* gain;
};

// A matrix of features as they are stored. It stands for x·scale + shift, unless those are null.
struct Features {
  Buffer x;   // with `half`, float16 in the place of bfloat16
  bool half;
  int64_t stride;
  const float *scale, *shift;  // [columns]
};

// out = left · right, or with `add` out += that. Each matrix is contiguous, or its transpose is.
struct SparseProduct {
  const float* left;  // [rows, depth]
  Features right;     // [depth, columns]; if transposed, plain float32
  float* out;         // [rows, columns]
  bool left_transposed, right_transposed, out_transposed, add;
  int64_t rows, depth, columns, row_blocks, column_blocks;
};

struct Attention {
  Buffer keys;           // [U, K, H] before the ReLU
  Features values;       // [U·K, D]
  const float* query;    // [B, H]
  const int64_t* count;  // [U] real regions
  const int64_t *first, *question;  // image u's questions are question[first[u] .. first[u + 1])
  int64_t regions, hidden, width;
  float dropout;
  uint64_t seed;
  float* weights;  // [B, K]
  Buffer pooled;   // [B, D]: the result, or its gradient in the backward pass
  Buffer d_keys;
  float* d_query;
};

// The linear layer that makes the keys from the values.
struct Projection {
  Buffer weight;       // [H, D]
  const float* bias;   // [H]
  const bool* active;  // [B, H]: the units that each question reads
};

struct Dropped {
  Buffer x, out;  // [rows, width]
  int64_t width;
  float dropout;
  uint64_t seed;
};

struct BiasHead {
  Buffer logits;         // [B, C]: the product, or in the backward pass its gradient, which is written
  const float* bias;     // [C]
  const bool* possible;  // [G, C]
  const int64_t* group;  // [B]
  Labels labels;         // whose `nll` is [B, K] of working memory
  int64_t classes;
  float temperature, ruled_out;
  float *probability, *tempered;  // [B, C]
  float *losses, *margins;        // [B] and [B, K]; in the backward pass their gradients, each of which may be null
};

struct GruCells {
  const int64_t* edges;  // [n, 3]: parent node, word, child node
  int64_t count, hidden;
  const float *from_word, *from_state;  // [words, 3H], [nodes, 3H]
  float* state;                         // [nodes, H]
  float *d_from_word, *d_from_state, *d_state;  // null in the forward pass
};

// Every level of the tree, with the hidden products between them.
struct GruLevels {
  const int64_t* starts;  // [count + 1, 2]: where each level's edges and parents start
  int64_t count;
  const float *weight, *bias;  // [3H, H] and [3H]
  float* from_state;           // written in the forward pass
};

struct Adamax {
  float *parameter, *average, *peak;
  const float* gradient;
  float gradient_factor, step_size, beta1, beta2, epsilon;
};

// The fused optimiser's flat buffers, as adamax/state.py describes them. Each pass fills in what it reads.
struct Blocks {
  int64_t blocks, width, tensors, normalised_blocks, working_blocks;
  float *master, *mean, *second;  // [blocks, width]
  const Buffer* gradient;         // [blocks]: each block of it
  Buffer working;
  const int64_t* owner;  // [blocks]
  const float* factors;  // [6, tensors] for the update, and [blocks] for the scaling
  float* sums;           // written: G·G and G·V [2, blocks] by the dots, and V·V [blocks] by the update
  bool adamw;
  float beta1, beta2, rest1, rest2, epsilon;  // rest = 1 − beta
};

constexpr int kRotated = 64;  // channels that one Hadamard matrix mixes; a row is padded with zeros to whole groups

__attribute__((always_inline)) inline int64_t row_words(Word word, int64_t inputs) {
  return (inputs + kRotated - 1) / kRotated * kRotated / (word == kFloat ? 1 : word == kPair ? 2 : 4);
}

// A linear layer's weight, as frozen.h lays it out.
struct FrozenWeight {
  Word word;
  int64_t inputs, outputs;
  float* panels;  // [panels, words, panel]
  float* steps;   // [panels · panel]: what 1 stands for in each output's bytes
  float* starts;  // [panels · panel]: the word that each output's sum starts from
};

struct FrozenLinear {
  FrozenWeight weight;
  Buffer x;  // [rows, inputs]
  const float *gain, *shift;  // [inputs], of a layer norm that comes first; null without one
  float epsilon;
  const float* bias;  // [outputs]
  Activation activation;
  const float* residual;  // [rows, outputs], or null
  Buffer out;
  int64_t rows, row_blocks, column_blocks;
};

struct SelfAttention {
  Buffer qkv, out;  // [N, T, 3, heads, width] and [N, T, heads, width]
  int64_t tokens, heads, width;
  bool pairs;  // multiply in bfloat16
};

// scoring/reference.py defines what the next three compute.
struct Mixture {
  const float *first, *second;  // [B, C]
  int64_t classes;
  float weight, second_temperature, temperature;
  float* out;  // [B, C]
};

struct Statistics {
  const float* logits;     // [B, C]
  const int64_t* without;  // [B]: a class to leave out of each row, unless null
  int64_t classes;
  float temperature;
  float *top, *log_total, *mean, *variance;  // [B]
};

struct RowMax {
  const float* logits;  // [B, C]
  int64_t classes;
  float* value;    // [B]
  int64_t* index;  // [B]
};

// One build of the kernels. Each works on the range [begin, end) of its rows, or of the axis named.
struct Kernels {
  const char* name;
  int64_t panel;
  void (*head_loss)(const HeadLoss&, int64_t, int64_t);
  void (*margin_logits)(const MarginLogits&, int64_t, int64_t);
  void (*unit_rows)(const UnitRows&, int64_t, int64_t);
  void (*layer_forward)(const LayerForward&, int64_t, int64_t, int64_t, int64_t);    // rows, then classes
  void (*layer_backward)(const LayerBackward&, int64_t, int64_t, int64_t, int64_t);  // classes, then inputs
  void (*add_parts)(const Parts&, int64_t, int64_t);                                 // elements
  void (*softmax_sum)(const SoftmaxSum&, int64_t, int64_t);
  void (*softmax_gradient)(const SoftmaxGradient&, int64_t, int64_t);
  void (*chi2)(const Chi2&, int64_t, int64_t);
  void (*attend)(const Attention&, int64_t, int64_t);           // images
  void (*attend_backward)(const Attention&, int64_t, int64_t);  // images
  void (*project_and_attend)(const Attention&, const Projection&, int64_t, int64_t);  // images
  void (*sparse_product)(const SparseProduct&, int64_t, int64_t);                     // blocks
  void (*dropout)(const Dropped&, int64_t, int64_t);
  void (*bias_head)(const BiasHead&, int64_t, int64_t);
  void (*bias_head_backward)(const BiasHead&, int64_t, int64_t);
  void (*gru_cells)(const GruCells&, int64_t, int64_t);         // hidden units
  void (*gru_levels)(const GruCells&, const GruLevels&);
  void (*adamax)(const Adamax&, int64_t, int64_t);              // elements
  void (*block_dots)(const Blocks&, int64_t, int64_t);
  void (*update_blocks)(const Blocks&, int64_t, int64_t);
  void (*scale_blocks)(const Blocks&, int64_t, int64_t);
  // These work on one of `parts` shares of the tiles.
  void (*sum_tiles)(const Unlabelled&, const RowSums&, int64_t part, int64_t parts);
  void (*tile_gradients)(const Unlabelled&, const TileGradients&, int64_t part, int64_t parts);
  void (*pack_weight)(const FrozenWeight&, const float* weight, int64_t, int64_t);  // panels
  void (*frozen_linear)(const FrozenLinear&, int64_t, int64_t);                     // blocks
  void (*self_attention)(const SelfAttention&, int64_t, int64_t);                   // the sequences' heads
  void (*mixed_log_softmax)(const Mixture&, int64_t, int64_t);
  void (*softmax_statistics)(const Statistics&, int64_t, int64_t);
  void (*row_max)(const RowMax&, int64_t, int64_t);
};

// A build that this processor runs, and the products that it may use there.
struct Level {
  const Kernels* kernels;
  Word bytes = kBytes;
  bool pairs = true;  // only the avx512 build needs an instruction for them; the others spell it out
};

constexpr int kMaxLevels = 3;

// Writes this processor's levels, the widest first, and returns their number.
int find_levels(Level* found);

// The widest level, or the one that FASTVQA_SIMD names.
const Level& level();

}  // namespace fastvqa
