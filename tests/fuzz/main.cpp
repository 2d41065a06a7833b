// libFuzzer's entry points. HEADRACE_FUZZ_TARGET picks the target, whose seeds go to HEADRACE_FUZZ_CORPUS.
#include <fstream>

#include "fuzz/target.hpp"

namespace {
const fuzz::Target* chosen_fuzz_target = nullptr;
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  const char* const name = std::getenv("HEADRACE_FUZZ_TARGET");
  const auto found = fuzz::targets().find(name != nullptr ? name : "");
  if (found == fuzz::targets().end()) {
    std::fputs("set HEADRACE_FUZZ_TARGET to one of:", stderr);
    for (const auto& [known, target] : fuzz::targets()) std::fprintf(stderr, " %s", known.c_str());
    std::fputs("\n", stderr);
    std::exit(2);
  }
  chosen_fuzz_target = &found->second;
  if (const char* const corpus = std::getenv("HEADRACE_FUZZ_CORPUS")) {
    int number = 0;
    for (const std::string& seed : chosen_fuzz_target->seeds())
      std::ofstream{std::string{corpus} + "/seed-" + std::to_string(++number), std::ios::binary} << seed;
  }
  return 0;
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  chosen_fuzz_target->run(fuzz::Input{std::as_bytes(std::span{data, size})});
  return 0;
}
