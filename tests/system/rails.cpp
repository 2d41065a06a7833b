// Two real Tcp rails, one of which is lost and comes back.
#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/namespaces.hpp"
#include "support/nodes.hpp"
#include "support/relay.hpp"

namespace test {
namespace {

// Numbered messages, small and large. The tag gives the number.
constexpr std::size_t batch_length = 8;

std::size_t numbered_size(std::uint64_t number) { return number % 2 == 0 ? large : number % small; }

// Posts the next few messages, and a flush.
struct Batch {
  Batch(hr::Channel& channel, std::uint64_t& last) {
    while (sources.size() < batch_length) {
      ++last;
      sources.push_back(pattern(numbered_size(last), last));
      requests.push_back(channel.send(hr::Tag{last}, std::span{sources.back()}));
    }
    requests.push_back(channel.flush());
  }

  std::vector<Bytes> sources;
  std::vector<hr::Request> requests;
};

void check_numbered(const hr::Result& got, const Bytes& destination, std::uint64_t number) {
  EXPECT_OK(got);
  EXPECT(got.tag == hr::Tag{number} && got.size == numbered_size(number));
  EXPECT(matches(std::span{destination}.first(got.size), number));
}

// Runs `carry` until the rail has been given up, and after `heal` until it has carried payload again.
void outlive(const hr::Channel& channel, std::size_t lost, const std::function<void()>& carry,
             const std::function<void()>& heal) {
  const auto rail = [&] { return channel.stats().rails.at(lost); };
  repeat_until([&] {
    carry();
    return rail().failovers != 0;
  });
  carry();
  heal();
  const std::uint64_t before = rail().bytes_sent;
  repeat_until([&] {
    carry();
    return rail().bytes_sent > before + large;
  });
  EXPECT(channel.stats().rails.at(1 - lost).failovers == 0);
}

struct TwoRelays final : Route {
  std::string lead_to(const std::string& target) override {
    return relays[0].lead_to(target) + "," + relays[1].lead_to(target.substr(target.find(',') + 1));
  }

  void poll() override {
    for (Relay& relay : relays) relay.poll();
  }

  std::array<Relay, 2> relays;
};

TEST_CASE("a rail that a relay holds or resets in mid-transfer loses nothing, and is rebuilt") {
  const std::size_t lost = GENERATE(as<std::size_t>{}, 0, 1);
  const bool resets = GENERATE(false, true);
  CAPTURE(lost, resets);
  Backend chosen = Backend::of<TcpNode>();
  chosen.listen = "127.0.0.1:0,127.0.0.2:0";
  chosen.options.schedule.mode = hr::ScheduleMode::weighted;  // so that the rail is sure to be in use
  TwoRelays route;
  Relay& relay = route.relays.at(lost);
  Link link{chosen, &route};
  std::uint64_t sent = 0;
  std::uint64_t received = 0;
  Bytes destination(large);
  bool reset_due = resets;
  const auto carry = [&] {
    Batch batch{link.tx, sent};
    while (received < sent) {
      hr::Request receive = link.rx.recv(hr::any_tag, std::span{destination});
      link.poll_until([&] {
        if (relay.holding() && std::exchange(reset_due, false)) relay.reset();
        return receive.test();
      });
      check_numbered(receive.wait(0s), destination, ++received);
    }
    EXPECT_CODE(link.finish_all(batch.requests), success);
  };
  carry();
  relay.hold_after(large / 3);
  outlive(link.tx, lost, carry, [&] { relay.release(); });
  CHECK(link.finish(link.tx.close()).error == success);
  CHECK(link.rx.stats().messages_received == sent);
}

// This process and a far host, joined by two veths. The far host checks the messages that it gets.
struct TwoVeths {
  TwoVeths() {
    ip({"link", "add", devices[1], "type", "veth", "peer", "name", "far2", "netns",
        std::to_string(far.pid())});
    ip({"address", "add", "198.51.100.1/24", "dev", devices[1]});
    ip({"link", "set", devices[1], "up"});
    far.line().say();
    channel = node.connect(far.line().hear());
    EXPECT_OK(channel.ready().wait(patience()));
    repeat_until([&] {
      carry();
      return channel.stats().rails.size() == 2;
    });
  }

  static void run_far_host(const Line& near) {
    near.hear();
    ip({"address", "add", hosts[1] + "/24", "dev", "far2"});
    ip({"link", "set", "far2", "up"});
    hr::AnyNode own = make_node<TcpNode>({.trust_network = true});
    hr::Listener listener = own.listen(hosts[0] + ":0," + hosts[1] + ":0");
    near.say(listener.address());
    hr::Channel accepted = accept_from(listener);
    Bytes destination(large);
    for (std::uint64_t number = 1;; ++number) {
      const hr::Result got = accepted.recv(hr::any_tag, std::span{destination}).wait(patience());
      if (got.error == hr::Errc::closed) return near.say(std::to_string(number - 1));
      check_numbered(got, destination, number);
    }
  }

  void carry() {
    Batch batch{channel, sent};
    for (hr::Request& request : batch.requests) EXPECT_OK(request.wait(patience()));
  }

  // Packets go to a hardware address that nobody has, so they vanish and neither end is told.
  static void cut(std::size_t rail) {
    ip({"neighbour", "replace", hosts.at(rail), "lladdr", "02:00:00:00:00:01", "dev", devices.at(rail)});
  }

  static void heal(std::size_t rail) { ip({"neighbour", "delete", hosts.at(rail), "dev", devices.at(rail)}); }

  void finish() {
    EXPECT_OK(channel.close().wait(patience()));
    EXPECT(far.line().hear() == std::to_string(sent));
    far.join();
  }

  static inline const std::array<std::string, 2> hosts{far_host, "198.51.100.2"};
  static inline const std::array<std::string, 2> devices{"near", "near2"};

  Child far = start_far_host(&run_far_host);
  // Both rails share this CPU, so the default mode may rightly leave one of them idle.
  hr::AnyNode node = make_node<TcpNode>({.schedule = {.mode = hr::ScheduleMode::weighted}});
  hr::Channel channel;
  std::uint64_t sent = 0;
};

TEST_CASE("between hosts, a black-holed rail loses nothing, and returns when it heals") {
  const std::size_t lost = GENERATE(as<std::size_t>{}, 0, 1);
  CAPTURE(lost);
  check_in_child([&] {
    TwoVeths net;
    TwoVeths::cut(lost);
    outlive(net.channel, lost, [&] { net.carry(); }, [&] { TwoVeths::heal(lost); });
    net.finish();
  });
}

TEST_CASE("between hosts, a frozen peer loses no rail") {
  check_in_child([] {
    TwoVeths net;
    Batch batch{net.channel, net.sent};
    EXPECT_OK(batch.requests[1].wait(patience()));  // so that it freezes in mid-transfer
    net.far.freeze();
    Batch later{net.channel, net.sent};
    EXPECT_CODE(later.requests.back().wait(1s).error, hr::Errc::timed_out);
    net.far.thaw();
    EXPECT_OK(later.requests.back().wait(patience()));
    for (const hr::RailStats& rail : net.channel.stats().rails) EXPECT(rail.failovers == 0);
    net.finish();
  });
}

}  // namespace
}  // namespace test
