// Matrix products on operands that are in the cache.
//
// An operand is made of 32-bit words, each of which holds neighbours along the axis that is summed over.
#pragma once

#include "simd.h"
#include "vex_dpbusd.h"

#if defined(__aarch64__)
// Older Clangs cannot be told to assemble sdot for one function alone, so `add_bytes` spells out its encoding. This
// gives it the number of each register.
asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
    ".set .Lnumber_v\\n, \\n\n"
    ".endr");
#endif

namespace fastvqa {
namespace {

// A register tile is kTileRows × kPanel. AVX-512 and NEON have 32 vector registers, the others 16.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = 2;
#endif
constexpr int kTileRows = 6, kPanel = kTileVectors * W;
constexpr int64_t kDepth = kPanel > 16 ? 132 : 264;  // words of a panel that stay in the first-level cache

// Tiny probabilities times a tiny upstream gradient are denormal numbers, on which some processors are very slow.
class FlushDenormals {
#if defined(__SSE2__)
 public:
  FlushDenormals() { _mm_setcsr(before_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(before_); }

 private:
  const unsigned before_ = _mm_getcsr();
#endif
};

INLINE void copy(Buffer from, Buffer to, int64_t size) {
  for_lanes(size, LANES(int64_t i, int n) { store(to, i, load(from, i, n), n); });
}

struct Strided {
  const float* data;
  int64_t row, depth;
};

// Rows of memory that are wanted next. A product asks for a few lines at a time, so that they arrive while it works.
struct Lookahead {
  const char* row = nullptr;
  int64_t rows = 0, row_bytes = 0, stride = 0, done = 0;
  int64_t bytes_per_step = 24 * 64;  // about as many lines as a core can wait for at once

  INLINE void step() {
    for (int64_t left = bytes_per_step; rows > 0 && left > 0;) {
      for (; done < row_bytes && left > 0; done += 64, left -= 64) __builtin_prefetch(row + done, 0, 2);
      if (done >= row_bytes && --rows) row += stride, done = 0;
    }
  }
};

INLINE Vec add_pairs(Bits a, Bits b, Vec sum) {
#if defined(__AVX512F__)  // in assembly, so that one build serves processors with and without this instruction
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return sum + (Vec)(a & 0xffff0000u) * (Vec)(b & 0xffff0000u) + (Vec)(a << 16) * (Vec)(b << 16);
#endif
}

// The one instruction that this build has for bytes, on the processors that have it.
#if defined(__aarch64__)
constexpr Word kFastBytes = kSdotBytes;
#elif defined(__AVX2__)
constexpr Word kFastBytes = kVnniBytes;
#else
constexpr Word kFastBytes = kBytes;
#endif

// The byte that stands for 0 in a left operand. Only sdot reads those as signed. A right operand's always are.
constexpr int zero_byte(Word word) { return word == kSdotBytes ? 0 : 128; }

// Under kBytes two products are added in 16 bits, so each pair of b's bytes must sum to 128 or less in magnitude.
// The instructions are in assembly, so that one build serves processors with and without them.
// `sum` holds int32, but keeps the type of a tile's sums: around a cast, GCC would copy each one and spill it.
template <Word word>
INLINE Vec add_bytes(uint32_t left, Bits b, Vec sum) {
  const Bits a = Bits{} + left;
#if defined(__AVX2__)
  static const Bits ones = Bits{} + 0x10001u;
  Bits pairs;
  if constexpr (word == kBytes)  // as one block, or the compiler starts so many that the sums leave their registers
    asm("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
        : "+v"(sum), "=&v"(pairs)
        : "v"(a), "v"(b), "m"(ones));
  else if constexpr (W == 16)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  else
    asm(VEX_DPBUSD : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#elif defined(__aarch64__)
  if constexpr (word == kSdotBytes) {  // sdot sum.4s, b.16b, left.4b[0], which needs no broadcast
    asm(".inst 0x4f80e000 + .Lnumber_%0 + 32 * .Lnumber_%1 + 65536 * .Lnumber_%2" : "+w"(sum) : "w"(b), "w"(left));
    return sum;
  }
#endif
  Bits total = (Bits)sum;
  for (int bit = 0; bit < 32; bit += 8) total += (a >> bit & 255) * (Bits)((Ints)(b << (24 - bit)) >> 24);
  return (Vec)total;
}

template <Word word>
INLINE Vec multiply_add(const float* left, Vec right, Vec sum) {
  if constexpr (word == kFloat) return sum + *left * right;
  uint32_t bits;
  __builtin_memcpy(&bits, left, sizeof bits);
  if constexpr (word == kPair) return add_pairs(Bits{} + bits, (Bits)right, sum);
  if constexpr (word >= kBytes) return add_bytes<word>(bits, (Bits)right, sum);
}

// out[Rows, Vectors · W] = start + left[Rows, depth] · right[depth, Vectors · W]
// `start` comes last, which hides the wait for it, and spares the sums its rounding.
template <Word word, int Rows, int Vectors>
INLINE void tile(Strided left, const float* right, int64_t right_stride, int64_t depth, const float* start,
                 int64_t start_stride, float* out, int64_t out_stride) {
  typedef float Unaligned __attribute__((vector_size(sizeof(Vec)), aligned(4), may_alias));  // `load` goes by the stack
  Vec sum[Rows][Vectors];
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Vectors; ++i) {
    const int r = i / Vectors, j = i % Vectors;
    sum[r][j] = Vec{};
    if (j * W % 16 == 0) __builtin_prefetch(out + r * out_stride + j * W, 1);
  }
  for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 32
    for (int i = 0; i < Rows * Vectors; ++i) {
      const int r = i / Vectors, j = i % Vectors;
      sum[r][j] = multiply_add<word>(left.data + r * left.row + k * left.depth, load(right + k * right_stride + j * W),
                                     sum[r][j]);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Vectors; ++i) {
    const int r = i / Vectors, j = i % Vectors;
    const Vec before = *reinterpret_cast<const Unaligned*>(start + r * start_stride + j * W);
    *reinterpret_cast<Unaligned*>(out + r * out_stride + j * W) =
        word >= kBytes ? (Vec)((Bits)before + (Bits)sum[r][j]) : before + sum[r][j];
  }
}

// Where GCC knows the strides, it rearranges the loop and spills the sums, which halves the rate.
template <Word word = kFloat, int Rows = kTileRows, int Vectors = kTileVectors>
OPAQUE void multiply(int64_t rows, Strided left, const float* right, int64_t right_stride, int64_t depth,
                     const float* start, int64_t start_stride, float* out, int64_t out_stride,
                     Lookahead* ahead = nullptr) {
  for (; rows >= Rows; rows -= Rows) {
    if (ahead) ahead->step();
    tile<word, Rows, Vectors>(left, right, right_stride, depth, start, start_stride, out, out_stride);
    if (rows == Rows) return;
    left.data += Rows * left.row;
    start += Rows * start_stride;
    out += Rows * out_stride;
  }
  if constexpr (Rows > 1)
    multiply<word, Rows == 6 ? 4 : Rows / 2, Vectors>(rows, left, right, right_stride, depth, start, start_stride, out,
                                                      out_stride);
}

// Whole panels, and an odd number of cache lines, which spreads a column over all the sets of the cache.
INLINE int64_t row_stride(int64_t columns) { return round_up(round_up(columns, kPanel), 32) + 16; }

// A view of float32 values, or of words.
struct Matrix {
  float* data;
  int64_t rows, columns, stride;

