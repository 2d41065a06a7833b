// The limits of docs/limits.md, each under a cap on memory and CPU time.
#include <sys/mman.h>

#include <fstream>
#include <headrace/channel/wire/hello.hpp>
#include <headrace/memory/mapping.hpp>

#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/nodes.hpp"
#include "support/process.hpp"
#include "support/runner.hpp"
#include "support/socket.hpp"

namespace test {
namespace {

// No time limit ends a handshake within a test, so each refusal is the limit's own.
Backend unhurried(bool on_shm = false) {
  Backend chosen = on_shm ? Backend::of<ShmNode>() : Backend::of<TcpNode>();
  chosen.options.handshake_timeout = 2 * patience();
  return chosen;
}

// Holds connections to the hub that go no further than a hello, or not as far.
Child start_crowd(Hub& hub, std::size_t count, bool with_hello) {
  const std::string address = hub.listener.address();
  Child crowd{[&](const Line& parent) {
    allow_descriptors(open_descriptors().size() + count + 64);
    std::vector<Socket> sockets;
    while (sockets.size() < count) {
      const hr::detail::Hello hello{.secret = {sockets.size() + 1, 0}};
      const Socket& socket = sockets.emplace_back(Socket::connected(address));
      if (with_hello) socket.write({reinterpret_cast<const char*>(&hello), sizeof hello});
    }
    parent.say();
    parent.hear();
  }};
  crowd.line().hear(hub.node);
  return crowd;
}

void await_refusals(Hub& hub, std::uint64_t count) {
  repeat_until([&] {
    hub.node.poll(1ms);
    return hub.listener.stats().refused >= count;
  });
  EXPECT(hub.listener.stats().refused == count);
}

TEST_CASE("past the limit on handshakes the oldest is dropped and told why, and a real peer gets in") {
  const std::size_t descriptors = GENERATE(64U, 8400U);
  const std::size_t limit = std::min<std::size_t>(4096, descriptors / 2);
  check_in_child([&] {
    allow_descriptors(descriptors);
    Hub hub{unhurried()};
    hr::AnyNode slow_node = hub.backend.node();
    cap_memory_and_time(8 * mib);
    // This opens the connection, and the hello would go with the next poll.
    hr::Channel slow = slow_node.connect(hub.listener.address());
    EXPECT(!slow_node.arm());
    const Child crowd = start_crowd(hub, limit + 9, false);
    await_refusals(hub, 10);
    EXPECT(contains(hub.listener.stats().last_refusal, "waiting to shake hands"));
    EXPECT(slow.ready().wait(patience()).error == std::errc::connection_refused);
    EXPECT(contains(slow.stats().reason, "waiting to shake hands"));
    EXPECT(hub.spawn_idle().channel.stats().state == hr::ChannelState::open);
  });
}

TEST_CASE("strangers leave the last descriptors to the open channels") {
  check_in_child([] {
    allow_descriptors(128);
    Hub hub{unhurried(true)};
    Peer peer = hub.spawn([](Remote& remote) {
      remote.serve();
      const hr::Buffer source = filled(remote.node, large, 1);
      EXPECT_OK(remote.channel.send(tag, source).wait(patience()));
    });
    std::vector<Descriptor> others;
    while (others.empty() || others.back().get() < 90) others.emplace_back(::dup(STDERR_FILENO));
    const Child crowd = start_crowd(hub, 100, false);
    repeat_until([&] {
      hub.node.poll(1ms);
      return hub.listener.stats().refused >= 60;
    });
    EXPECT(open_descriptors().size() <= 128 - 8);

    peer.process.line().say();
    Bytes destination(large);
    EXPECT_OK(peer.channel.recv(tag, destination).wait(patience()));
    EXPECT(matches(destination, 1));
  });
}

TEST_CASE("past 4,096 channels that wait to be accepted, a dialler is told so") {
  check_in_child([] {
    allow_descriptors(8400);
    Hub hub{unhurried()};
    cap_memory_and_time(64 * mib);
    Child crowd = start_crowd(hub, 4096 + 1, true);
    await_refusals(hub, 1);
    hr::Channel late = hub.node.connect(hub.listener.address());
    EXPECT(late.ready().wait(patience()).error == std::errc::connection_refused);
    EXPECT(contains(late.stats().reason, "too many channels"));

    crowd.kill();
    await_refusals(hub, 4096 + 2);
    EXPECT_OK(hub.node.connect(hub.listener.address()).ready().wait(patience()));
  });
}

TEST_CASE("a listener with no descriptor left tells its diallers, and serves the channels that it has") {
#ifdef HEADRACE_SANITIZED
  return skip("UBSan opens a pipe to check a virtual call, and reports a false error when it cannot");
#endif
  const Backend chosen = unhurried(GENERATE(false, true));
  // One runs out at a set-up socket, and the other at a rail.
  const std::size_t descriptors = GENERATE(64U, 65U);
  check_in_child([&] {
    cap_memory_and_time(32 * mib);
    Child server{[&](const Line& parent) {
      limit_descriptors(descriptors);
      Hub hub{chosen};
      parent.say(hub.listener.address());
      hr::Channel first = accept_from(hub.listener);
      parent.hear(hub.node);
      EXPECT_OK(first.send(tag, pattern(small, 1)).wait(patience()));
      while (hub.listener.try_accept()) {
      }
      parent.say();
      parent.hear(hub.node);
    }};
    const std::string address = server.line().hear();
    hr::AnyNode node = chosen.node();
    std::vector<hr::Channel> channels;
    for (int refusals = 0; refusals < 3;) {
      hr::Channel channel = node.connect(address);
      if (channel.ready().wait(patience()).error) {
        const std::string reason = channel.stats().reason;
        expect(contains(reason, "ulimit -n"), reason.c_str(), __FILE__, __LINE__);
        ++refusals;
      } else {
        channels.push_back(std::move(channel));
      }
    }
    EXPECT(channels.size() >= 20);

    server.line().say();
    Bytes message(small);
    EXPECT_OK(channels.front().recv(tag, message).wait(patience()));
    server.line().hear();
    EXPECT_OK(node.connect(address).ready().wait(patience()));
  });
}

TEST_CASE("a list holds 16 addresses, and no more") {
  check_in_child([] {
    cap_memory_and_time(32 * mib);
    Backend chosen = unhurried();
    for (int count = 1; count < 16; ++count) chosen.listen += ",127.0.0.1:0";
    Link link{chosen};
    EXPECT(link.tx.stats().rails.size() == 16 && link.carries(large));
    const std::string longer = link.listener.address() + "," + first_address(link.listener.address());
    const Thrown error = thrown_by([&] { return link.tx_node.connect(longer); });
    EXPECT_CODE(error.code, hr::Errc::bad_address);
    EXPECT(contains(error.text, "at most 16"));
  });
}

TEST_CASE("sends of different tags use up the default credit and announcements, and the next is refused") {
  const Backend chosen = unhurried(GENERATE(false, true));
  check_in_child([&] {
    cap_memory_and_time(96 * mib);
    Link link{chosen};
    // An empty message takes 64 bytes of credit.
    const std::size_t count = chosen.options.max_unread_bytes / 64 + chosen.options.max_announcements;
    const std::span<std::byte> nothing;
    std::vector<hr::Request> sends;
    sends.reserve(count);
    while (sends.size() < count) sends.push_back(link.tx.send(hr::Tag{sends.size()}, nothing));
    EXPECT_CODE(link.finish(link.tx.send(tag, nothing)).error, hr::Errc::too_many_announcements);
    EXPECT_OK(link.finish(link.rx.recv(hr::Tag{count - 1}, nothing)));
    EXPECT_OK(link.finish(sends.back()));
  });
}

TEST_CASE("a list may have 100,000 slices, and a channel as many windows") {
  const Backend chosen = unhurried(GENERATE(false, true));
  check_in_child([&] {
    constexpr std::size_t count = 100'000;
    cap_memory_and_time(64 * mib);
    Link link{chosen};
    hr::Buffer source = filled(link.tx_node, 8 * count, 1);
    hr::Buffer destination = link.rx_node.allocate(8 * count);
    std::vector<hr::Slice> from;
    std::vector<hr::Slice> to;
    std::vector<hr::Window> windows;
    for (std::size_t offset = 0; offset < 8 * count; offset += 8) {
      from.push_back(source.slice(offset, 8));
      to.push_back(destination.slice(offset, 8));
      windows.push_back(link.rx.expose(to.back()));
    }
    const hr::Request send = link.tx.send(tag, from);
    EXPECT_OK(link.finish(link.rx.recv(tag, to)));
    EXPECT(matches(destination, 1));
    EXPECT_OK(link.finish(link.tx.write(windows.back().token(), 0, pattern(8, 2))));
    EXPECT(matches(to.back(), 2));
  });
}

std::size_t count_mapped_memfds() {
  std::ifstream maps{"/proc/self/maps"};
  std::size_t count = 0;
  for (std::string line; std::getline(maps, line);) count += contains(line, "memfd:headrace") ? 1U : 0U;
  return count;
}

TEST_CASE("among many Shm channels, an idle one still has its peer unmap a buffer that is freed") {
  Link link{Backend::of<ShmNode>()};
  std::vector<hr::Channel> others;
  while (others.size() < 24) {
    others.push_back(link.tx_node.connect(link.listener.address()));
    others.push_back(link.accept());
  }
  Bytes destination(large);
  const std::size_t before = count_mapped_memfds();
  hr::Buffer source = filled(link.tx_node, large, 1);
  hr::Request send = link.tx.send(tag, source);
  REQUIRE(link.finish(link.rx.recv(tag, destination)).error == success);
  REQUIRE(link.finish(send).error == success);
  link.poll_until([&] { return link.tx_node.arm(); });
  CHECK(count_mapped_memfds() == before + 2);
  destroy(source);
  link.poll_until([&] { return count_mapped_memfds() == before; });
}

// A sanitizer maps terabytes.
#ifndef HEADRACE_SANITIZED

TEST_CASE(
    "under `ulimit -v`, a Shm peer's large buffer is read without a mapping, and closed when it is freed") {
  // The first leaves no room for the buffer, and the second too little beside it.
  const std::size_t spare = GENERATE(32 * mib, 300 * mib);
  check_in_child([&] {
    Link link{Backend::of<ShmNode>()};
    hr::Buffer source = link.tx_node.allocate(256 * mib);
    const Bytes sent = pattern(large, 1);
    constexpr std::size_t offset = 100 * mib + 3;
    std::ranges::copy(sent, source.bytes().subspan(offset).begin());
    Bytes destination(large);
    EXPECT(link.carries());
    const std::size_t mappings = count_mapped_memfds();
    const std::size_t descriptors = open_descriptors().size();
    limit_resource(RLIMIT_AS, status_bytes("VmSize") + spare);

    hr::Request send = link.tx.send(tag, source.slice(offset, large));
    EXPECT_OK(link.finish(link.rx.recv(tag, destination)));
    EXPECT_OK(link.finish(send));
    EXPECT(destination == sent);
    EXPECT(count_mapped_memfds() == mappings);
    EXPECT(std::ranges::any_of(link.rx.stats().fallbacks,
                               [](const hr::Fallback& each) { return contains(each.reason, "ulimit -v"); }));
    destroy(source);
    link.poll_until([&] { return open_descriptors().size() == descriptors - 1; });
  });
}

#endif

TEST_CASE("a peer's memfd is mapped only if it can lose no page") {
  using hr::detail::PeerAccess;
  const auto is_mapped = [](int seals, PeerAccess access = PeerAccess::read) {
    const auto file =
        hr::detail::Fd::open([] { return ::memfd_create("peer", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
    checked(::ftruncate(file.get(), 4096), "ftruncate");
    checked(::fcntl(file.get(), F_ADD_SEALS, seals), "fcntl");
    return static_cast<bool>(hr::detail::SealedMemory::view(file, access));
  };
  CHECK_FALSE(is_mapped(F_SEAL_SHRINK));
  CHECK_FALSE(is_mapped(F_SEAL_FUTURE_WRITE));
  CHECK(is_mapped(F_SEAL_SHRINK | F_SEAL_FUTURE_WRITE));
  CHECK_FALSE(is_mapped(0, PeerAccess::write));
  CHECK_FALSE(is_mapped(F_SEAL_SHRINK | F_SEAL_FUTURE_WRITE, PeerAccess::write));
  CHECK(is_mapped(F_SEAL_SHRINK, PeerAccess::write));
}

}  // namespace
}  // namespace test
