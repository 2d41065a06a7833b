// Alone in its file, so that the linker takes it only for executables with no main of their own.
#include "support/runner.hpp"

int main(int argc, char** argv) { return test::run_tests(argc, argv); }
