#include "headrace/core/process.hpp"

#include <array>
#include <atomic>
#include <cstdint>
#include <thread>

#include "headrace/core/error.hpp"
#include "headrace/memory/region.hpp"
#include "modules/old_abi.hpp"
#include "support/catch.hpp"

using headrace::detail::find_or_make_shared;

TEST_CASE("a module with the other layout of strings shares error codes and region ids") {
  const std::error_code ours = headrace::Errc::closed;
  const std::error_code theirs = modules::old_abi::closed_code();
  CHECK(theirs == ours);
  CHECK(theirs.message() == headrace::detail::describe(headrace::Errc::closed));
  CHECK(modules::old_abi::message_length(ours) == ours.message().size());
  CHECK(modules::old_abi::region_counts() ==
        &headrace::detail::process_wide<headrace::detail::RegionCounts>());
}

TEST_CASE("process-wide objects are shared only under the same key and size") {
  auto& first = find_or_make_shared<std::uint32_t>("unit 1");
  // Another module's key is equal text at another address.
  static constexpr std::array<char, 7> same_key{"unit 1"};
  CHECK(&find_or_make_shared<std::uint32_t>(same_key.data()) == &first);
  CHECK(&find_or_make_shared<std::uint32_t>("unit 2") != &first);
  CHECK(static_cast<void*>(&find_or_make_shared<std::uint64_t>("unit 1")) != &first);
}

TEST_CASE("threads that make a process-wide object at once get the same one") {
  static std::atomic<int> made{0};
  static std::atomic<int> destroyed{0};
  // Each constructor waits for the other, so both threads have looked in vain before either publishes.
  struct Contested {
    Contested() {
      ++made;
      while (made < 2) std::this_thread::yield();
    }
    Contested(const Contested&) = delete;
    Contested& operator=(const Contested&) = delete;
    ~Contested() { ++destroyed; }
  };
  const Contested* theirs = nullptr;
  std::thread thread{[&] { theirs = &find_or_make_shared<Contested>("contested 1"); }};
  const Contested* const ours = &find_or_make_shared<Contested>("contested 1");
  thread.join();
  CHECK(ours == theirs);
  CHECK(destroyed == 1);
}