  INLINE float* operator[](int64_t row) const { return data + row * stride; }
};

// Working memory for a matrix of up to this size, or for its panels.
class MatrixScratch {
 public:
  MatrixScratch(int64_t rows, int64_t columns) : stride_(row_stride(columns)), data_(rows * stride_) {}
  INLINE Matrix view(int64_t rows, int64_t columns) const { return {data_, rows, columns, stride_}; }
  operator float*() const { return data_; }

 private:
  int64_t stride_;
  Scratch data_;
};

// Calls body(from, to), where the compiler knows each one's dtype.
template <class Body>
INLINE void with_dtypes(Buffer from, Buffer to, Body body) {
  if (from.bf16) body(Buffer{from.data, true}, to);
  else if (to.bf16) body(Buffer{from.data, false}, Buffer{to.data, true});
  else body(Buffer{from.data, false}, Buffer{to.data, false});
}

void copy_rows(Buffer from, int64_t from_stride, int64_t rows, int64_t columns, Buffer to, int64_t to_stride) {
  with_dtypes(from, to, LANES(Buffer from, Buffer to) {
    for (int64_t r = 0; r < rows; ++r) copy(from.from(r * from_stride), to.from(r * to_stride), columns);
  });
}

// Transposes W vectors, by swapping one bit at a time between the vectors' numbers and the lanes'.
template <int Bit = 1>
INLINE void transpose_vectors(Vec (&x)[W]) {
  [&]<int... I>(Lanes<I...>) __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (int i = 0; i < W; ++i)
      if (!(i & Bit)) {
        const Vec a = x[i], b = x[i + Bit];
        x[i] = shuffle<(I & Bit ? W + I - Bit : I)...>(a, b);
        x[i + Bit] = shuffle<(I & Bit ? W + I : I + Bit)...>(a, b);
      }
  }(AllLanes{});
  if constexpr (2 * Bit < W) transpose_vectors<2 * Bit>(x);
}

// `from` has these rows and columns.
void transpose(Buffer from, int64_t from_stride, int64_t rows, int64_t columns, Buffer to, int64_t to_stride) {
  const int64_t whole_rows = rows / W * W, whole_columns = columns / W * W;
  with_dtypes(from, to, LANES(Buffer from, Buffer to) {
    for (int64_t r = 0; r < whole_rows; r += W)
      for (int64_t c = 0; c < whole_columns; c += W) {
        Vec x[W];
#pragma GCC unroll 16
        for (int i = 0; i < W; ++i) x[i] = load(from, (r + i) * from_stride + c, W);
        transpose_vectors(x);
#pragma GCC unroll 16
        for (int i = 0; i < W; ++i) store(to, (c + i) * to_stride + r, x[i], W);
      }
    for (int64_t r = whole_columns < columns ? 0 : whole_rows; r < rows; ++r)
      for (int64_t c = r < whole_rows ? whole_columns : 0; c < columns; ++c)
        store_one(to, c * to_stride + r, load_one(from, r * from_stride + c));
  });
}

INLINE void transpose(Matrix from, float* to, int64_t to_stride) {
  transpose({from.data}, from.stride, from.rows, from.columns, {to}, to_stride);
}

// Lays float32 matrices out as operands, and multiplies those. The right operand is cut into panels of kPanel columns,
// [panels, words, kPanel], with zeros past the last column.
template <bool Pairs>
struct Products {
  static constexpr Word kWord = Pairs ? kPair : kFloat;
  static INLINE int64_t words(int64_t depth) { return Pairs ? (depth + 1) / 2 : depth; }

