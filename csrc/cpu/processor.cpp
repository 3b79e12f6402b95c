// Finds out which builds of the kernels this processor runs, and which dot-product instructions each may use.
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace fastvqa {

namespace levels {
extern const Kernels avx512, avx2, sse2, neon, generic;
}

#if defined(__x86_64__)

// Older Clangs have no name for this feature.
static bool has_avx_vnni() {
  unsigned eax = 0, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 4);
}

int find_levels(Level* found) {
  int count = 0;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    found[count++] = {.kernels = &levels::avx512,
                      .bytes = __builtin_cpu_supports("avx512vnni") ? kVnniBytes : kBytes,
                      .pairs = bool(__builtin_cpu_supports("avx512bf16"))};
  // Every processor with these two also has F16C, which older Clangs cannot ask for.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    found[count++] = {.kernels = &levels::avx2, .bytes = has_avx_vnni() ? kVnniBytes : kBytes};
  found[count++] = {.kernels = &levels::sse2};
  return count;
}

#elif defined(__aarch64__)

static bool has_sdot() {
#if defined(__ARM_FEATURE_DOTPROD)  // the compiler's baseline has it, as on Apple's chips
  return true;
#elif defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

int find_levels(Level* found) {
  found[0] = {.kernels = &levels::neon, .bytes = has_sdot() ? kSdotBytes : kBytes};
  return 1;
}

#else

int find_levels(Level* found) {
  found[0] = {.kernels = &levels::generic};
  return 1;
}

#endif

}  // namespace fastvqa
