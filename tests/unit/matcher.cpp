#include "headrace/channel/protocol/matcher.hpp"

#include <algorithm>
#include <cstdint>
#include <list>
#include <random>

#include "support/catch.hpp"

using namespace headrace::detail;

TEST_CASE("the matcher picks what a linear search in posting order picks") {
  std::mt19937_64 random{5};
  std::list<Op> receives;
  std::list<UnexpectedMessage> unexpected;
  Matcher matcher;
  std::size_t wrong = 0;
  std::size_t matches = 0;
  const auto settle = [&](auto& waiting, auto* picked, auto fits) {
    const auto expected = std::find_if(waiting.begin(), waiting.end(), fits);
    wrong += picked != (expected != waiting.end() ? &*expected : nullptr);
    if (expected == waiting.end()) return false;
    matcher.remove(*expected);
    waiting.erase(expected);
    return ++matches != 0;
  };
  for (std::uint64_t step = 1; step < 50000; ++step) {
    const std::uint64_t tag = random() % 40;
    const TagFilter filter = random() % 8 == 0 ? TagFilter{headrace::any_tag} : TagFilter{headrace::Tag{tag}};
    if (random() % 2 == 0) {
      const auto fits = [&](const Op& op) { return op.filter.any || op.filter.tag == tag; };
      if (settle(receives, matcher.receive_for(tag), fits)) continue;
      unexpected.emplace_back().tag = tag;
      matcher.add(unexpected.back());
    } else {
      const auto fits = [&](const UnexpectedMessage& message) { return filter.any || message.tag == tag; };
      if (settle(unexpected, matcher.unexpected_for(filter), fits)) continue;
      receives.emplace_back().filter = filter;
      receives.back().sequence = step;
      matcher.add(receives.back());
    }
  }
  CHECK(wrong == 0);
  CHECK(matches > 20000);
}

TEST_CASE("a held message is charged at least its memory, and at most a quarter more") {
  std::size_t wrong = 0;
  for (std::size_t size = 0; size <= UnexpectedPool::max_payload; ++size) {
    const std::size_t need = size + sizeof(UnexpectedMessage);
    wrong += credit_cost(size) < need || credit_cost(size) > need + std::max<std::size_t>(64, need / 4);
  }
  CHECK(wrong == 0);
}
