// The limits that containers impose.
#include <sched.h>
#include <sys/resource.h>

#include <filesystem>

#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/namespaces.hpp"
#include "support/nodes.hpp"
#include "support/process.hpp"
#include "support/runner.hpp"
#include "support/tight_hosts.hpp"

namespace test {
namespace {

Peer spawn_echo(Hub& hub) {
  return hub.spawn([](Remote& remote) {
    give_echo(remote.node, remote.channel);
    remote.serve();
  });
}

TEST_CASE("where io_uring is forbidden, Tcp runs on epoll and says so") {
  check_in_child([] {
    forbid_io_uring();
    Link link{Backend::of<TcpNode>()};
    EXPECT(link.carries(small) && link.carries(large));
    const hr::TransportReport report = link.tx_node.report().at(0);
    EXPECT(report.usable);
    EXPECT(contains(report.detail, "epoll"));
    for (const hr::ChannelStats& stats : {link.tx.stats(), link.rx.stats()}) {
      EXPECT(contains(stats.rails.at(0).detail, "epoll"));
      EXPECT(contains(fallback_about(stats, "io_uring").value_or(""), "forbidden"));
    }
  });
}

TEST_CASE("where io_uring is forbidden but demanded, Tcp is unusable and says why") {
  check_in_child([] {
    forbid_io_uring();
    const hr::Options options{.tcp = {.io = hr::TcpIo::io_uring}};
    const Thrown error = thrown_by([&] { return make_node<TcpNode>(options); });
    EXPECT_CODE(error.code, hr::Errc::no_transport);
    EXPECT(contains(error.text, "seccomp") && contains(error.text, "TcpIo::automatic"));

    const std::vector<hr::TransportReport> report = make_node<ShmTcpNode>(options).report();
    EXPECT(report.at(0).usable && !report.at(1).usable);
    EXPECT(contains(report.at(1).detail, "io_uring"));
  });
}

TEST_CASE("a limit on the size of files kills no process, and Shm says what it costs") {
  check_in_child([] {
    const auto limit_files = [](std::size_t size) {
      const rlimit limit{size, size};
      checked(::setrlimit(RLIMIT_FSIZE, &limit), "setrlimit");
    };
    limit_files(16 * mib);
    Link roomy{Backend::of<ShmNode>()};
    EXPECT(roomy.carries(20 * mib));
    limit_files(64 * kib);
    Link tight{Backend::of<ShmTcpNode>()};
    EXPECT(tight.carries(large));
    EXPECT(fallback_about(tight.tx.stats(), "ulimit -f") || fallback_about(tight.rx.stats(), "ulimit -f"));
  });
}

TEST_CASE("two ordinary processes with a 64 KiB memlock limit exchange large messages") {
  Backend chosen = GENERATE(false, true) ? Backend::of<ShmNode>() : Backend::of<TcpNode>();
  // io_uring charges rings and zero-copy sends to the user, across all of that user's processes.
  chosen.options.tcp.zero_copy = GENERATE(hr::TcpZeroCopy::automatic, hr::TcpZeroCopy::always);
  check_in_child([&] {
    limit_locked_memory(64 * kib);
    Hub hub{chosen};
    Peer peer = spawn_echo(hub);
    ask_echo(hub.node, peer.channel);
  });
}

TEST_CASE("Shm needs no room in /dev/shm, and a killed peer leaves nothing there") {
  check_in_child([] {
    shrink_dev_shm();
    Hub hub{Backend::of<ShmNode>()};
    Peer peer = hub.spawn([](Remote& remote) {
      EXPECT_OK(remote.channel.send(tag, filled(remote.node, bulk, 1)).wait(patience()));
      remote.serve();
    });
    hr::Buffer destination = hub.node.allocate(bulk);
    EXPECT_OK(peer.channel.recv(tag, destination).wait(patience()));
    EXPECT(matches(destination.bytes(), 1));
    peer.process.kill();
    EXPECT(std::filesystem::is_empty("/dev/shm"));
  });
}

TEST_CASE("a peer in its own user, PID and mount namespaces is reached, and its death is noticed") {
  check_in_child([] {
    Hub hub{Backend::of<ShmTcpNode>()};
    const std::string address = hub.listener.address();
    Child container{[&](const Line& host) {
      enter_namespaces(CLONE_NEWPID | CLONE_NEWNS);
      Child init{[&](const Line& outside) {
        EXPECT(::getpid() == 1);
        hr::AnyNode node = hub.backend.node();
        hr::Channel channel = node.connect(address);
        give_echo(node, channel);
        outside.hear(node);
      }};
      host.say("started");
      host.hear();
      init.kill();
    }};
    container.line().hear();
    hr::Channel channel = accept_from(hub.listener);
    ask_echo(hub.node, channel);
    const hr::ChannelStats stats = channel.stats();
    EXPECT(stats.rails.at(0).transport == "shm" || fallback_about(stats, "shm"));

    container.line().say();
    container.join();
    Bytes idle(small);
    EXPECT_CODE(channel.recv(tag, std::span{idle}).wait(scaled(1s)).error, hr::Errc::peer_lost);
  });
}

TEST_CASE("on each tight host, two ordinary processes exchange small and large messages") {
  const TightHost host = GENERATE(from_range(tight_hosts()));
  const bool on_shm = GENERATE(false, true);
  CAPTURE(host.name, on_shm);
  Backend chosen = on_shm ? Backend::of<ShmNode>() : Backend::of<TcpNode>();
  chosen.options.tcp.zero_copy = hr::TcpZeroCopy::always;
  // More buffers than descriptors, and more bytes than /dev/shm or locked memory holds.
  constexpr std::size_t count = 100;
  constexpr std::size_t size = 64 * kib;
  const auto serve = [&](const Line& parent) {
    Hub hub{chosen};
    parent.say(hub.listener.address());
    hr::Channel channel = accept_from(hub.listener);
    for (int round = 0; round < 3; ++round) give_echo(hub.node, channel);
    std::vector<hr::Buffer> kept;
    for (std::size_t seed = 0; seed < count; ++seed) {
      EXPECT_OK(channel.recv(tag, kept.emplace_back(hub.node.allocate(size))).wait(patience()));
      EXPECT(matches(kept.back(), seed));
    }
    EXPECT_OK(channel.close().wait(patience()));
  };
  const auto call = [&](const std::string& address) {
    hr::AnyNode node = chosen.node();
    hr::Channel channel = node.connect(address);
    for (int round = 0; round < 3; ++round) ask_echo(node, channel);
    std::vector<hr::Buffer> kept;
    std::vector<hr::Request> sends;
    sends.reserve(count);
    for (std::size_t seed = 0; seed < count; ++seed)
      sends.push_back(channel.send(tag, kept.emplace_back(filled(node, size, seed))));
    for (hr::Request& send : sends) EXPECT_OK(send.wait(patience()));
    EXPECT_OK(channel.close().wait(patience()));
  };
  check_in_child([&] {
    Child server = start_on(host, serve);
    const std::string address = server.line().hear();
    start_on(host, [&](const Line&) { call(address); }).join();
    server.join();
  });
}

TEST_CASE("running out of descriptors fails one connection, and nothing else") {
#ifdef HEADRACE_SANITIZED
  return skip("UBSan opens a pipe to check a virtual call, and reports a false error when it cannot");
#endif
  const Backend chosen = GENERATE(false, true) ? Backend::of<ShmNode>() : Backend::of<TcpNode>();
  check_in_child([&] {
    limit_descriptors(64);
    Link link{chosen};
    std::vector<Descriptor> hoard;
    for (int fd = 0; (fd = ::dup(STDERR_FILENO)) >= 0;) hoard.emplace_back(fd);
    hr::Channel starved = link.tx_node.connect(link.listener.address());
    EXPECT(link.finish(starved.ready()).error == std::errc::too_many_files_open);
    EXPECT(link.carries(large));

    hoard.clear();
    hr::Channel next = link.tx_node.connect(link.listener.address());
    EXPECT_OK(link.finish(next.ready()));
  });
}

}  // namespace
}  // namespace test
