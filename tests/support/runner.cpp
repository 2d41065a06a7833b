#include "support/runner.hpp"

#if HEADRACE_CATCH_MAJOR >= 3
#include <catch2/catch_session.hpp>
#include <catch2/interfaces/catch_interfaces_capture.hpp>
#else
#define CATCH_CONFIG_RUNNER
#endif

#include <cstdlib>
#include <iostream>

#include "support/catch.hpp"

namespace test {
namespace {

int& skips() {
  static int count = 0;
  return count;
}

}  // namespace

int run_tests(int argc, char** argv) {
  if (Catch::Session{}.run(argc, argv) != 0) return EXIT_FAILURE;
  return skips() == 0 ? EXIT_SUCCESS : skipped_status();
}

void skip(std::string_view reason) {
  ++skips();
  std::cout << "SKIPPED: " << Catch::getResultCapture().getCurrentTestName() << ": " << reason << '\n';
}

int skipped_status() { return secure_getenv("HEADRACE_NO_SKIPS") != nullptr ? EXIT_FAILURE : 77; }

}  // namespace test
