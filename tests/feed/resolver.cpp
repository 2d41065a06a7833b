// A loader's look-ups, against a resolver that holds back the answers for some names.
#include <headrace/feed/loader/name_resolver.hpp>

#include "feed/fixture.hpp"

namespace test {
namespace {

// Names that start with "slow" are found once this object lets them be. Those with "lost" never are.
struct HeldResolver {
  HeldResolver() { released = false; }
  HeldResolver(const HeldResolver&) = delete;
  HeldResolver& operator=(const HeldResolver&) = delete;
  ~HeldResolver() {
    released = true;
    while (waiting != 0) std::this_thread::sleep_for(1ms);
  }

  static std::vector<hr::detail::SocketAddress> resolve(const hr::detail::Endpoint& endpoint) {
    const bool slow = endpoint.host.starts_with("slow");
    if (slow) {
      ++waiting;
      while (!released) std::this_thread::sleep_for(20ms);
      --waiting;
    }
    if (contains(endpoint.host, "lost")) throw hr::Error{hr::Errc::unknown_host, "no " + endpoint.host};
    return hr::detail::resolve({slow ? "127.0.0.2" : "127.0.0.1", endpoint.port});
  }

  void await(const std::function<bool()>& done) {
    sleep_until([&] {
      names->progress(now, false);
      return done();
    });
  }

  // Gives the name's addresses, with spaces between.
  [[nodiscard]] std::string found(const std::string& name) const {
    std::string text;
    for (const std::string& address : names->names().at(name).addresses)
      hr::detail::append_item(text, address, " ");
    return text;
  }

  static inline std::atomic<bool> released;
  static inline std::atomic<std::size_t> waiting;
  hr::AnyNode node = on_tcp().node();
  std::optional<wire::NameResolver> names{std::in_place, node, &resolve};
  hr::detail::Instant now = std::chrono::steady_clock::now();
};

TEST_CASE("a slow look-up delays neither another name, nor one added later, nor the destructor") {
  HeldResolver held;
  held.names->add("slow:1");
  held.names->add("quick:1");
  held.await([&] { return held.found("quick:1") == "127.0.0.1:1" && HeldResolver::waiting == 1; });
  held.names->add("later:2");
  held.names->add("lost:2");
  held.await(
      [&] { return held.found("later:2") == "127.0.0.1:2" && held.names->names().at("lost:2").looked_up; });
  CHECK(held.names->names().at("lost:2").why_none == "no lost");
  CHECK_FALSE(held.names->names().at("slow:1").looked_up);
  held.names.reset();
  destroy(held.node);
  CHECK(HeldResolver::waiting == 1);
}

TEST_CASE("a worker serves on the rails that are found, and gains a slow one later") {
  const bool lost = GENERATE(false, true);
  const std::string name = lost ? "slow-lost:1,quick:2" : "slow:1,quick:2";
  HeldResolver held;
  held.names->add(name);
  held.names->add("quick:3");
  held.await([&] { return !held.found("quick:3").empty(); });
  CHECK(held.found(name).empty());
  held.now += 250ms;
  CHECK(held.names->progress(held.now, false));
  CHECK(held.found(name) == "127.0.0.1:2");
  HeldResolver::released = true;
  sleep_until([&] { return held.names->progress(held.now, false); });
  CHECK(held.found(name) == (lost ? "127.0.0.1:2" : "127.0.0.2:1,127.0.0.1:2"));
}

TEST_CASE("a host has one look-up at a time, and a process no more than 128") {
  HeldResolver held;
  for (int port = 1; port <= 10; ++port) held.names->add("slow:" + std::to_string(port));
  held.await([] { return HeldResolver::waiting == 1; });
  held.now += 60s;
  held.names->add("quick:1");
  held.await([&] { return !held.found("quick:1").empty(); });
  CHECK(HeldResolver::waiting == 1);

  for (int host = 0; host < 200; ++host) held.names->add("slow" + std::to_string(host) + ":1");
  held.await([] { return HeldResolver::waiting >= 128; });
  held.names->progress(held.now, false);
  std::this_thread::sleep_for(20ms);
  CHECK(HeldResolver::waiting == 128);
  HeldResolver::released = true;
  held.await([&] {
    return std::ranges::all_of(held.names->names(), [](const auto& entry) { return entry.second.looked_up; });
  });
}

}  // namespace
}  // namespace test
