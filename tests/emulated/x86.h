// Makes AVX-512, VNNI and bfloat16 products out of AVX2's instructions. build.py puts this before a source file.
//
// The kernels are written in vector extensions, which the compiler splits by itself. That leaves a few intrinsics and
// lines of assembly, which are spelt out here after Intel's definitions. A new one fails to compile, and one that the
// emulated processor lacks traps.
#include <cpuid.h>
#include <immintrin.h>

#include <cstdint>
#include <cstring>
#include <string_view>
#include <type_traits>

#include "processor_features.h"

namespace emulated {
namespace {

// The processor's answers to csrc/cpu/processor.cpp.
inline bool supports(const std::string& feature) {
  if (feature == "avx2" || feature == "fma") return true;
  const bool is_foundation =
      feature == "avx512f" || feature == "avx512bw" || feature == "avx512dq" || feature == "avx512vl";
  return has(is_foundation ? "avx512" : feature);
}

inline int cpuid(unsigned leaf, unsigned subleaf, unsigned* eax, unsigned*, unsigned*, unsigned*) {
  *eax = leaf == 7 && subleaf == 1 && has("avxvnni") ? 0x10 : 0;
  return 1;
}

}  // namespace
}  // namespace emulated

#define __builtin_cpu_supports emulated::supports
#define __get_cpuid_count emulated::cpuid

#ifdef __AVX2__
namespace emulated {
namespace {

typedef float Floats __attribute__((vector_size(64)));
typedef uint32_t Words __attribute__((vector_size(64)));
typedef double Doubles __attribute__((vector_size(64)));
typedef uint16_t Halves __attribute__((vector_size(32)));

// Applies an AVX2 operation to each half of its operands.
template <class Result, class Operation, class... Wide>
__attribute__((always_inline)) inline Result by_halves(Operation operation, Wide... operands) {
  const auto half = [](auto wide, int which) {
    std::conditional_t<sizeof wide == 64, __v8si, __v4si> part;
    std::memcpy(&part, reinterpret_cast<char*>(&wide) + which * sizeof part, sizeof part);
    return part;
  };
  const __v8si parts[] = {(__v8si)operation(half(operands, 0)...), (__v8si)operation(half(operands, 1)...)};
  Result result;
  std::memcpy(&result, parts, sizeof result);
  return result;
}

// The upper numbers first, each product fused with its addition, and denormal numbers read and written as zero.
inline __m256 dpbf16ps(__v8si sum, __v8si a, __v8si b) {
  const auto flush = [](__v8si x) { return (__m256)((x & 0x7f800000) == 0 ? x & INT32_MIN : x); };
  sum = (__v8si)_mm256_fmadd_ps(flush(a & ~0xffff), flush(b & ~0xffff), flush(sum));
  return flush((__v8si)_mm256_fmadd_ps(flush((__v8si)((__v8su)a << 16)), flush((__v8si)((__v8su)b << 16)), flush(sum)));
}

// Unsigned bytes of a times signed bytes of b, with no saturation.
inline __v8su dpbusd(__v8si sum, __v8si a, __v8si b) {
  const __m256i even = _mm256_madd_epi16((__m256i)(a & 0x00ff00ff), (__m256i)((__v16hi)((__v16hu)b << 8) >> 8));
  const __m256i odd = _mm256_madd_epi16((__m256i)((__v16hu)a >> 8), (__m256i)((__v16hi)b >> 8));
  return (__v8su)sum + (__v8su)even + (__v8su)odd;
}

// The same, but each two products are added with saturation in 16 bits.
inline __v8su maddubsw(__v8si sum, __v8si a, __v8si b) {
  return (__v8su)sum + (__v8su)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)a, (__m256i)b), _mm256_set1_epi16(1));
}

enum Instruction { kDpbf16ps, kEvexDpbusd, kVexDpbusd, kMaddubsw };
const bool kHasInstruction[] = {has("avx512bf16"), has("avx512vnni"), has("avxvnni"), true};

// Goes by the whole text, so that an edit to the assembly cannot pass unseen. test_encodings.py checks VEX_DPBUSD.
consteval Instruction decode(std::string_view text) {
  if (text == R"x("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))x") return kDpbf16ps;
  if (text == R"x("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))x") return kEvexDpbusd;
  if (text == R"x(VEX_DPBUSD : "+x"(sum) : "x"(a), "x"(b))x") return kVexDpbusd;
  if (text == R"x("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0" )x"
              R"x(: "+v"(sum), "=&v"(pairs) : "v"(a), "v"(b), "m"(ones))x")
    return kMaddubsw;
  throw "assembly that tests/emulated/x86.h does not know";
}

template <Instruction instruction, class Sum, class Operand>
__attribute__((always_inline)) inline Sum execute(Sum sum, Operand a, Operand b) {
  constexpr bool is_wide = sizeof sum == 64;
  if (!kHasInstruction[instruction] || (is_wide && instruction == kVexDpbusd)) __builtin_trap();
  const auto operation = [](__v8si sum, __v8si a, __v8si b) {
    if constexpr (instruction == kDpbf16ps) return dpbf16ps(sum, a, b);
    else return instruction == kMaddubsw ? maddubsw(sum, a, b) : dpbusd(sum, a, b);
  };
  if constexpr (is_wide) return by_halves<Sum>(operation, sum, a, b);
  else return (Sum)operation((__v8si)sum, (__v8si)a, (__v8si)b);
}

template <int Mask, int All, class Wide>
Wide unmasked(Wide x) {
  static_assert(Mask == All);
  return x;
}

inline Floats sqrt(Floats x) {
  return by_halves<Floats>([](auto h) { return _mm256_sqrt_ps((__m256)h); }, x);
}
inline Floats widen(__m256i x) {
  return by_halves<Floats>([](auto h) { return _mm256_cvtph_ps((__m128i)h); }, x);
}

}  // namespace
}  // namespace emulated

#ifdef EMULATED_AVX512
#define __AVX512F__ 1
#define _mm512_maskz_sqrt_ps(k, x) emulated::unmasked<k, 0xffff>(emulated::sqrt(x))
#define _mm512_maskz_cvtph_ps(k, x) emulated::unmasked<k, 0xffff>(emulated::widen(x))
#define _mm512_maskz_cvtepu16_epi32(k, x) \
  emulated::unmasked<k, 0xffff>(__builtin_convertvector((emulated::Halves)(x), emulated::Words))
#define _mm512_maskz_cvtepi32_epi8(k, x) \
  emulated::unmasked<k, 0xffff>((__m128i)__builtin_convertvector((emulated::Words)(x), __v16qu))
#define _mm512_maskz_cvtps_pd(k, x) emulated::unmasked<k, 0xff>(__builtin_convertvector((__v8sf)(x), emulated::Doubles))
#endif

#define asm(...) sum = emulated::execute<emulated::decode(#__VA_ARGS__)>(sum, a, b)
#include "products.h"
#undef asm
#endif
