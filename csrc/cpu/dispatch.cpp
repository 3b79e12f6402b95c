// Chooses the instruction set, once.
#include <cstdlib>
#include <string>
#include <vector>

#include "binding.h"

namespace fastvqa {
namespace {

std::vector<Level> supported() {
  Level found[kMaxLevels];
  return {found, found + find_levels(found)};
}

std::string simd_levels() {
  std::string names;
  for (const Level& level : supported()) names += (names.empty() ? "" : " ") + std::string(level.kernels->name);
  return names;
}

Level choose() {
  const char* forced = std::getenv("FASTVQA_SIMD");
  const std::vector<Level> levels = supported();
  const auto chosen = std::find_if(levels.begin(), levels.end(), [&](const Level& level) {
    return !forced || !*forced || std::string_view(forced) == level.kernels->name;
  });
  STD_TORCH_CHECK(chosen != levels.end(), "FASTVQA_SIMD is '", forced,
                  "', but this processor runs only: ", simd_levels());
  return *chosen;
}

std::string simd_level() { return kernels().name; }

std::string byte_instruction() {
  return level().bytes == kVnniBytes ? "vnni" : level().bytes == kSdotBytes ? "sdot" : "";
}

}  // namespace

const Level& level() {
  static const Level chosen = choose();
  return chosen;
}

STABLE_TORCH_LIBRARY_FRAGMENT(fastvqa_cpu, m) {
  m.def("simd_level() -> str");
  m.def("simd_levels() -> str");
  m.def("byte_instruction() -> str");
}

STABLE_TORCH_LIBRARY_IMPL(fastvqa_cpu, CompositeExplicitAutograd, m) {
  m.impl("simd_level", TORCH_BOX(&simd_level));
  m.impl("simd_levels", TORCH_BOX(&simd_levels));
  m.impl("byte_instruction", TORCH_BOX(&byte_instruction));
}

}  // namespace fastvqa
