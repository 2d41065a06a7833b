// Tcp rails whose packets are dropped or held up, on a loopback of the test's own.
#include <sys/epoll.h>

#include <cstdlib>

#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/namespaces.hpp"
#include "support/nodes.hpp"
#include "support/process.hpp"

namespace test {
namespace {

// Call this only in a network of the test's own.
void tc(const std::string& arguments) {
  if (std::system(("PATH=$PATH:/usr/sbin:/sbin tc " + arguments).c_str()) != 0)
    throw Unsupported{"tc " + arguments + " fails here"};
}

// Packets to 127.0.0.2 all but stop in a queue, and the others pass it by.
void slow_down_second_address() {
  tc("qdisc add dev lo root handle 1: htb");
  tc("class add dev lo parent 1: classid 1:1 htb rate 800bit quantum 9000");
  nft("add table ip t; add chain ip t c { type filter hook output priority 0; }; "
      "add rule ip t c ip daddr 127.0.0.2 meta priority set 1:1");
}

void enter_network_with_jumbo_frames() {
  enter_empty_network();
  ip({"link", "set", "lo", "mtu", "9000", "gso_max_segs", "1"});
}

// The kernel ends the outage, so that a busy machine does not lengthen it.
void drop_large_packets(Millis time = 1h) {
  nft("add table ip t; add set ip t hosts { type ipv4_addr; flags timeout; }; "
      "add chain ip t c { type filter hook input priority 0; }; "
      "add rule ip t c ip daddr @hosts meta length > 1500 drop; "
      "add element ip t hosts { 127.0.0.1 timeout " +
      std::to_string(time.count()) + "ms }");
}

Backend impatient_tcp() {
  Backend chosen = Backend::of<TcpNode>();
  chosen.options.host_timeout = 2s;
  return chosen;
}

Backend zero_copy_tcp() {
  if (const std::string why = why_no_io_uring(); !why.empty()) throw Unsupported{why};
  if (!kernel_is_at_least(6, 0)) throw Unsupported{"SEND_ZC needs Linux 6.0"};
  Backend chosen = Backend::of<TcpNode>();
  chosen.options.tcp.zero_copy = hr::TcpZeroCopy::always;
  return chosen;
}

// All of a user's processes share the limit, and other tests may be running.
void require_locked_memory(const hr::Channel& sender) {
  if (fallback_about(sender.stats(), "ulimit -l")) throw Unsupported{"the memlock limit is used up"};
}

// A rail that seems slow gets chunks that are too small for SEND_ZC, and a busy machine makes it seem so.
void warm_up_second_rail(Link& link) {
  for (int tries = 0; tries < 50; ++tries) {
    EXPECT(link.carries(8 * large));
    link.settle();
    if (link.tx.stats().rails.at(1).rate > 200e6) return;
  }
  throw Unsupported{"loopback is too slow here for large chunks"};
}

// Polls both nodes without keeping a core busy.
void doze_until(Link& link, const std::function<bool()>& done) {
  repeat_until([&] {
    link.tx_node.poll(1ms);
    link.rx_node.poll(1ms);
    return done();
  });
}

TEST_CASE("a path that drops large packets fails the channel at both ends, which name the MTU") {
  const std::size_t size = GENERATE(as<std::size_t>{}, 4 * kib, large);
  CAPTURE(size);
  check_in_child([&] {
    enter_network_with_jumbo_frames();
    drop_large_packets();
    Link link{impatient_tcp()};
    EXPECT(link.carries(100));
    Bytes bytes(size);
    const Stopwatch watch;
    const hr::Request send = link.tx.send(tag, std::span{bytes});
    hr::Request receive = link.rx.recv(tag, std::span{bytes});
    doze_until(link, [&] { return receive.test(); });
    EXPECT(watch.elapsed() >= 2s && watch.elapsed() < 6s);
    EXPECT(receive.wait().error);
    EXPECT_CODE(link.tx.stats().error, hr::Errc::host_lost);
    EXPECT(contains(link.tx.stats().reason, "MTU") && contains(link.rx.stats().reason, "MTU"));
  });
}

TEST_CASE("a rail survives a stall that is a little shorter than host_timeout") {
  check_in_child([] {
    enter_network_with_jumbo_frames();
    Link link{impatient_tcp()};
    const Bytes source = pattern(large, 1);
    Bytes destination(large);
    const Stopwatch watch;
    // The kernel makes its last attempt before the timeout within this time.
    drop_large_packets(1700ms);
    const hr::Request send = link.tx.send(tag, std::span{source});
    hr::Request receive = link.rx.recv(tag, std::span{destination});
    doze_until(link, [&] { return receive.test(); });
    EXPECT(watch.elapsed() > 1600ms);
    EXPECT_OK(receive.wait());
    EXPECT(destination == source);
  });
}

TEST_CASE("once its output is acknowledged, a rail wakes its node no more") {
  Link link{impatient_tcp()};
  REQUIRE(link.carries(large));
  const Stopwatch watch;
  doze_until(link, [&] { return watch.elapsed() > 800ms; });
  repeat_until([&] { return !link.tx_node.poll() && link.tx_node.arm(); });
  CHECK_FALSE(readable(link.tx_node.fd(), 600ms));
}

TEST_CASE("a request does not end while the kernel may still read its source, and the node runs meanwhile") {
  enum class Ending : std::uint8_t { cancel, revoke, drop_channel, drop_node };
  const Ending ending = GENERATE(Ending::cancel, Ending::revoke, Ending::drop_channel, Ending::drop_node);
  CAPTURE(ending);
  check_in_child([&] {
    Backend chosen = zero_copy_tcp();
    chosen.options.cancel_grace = 0s;
    enter_network_with_jumbo_frames();
    Backend with_shm = Backend::of<ShmTcpNode>();
    with_shm.options = chosen.options;
    Link link{with_shm, chosen};
    // The node's other channel is on Shm, and so passes by the queue.
    hr::Listener listener = link.tx_node.listen(chosen.listen);
    hr::Channel local = link.tx_node.connect(listener.address());
    hr::Channel accepted = accept_from(listener);
    Bytes note(large);
    hr::Buffer source = filled(link.tx_node, 64 * kib + 1, 1);
    Bytes destination(source.size());
    hr::Window window = link.tx.expose(source);
    // This queue takes two seconds over the payload, and a reset does not empty it.
    tc("qdisc add dev lo root tbf rate 220kbit burst 10kb limit 1mb");
    hr::Request send;
    if (ending != Ending::revoke) send = link.tx.send(tag, source);
    hr::Request receive = ending == Ending::revoke ? link.rx.read(window.token(), 0, std::span{destination})
                                                   : link.rx.recv(tag, std::span{destination});
    link.poll_until([&] { return touched(destination); });
    require_locked_memory(link.tx);

    const Bytes news = pattern(large, 3);
    const hr::Request bystander = local.send(tag, std::span{news});
    const hr::Request noted = accepted.recv(tag, std::span{note});
    switch (ending) {
      case Ending::cancel: EXPECT_CODE(send.cancel().error, hr::Errc::cancelled); break;
      case Ending::revoke: window.revoke(); break;
      case Ending::drop_channel: destroy(link.tx); break;
      case Ending::drop_node: destroy(link.tx_node); break;
    }
    fill(source, 2);
    EXPECT(ending == Ending::drop_node || accepted.stats().messages_received == 1);
    EXPECT(link.finish(receive).error || matches(destination, 1));
    EXPECT(!send || send.wait(0s).error != hr::Errc::timed_out);
  });
}

TEST_CASE("sends outlive a failed rail of several, whose queue still holds their packets") {
  // A write's notice arrives meanwhile, since the bytes are in place.
  const bool writing = GENERATE(false, true);
  CAPTURE(writing);
  check_in_child([&] {
    Backend chosen = zero_copy_tcp();
    chosen.listen = "127.0.0.1:0,127.0.0.2:0";
    // Otherwise the second rail may go on standby, since it adds nothing on loopback.
    chosen.options.schedule.mode = hr::ScheduleMode::weighted;
    enter_network_with_jumbo_frames();
    Link link{chosen};
    warm_up_second_rail(link);
    slow_down_second_address();
    const hr::Buffer source = filled(link.tx_node, 8 * large, 1);
    Bytes destination(source.size());
    const hr::Window window = link.rx.expose(destination);
    hr::Request send = writing ? link.tx.write(window.token(), 0, source, {tag}) : link.tx.send(tag, source);
    EXPECT_OK(link.finish(link.rx.recv(tag, std::span{destination})));
    EXPECT(matches(destination, 1));
    EXPECT(link.tx.stats().rails.at(1).failovers != 0);

    link.settle();
    require_locked_memory(link.tx);
    EXPECT(!send.test());
    EXPECT(link.carries());
    // Removing the queue frees its packets.
    tc("qdisc delete dev lo root");
    EXPECT_OK(link.finish(send));
  });
}

TEST_CASE("SEND_ZC is still in use after the memlock limit has refused some") {
  check_in_child([] {
    const Backend chosen = zero_copy_tcp();
    limit_locked_memory(768 * kib);
    Link link{chosen};
    EXPECT(link.carries(8 * large));
    if (!contains(link.tx.stats().rails.at(0).detail, "io_uring")) throw Unsupported{"the limit is used up"};
    EXPECT(fallback_about(link.tx.stats(), "ulimit -l"));
    EXPECT(contains(link.tx.stats().rails.at(0).detail, "SEND_ZC"));
  });
}

TEST_CASE("a node on TcpIo::epoll never interrupts the caller's own epoll_wait") {
  check_in_child([] {
    Backend chosen = Backend::of<TcpNode>();
    chosen.options.tcp = {.io = hr::TcpIo::epoll, .zero_copy = hr::TcpZeroCopy::always};
    EXPECT(Link{chosen}.carries(large));
    const Descriptor epoll{checked(::epoll_create1(EPOLL_CLOEXEC), "epoll_create1")};
    epoll_event event{};
    EXPECT(::epoll_wait(epoll.get(), &event, 1, 100) == 0);
  });
}

}  // namespace
}  // namespace test
