#include <iostream>

#include "support/backend.hpp"
#include "support/runner.hpp"
#include "support/time.hpp"

int main(int argc, char** argv) {
  const test::Backend backend = test::backend();
  if (!backend.missing.empty()) {
    std::cout << "SKIPPED: " << backend.missing << '\n';
    return test::skipped_status();
  }
  test::slowdown() = backend.slowdown;
  test::bulk = backend.bulk;
  return test::run_tests(argc, argv);
}
