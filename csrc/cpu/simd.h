// Vector types, loads, stores and reductions, on GCC's and Clang's vector extensions.
//
// This header and those built on it are compiled once per instruction set. They keep to an anonymous
// namespace and use no standard-library template, so the linker cannot merge code across the builds.
#pragma once

#include <cstddef>
#include <new>

#include "kernels.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE __attribute__((always_inline)) inline
#if defined(__clang__)
#define OPAQUE __attribute__((noinline))
#else
#define OPAQUE __attribute__((noipa))
#endif
#define LANES(...) [&](__VA_ARGS__) __attribute__((always_inline))

namespace fastvqa {
namespace {

#if defined(__AVX512F__)
constexpr int W = 16;
#elif defined(__AVX2__)
constexpr int W = 8;
#else
constexpr int W = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * W)));
typedef float Quad __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(4 * W)));
typedef uint32_t Bits __attribute__((vector_size(4 * W)));
typedef uint16_t Halves __attribute__((vector_size(2 * W)));

constexpr float kInf = __builtin_inff();

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }
INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }

template <int... I>
struct Lanes {};
#if defined(__AVX512F__)
using AllLanes = Lanes<0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15>;
#elif defined(__AVX2__)
using AllLanes = Lanes<0, 1, 2, 3, 4, 5, 6, 7>;
#else
using AllLanes = Lanes<0, 1, 2, 3>;
#endif

// These lanes of a and b, where b's count from W on.
template <int... I>
INLINE Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, I...);
#else  // GCC has the other spelling only from version 12 on
  return __builtin_shuffle(a, b, Ints{I...});
#endif
}

INLINE Ints lane_index() {
  constexpr int32_t index[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Ints lanes;
  __builtin_memcpy(&lanes, index, sizeof lanes);
  return lanes;
}

INLINE Vec sqrt(Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#elif defined(__SSE2__)
  return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  for (int i = 0; i < W; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

INLINE float lane_sum(Vec x) {
  float total = 0;
  for (int i = 0; i < W; ++i) total += x[i];
  return total;
}

// Combines the lanes four at a time, which takes fewer steps in a row than one at a time does.
template <class Combine>
INLINE float fold(Vec x, Combine combine) {
  Quad parts[W / 4];
  __builtin_memcpy(parts, &x, sizeof x);
  for (int i = 1; i < W / 4; ++i) parts[0] = combine(parts[0], parts[i]);
  return combine(combine(parts[0][0], parts[0][2]), combine(parts[0][1], parts[0][3]));
}

INLINE float quick_sum(Vec x) {
  return fold(x, [](auto a, auto b) { return a + b; });
}

INLINE float lane_max(Vec x) {
  return fold(x, [](auto a, auto b) { return b > a ? b : a; });
}

// Calls body(i, n) for each vector of a row; n is the constant W except in the last call.
template <int Step = W, class Body>
INLINE void for_lanes(int64_t size, Body body) {
  int64_t i = 0;
  for (; i + Step <= size; i += Step) body(i, Step);
  if (i < size) body(i, int(size - i));
}

// Lanes from n on read as zero.
template <class V, class T>
INLINE V load_as(const T* from, int n) {
  V x{};
  __builtin_memcpy(&x, from, n * sizeof(T));
  return x;
}

INLINE Vec load(const float* from, int n = W) { return load_as<Vec>(from, n); }
INLINE void store(float* to, Vec x, int n = W) { __builtin_memcpy(to, &x, n * sizeof(float)); }
INLINE void add_to(float* to, Vec x, int n = W) { store(to, load(to, n) + x, n); }
INLINE Vec pad(Vec x, int n, float fill) { return n == W ? x : lane_index() < n ? x : splat(fill); }

INLINE Vec load(Buffer from, int64_t at, int n) {
  if (!from.bf16) return load(static_cast<const float*>(from.data) + at, n);
  const Halves raw = load_as<Halves>(static_cast<const uint16_t*>(from.data) + at, n);
#if defined(__AVX512F__)  // GCC 12 would widen the two halves separately
  return (Vec)((Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)raw) << 16);
#else
  return (Vec)(__builtin_convertvector(raw, Bits) << 16);
#endif
}

// The nearest bfloat16, in the low half of each lane.
INLINE Bits to_bf16(Vec x) {
  const Bits bits = (Bits)x, nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return x == x ? nearest_even : Bits{} + 0x7fc0;
}

INLINE void store(Buffer to, int64_t at, Vec x, int n) {
  if (!to.bf16) return store(static_cast<float*>(to.data) + at, x, n);
  const Halves raw = __builtin_convertvector(to_bf16(x), Halves);
  __builtin_memcpy(static_cast<uint16_t*>(to.data) + at, &raw, n * sizeof(uint16_t));
}

INLINE float load_one(Buffer from, int64_t at) {
  if (!from.bf16) return static_cast<const float*>(from.data)[at];
  return __builtin_bit_cast(float, uint32_t(static_cast<const uint16_t*>(from.data)[at]) << 16);
}

INLINE void store_one(Buffer to, int64_t at, float x) {
  if (to.bf16) static_cast<uint16_t*>(to.data)[at] = to_bf16(splat(x))[0];
  else static_cast<float*>(to.data)[at] = x;
}

// The low byte of each lane.
INLINE void store_bytes(void* to, Bits x) {
#if defined(__AVX512F__)  // GCC 12 would move them one at a time, here and with AVX2
  const __m128i bytes = _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)x);
#elif defined(__AVX2__)
  const __m256i halves = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
#else
  typedef uint8_t Bytes __attribute__((vector_size(W)));
  const Bytes bytes = __builtin_convertvector(x, Bytes);
#endif
  __builtin_memcpy(to, &bytes, W);
}

// Working memory of one thread, with room for a whole last vector. A small call feels each allocation, so a little
// stays on the stack.
class Scratch {
 public:
  explicit Scratch(int64_t size)
      : data_(size > kOnStack ? static_cast<float*>(::operator new((size + W) * sizeof(float), std::align_val_t(64)))
                              : own_) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    if (data_ != own_) ::operator delete(data_, std::align_val_t(64));
  }
  operator float*() const { return data_; }

 private:
  static constexpr int64_t kOnStack = 128;
  alignas(64) float own_[kOnStack + W];
  float* data_;
};

}  // namespace
}  // namespace fastvqa