  // m as words, for a sum along each row.
  static Matrix along(Matrix m, const MatrixScratch& scratch) {
    if (!Pairs) return m;
    const Matrix out = scratch.view(m.rows, words(m.columns));
    for (int64_t r = 0; r < m.rows; ++r)
      for_lanes(m.columns, LANES(int64_t c, int n) { store(Buffer{out[r], true}, c, load(m[r] + c, n), W); });
    return out;
  }

  // One vector of m's words, for a sum down each column.
  static INLINE Vec down(Matrix m, int64_t word, int64_t c, int n) {
    if (!Pairs) return load(m[word] + c, n);
    const Vec odd = 2 * word + 1 < m.rows ? load(m[2 * word + 1] + c, n) : Vec{};
    return (Vec)(to_bf16(load(m[2 * word] + c, n)) | to_bf16(odd) << 16);
  }

  static Strided left(Matrix m, const MatrixScratch& scratch) {
    const Matrix out = along(m, scratch);
    return {out.data, out.stride, 1};
  }

  static Strided left_transposed(Matrix m, const MatrixScratch& scratch) {
    const Matrix out = Pairs ? scratch.view(words(m.rows), m.columns) : m;
    for (int64_t k = 0; Pairs && k < out.rows; ++k)
      for_lanes(m.columns, LANES(int64_t c, int n) { store(out[k] + c, down(m, k, c, n)); });
    return {out.data, 1, out.stride};
  }

  static void right(Matrix m, float* panels) {
    const int64_t depth = words(m.rows);
    for (int64_t c = 0; c < m.columns; c += kPanel)
      for (int64_t k = 0; k < depth; ++k) {
        float* to = panels + c * depth + k * kPanel;
        if (c + kPanel <= m.columns) {
          for (int j = 0; j < kPanel; j += W) store(to + j, down(m, k, c + j, W));
        } else {
          for (int j = 0; j < kPanel; j += W) store(to + j, Vec{});
          for_lanes(m.columns - c, LANES(int64_t j, int n) { store(to + j, down(m, k, c + j, n)); });
        }
      }
  }

  // `scratch` has room for kPanel of m's rows.
  static void right_transposed(Matrix m, float* panels, const MatrixScratch& scratch) {
    const int64_t depth = words(m.columns);
    for (int64_t r = 0; r < m.rows; r += kPanel) {
      if (r + kPanel > m.rows) __builtin_memset(panels + r * depth, 0, depth * kPanel * sizeof(float));
      transpose(along({m[r], smaller(kPanel, m.rows - r), m.columns, m.stride}, scratch), panels + r * depth, kPanel);
    }
  }

  // out = left · right, or with `add` out += that. out's rows have room for whole panels.
  static void product(Strided left, const float* panels, int64_t depth, Matrix out, bool add,
                      Lookahead* ahead = nullptr) {
    const float zeros[kPanel] = {};
    depth = words(depth);
    for (int64_t k = 0; k == 0 || k < depth; k += kDepth, add = true)
      for (int64_t c = 0; c < out.columns; c += kPanel)
        multiply<kWord>(out.rows, {left.data + k * left.depth, left.row, left.depth}, panels + c * depth + k * kPanel,
                        kPanel, smaller(kDepth, depth - k), add ? out.data + c : zeros, add ? out.stride : 0,
                        out.data + c, out.stride, ahead);
  }
};

}  // namespace
}  // namespace fastvqa
