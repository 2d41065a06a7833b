#include <cstdlib>
#include <iostream>

#include "cuda/harness/optional.hpp"
#include "support/link.hpp"
#include "support/runner.hpp"
#include "support/time.hpp"

namespace {

int skipped(const std::string& reason) {
  std::cout << "SKIPPED: " << reason << '\n';
  return test::skipped_status();
}

}  // namespace

// With HEADRACE_TEST_MEMORY=cuda, the suite's buffers are the first GPU's. With
// HEADRACE_TEST_EXPOSURE=direct, its windows are direct.
int main(int argc, char** argv) {
  if (const char* const memory = secure_getenv("HEADRACE_TEST_MEMORY")) {
    if (std::string_view{memory} != "cuda") {
      std::cerr << "HEADRACE_TEST_MEMORY must be cuda, or not be set\n";
      return EXIT_FAILURE;
    }
    if (const std::string missing = test::use_cuda_buffers(); !missing.empty()) return skipped(missing);
  }
  if (const char* const exposure = secure_getenv("HEADRACE_TEST_EXPOSURE")) {
    if (std::string_view{exposure} != "direct") {
      std::cerr << "HEADRACE_TEST_EXPOSURE must be direct, or not be set\n";
      return EXIT_FAILURE;
    }
    test::suite_exposure = hr::Exposure::direct;
  }
  // The stand-in's copies cost the CPU as much again as the transport's.
  if (test::on_stand_in()) {
    test::shrink = 4;
    test::bulk = 32 * test::mib;
  }
  const test::Backend backend = test::backend();
  if (!backend.missing.empty()) return skipped(backend.missing);
  test::slowdown() = backend.slowdown;
  test::bulk = backend.bulk;
  const int status = test::run_tests(argc, argv);

  const std::string misuse = test::driver_misuse();
  if (!misuse.empty()) std::cout << "FAILED: the CUDA driver was misused: " << misuse << '\n';
  return misuse.empty() ? status : EXIT_FAILURE;
}
