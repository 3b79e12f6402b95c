// What the emulated processor has. processors.py lists it in EMULATED_FEATURES, with a space on each side of a name.
#pragma once

#include <cstdlib>
#include <string>

namespace emulated {
namespace {

inline bool has(const std::string& feature) {
  const char* features = std::getenv("EMULATED_FEATURES");
  return features && std::string(features).find(" " + feature + " ") != std::string::npos;
}

}  // namespace
}  // namespace emulated
