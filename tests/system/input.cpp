// Addresses, sizes and options, as people type them.
#include <limits>

#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/nodes.hpp"
#include "support/socket.hpp"

namespace test {
namespace {

TEST_CASE("sizes are read as people type them") {
  const std::initializer_list<std::pair<const char*, std::size_t>> sizes{{"0", 0},
                                                                         {"4096", 4096},
                                                                         {"010", 10},
                                                                         {"512B", 512},
                                                                         {"64k", 64 * kib},
                                                                         {"64K", 64 * kib},
                                                                         {" 64 kb ", 64 * kib},
                                                                         {"1MiB", mib},
                                                                         {"\t1m\n", mib},
                                                                         {"0.5M", mib / 2},
                                                                         {"1.5 GB", 1536 * mib},
                                                                         {"8G", 8192 * mib}};
  for (const auto& [text, size] : sizes) {
    INFO(text);
    CHECK(hr::parse_size(text) == size);
  }
}

TEST_CASE("anything else is not a size, and the error quotes it") {
  for (const char* text : {"", " ", "k", "-1", "1 2", "1,024", "1.5", "1.2.3M", "0x10", "1e6", "64kk",
                           "64 Mbit", "18446744073709551616", "99999999999G"}) {
    INFO(text);
    const Thrown error = thrown_by([&] { return hr::parse_size(text); });
    CHECK(error.code == hr::Errc::bad_size);
    CHECK(contains(error.text, text));
  }
}

TEST_CASE("spaces around any part of an address are ignored") {
  Backend chosen = Backend::of<TcpNode>();
  chosen.listen = " 127.0.0.1 : 0 ,\t127.0.0.2:0\n";
  Hub hub{chosen};
  CHECK_FALSE(contains(hub.listener.address(), " "));
  hr::Channel channel = hub.node.connect("  127.0.0.1 : " + port_of(hub.listener.address()) + " ");
  CHECK(channel.ready().wait(patience()).error == success);
}

TEST_CASE("a malformed address is refused by listen and connect, and quoted") {
  hr::AnyNode node = make_node<TcpNode>({});
  for (const char* text :
       {"", " ", "127.0.0.1", "127.0.0.1:", ":7000", "7000", "127.0.0.1:65536", "127.0.0.1:-1",
        "127.0.0.1:http", "127.0.0.1:70 00", "127.0.0.1:7000x", "::1:7000", "[::1]", "[::1:7000",
        "tcp://127.0.0.1:7000", "127.0.0.1:7000,", ",127.0.0.1:7000"}) {
    INFO(text);
    for (const Thrown& error :
         {thrown_by([&] { return node.listen(text); }), thrown_by([&] { return node.connect(text); })}) {
      CHECK(error.code == hr::Errc::bad_address);
      CHECK(contains(error.text, text));
    }
  }
}

TEST_CASE("port 0 cannot be dialled") {
  hr::AnyNode node = make_node<TcpNode>({});
  CHECK(thrown_by([&] { return node.connect("127.0.0.1:0"); }).code == hr::Errc::bad_address);
}

TEST_CASE("a list that cannot all be bound leaves nothing bound") {
  Hub hub{Backend::of<TcpNode>()};
  const std::string taken = hub.listener.address();
  const std::string spare = "127.0.0.2:" + port_of(taken);
  CHECK(thrown_by([&] { return hub.node.listen(spare + "," + taken); }).code == std::errc::address_in_use);
  CHECK(hub.node.listen(spare).address() == spare);
}

TEST_CASE("an option that cannot be used is named") {
  const auto check_refused = [](const hr::Options& options, const char* name) {
    INFO(name);
    const Thrown error = thrown_by([&] { return make_node<TcpNode>(options); });
    CHECK(error.code == hr::Errc::bad_option);
    CHECK(contains(error.text, name));
  };
  check_refused({.handshake_timeout = 0s}, "handshake_timeout");
  check_refused({.host_timeout = 1s}, "host_timeout");
  check_refused({.cancel_grace = -1s}, "cancel_grace");
  check_refused({.max_spin = -1s}, "max_spin");
  check_refused({.max_announcements = 0}, "max_announcements");
  constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();
  for (const double budget : {-0.1, 1.1, not_a_number})
    check_refused({.schedule = {.cpu_budget = budget}}, "cpu_budget");
  for (const double share : {-1.0, 1e10, not_a_number})
    check_refused({.schedule = {.mode = hr::ScheduleMode::weighted, .shares = {1, share}}}, "shares");
  check_refused({.schedule = {.shares = {1, 2}}}, "ScheduleMode::weighted");
  check_refused({.schedule = {.rail_timeout = 0s}}, "rail_timeout");
  check_refused({.schedule = {.rail_timeout = 25h}}, "rail_timeout");
}

TEST_CASE("the most extreme options still work") {
  Backend chosen = GENERATE(false, true) ? Backend::of<ShmNode>() : Backend::of<TcpNode>();
  constexpr auto longest = std::chrono::nanoseconds::max();
  chosen.options = {.handshake_timeout = longest,
                    .host_timeout = longest,
                    .cancel_grace = longest,
                    .max_spin = 0s,
                    .max_unread_bytes = 0,
                    .max_announcements = 1};
  Link link{chosen};
  for (const std::size_t size : {std::size_t{0}, small, large}) CHECK(link.carries(size));
}

TEST_CASE("connections leave from local_address") {
  Backend chosen = Backend::of<TcpNode>();
  chosen.listen = "127.0.0.1:0,127.0.0.2:0";
  const bool one_each = GENERATE(false, true);
  chosen.options.local_address = one_each ? "127.0.0.5, 127.0.0.6" : " 127.0.0.5 ";
  Link link{chosen};
  const hr::ChannelStats stats = link.rx.stats();
  REQUIRE(stats.rails.size() == 2);
  CHECK(host_of(stats.rails[0].address) == "127.0.0.5");
  CHECK(host_of(stats.rails[1].address) == (one_each ? "127.0.0.6" : "127.0.0.5"));
}

}  // namespace
}  // namespace test
