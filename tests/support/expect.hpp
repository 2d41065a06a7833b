// Checks that throw. They work where Catch2's do not: in other processes and threads, and in hot loops.
#pragma once

#include <cerrno>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>

namespace test {

// Thrown in a child process when this machine cannot run the test.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline const std::error_code success;

inline void expect(bool holds, const char* what, const char* file, int line) {
  if (!holds) throw std::runtime_error{std::string{file} + ":" + std::to_string(line) + ": " + what};
}

inline void expect_code(std::error_code got, std::error_code wanted, const char* file, int line) {
  if (got == wanted) return;
  expect(false, ("got '" + got.message() + "', not '" + wanted.message() + "'").c_str(), file, line);
}

// Passes on a system call's result, or throws for a failure.
template <class Integer>
Integer checked(Integer result, const char* call) {
  if (result < 0) throw std::system_error{errno, std::generic_category(), call};
  return result;
}

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

}  // namespace test

#define EXPECT(...) ::test::expect(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)
#define EXPECT_CODE(got, wanted) ::test::expect_code(got, wanted, __FILE__, __LINE__)
#define EXPECT_OK(result) ::test::expect_code((result).error, {}, __FILE__, __LINE__)
