// Running the test cases, and saying which of them this machine cannot run.
#pragma once

#include <string_view>

namespace test {

// Runs the cases that the command line selects, and gives the exit status.
int run_tests(int argc, char** argv);

// Prints why the current case cannot run here; the caller then returns. Catch2 2 has no such call.
void skip(std::string_view reason);

// The exit status of a run with skips and no failures: 77, which ctest shows as skipped. Setting
// HEADRACE_NO_SKIPS makes it a failure instead, for machines that should be able to run everything.
int skipped_status();

}  // namespace test
