// Chooses the instruction set, once.
#include <cstdlib>
#include <string>
#include <vector>

#include "binding.h"

namespace fastvqa {

namespace levels {
extern const Kernels avx512, avx2, sse2, neon, generic;
}

namespace {

std::vector<const Kernels*> supported() {
#if defined(__x86_64__)
  std::vector<const Kernels*> found;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    found.push_back(&levels::avx512);
  // Every processor with these two also has F16C, which older Clangs cannot ask for.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&levels::avx2);
  found.push_back(&levels::sse2);
  return found;
#elif defined(__aarch64__)
  return {&levels::neon};
#else
  return {&levels::generic};
#endif
}

std::string simd_levels() {
  std::string names;
  for (const Kernels* level : supported()) names += (names.empty() ? "" : " ") + std::string(level->name);
  return names;
}

const Kernels& choose() {
  const char* forced = std::getenv("FASTVQA_SIMD");
  const Kernels* chosen = nullptr;
  for (const Kernels* level : supported())
    if (!chosen && (!forced || !*forced || std::string(forced) == level->name)) chosen = level;
  STD_TORCH_CHECK(chosen, "FASTVQA_SIMD is '", forced, "', but this processor runs only: ", simd_levels());
  return *chosen;
}

std::string simd_level() { return kernels().name; }

}  // namespace

const Kernels& kernels() {
  static const Kernels& chosen = choose();
  return chosen;
}

STABLE_TORCH_LIBRARY_FRAGMENT(fastvqa_cpu, m) {
  m.def("simd_level() -> str");
  m.def("simd_levels() -> str");
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CompositeExplicitAutograd, m) {
  m.impl("simd_level", TORCH_BOX(&simd_level));
  m.impl("simd_levels", TORCH_BOX(&simd_levels));
}

}  // namespace fastvqa
