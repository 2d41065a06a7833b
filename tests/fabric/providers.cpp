// Fabric on libfabric's own providers.
#include <netinet/in.h>
#include <sys/socket.h>

#include <fstream>
#include <headrace/engine.hpp>

#include "fabric/harness/site.hpp"
#include "support/catch.hpp"
#include "support/link.hpp"
#include "support/process.hpp"
#include "support/socket.hpp"

namespace test {
namespace {

Backend on_provider(const std::string& name) {
  Backend chosen = backend();
  chosen.options.fabric = {.provider = name};
  return chosen;
}

// Ends each connection that the provider has made since `before`, and gives how many sockets that took.
std::size_t cut_providers_connections(const Link& link, const std::vector<int>& before) {
  const auto listening = static_cast<in_port_t>(std::stoi(port_of(link.listener.address())));
  std::size_t count = 0;
  for (const int fd : open_descriptors()) {
    sockaddr_in own{};
    sockaddr_in peer{};
    socklen_t size = sizeof own;
    if (std::ranges::count(before, fd) != 0 ||
        ::getsockname(fd, reinterpret_cast<sockaddr*>(&own), &size) != 0 || own.sin_family != AF_INET ||
        ::getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &size) != 0) {
      continue;
    }
    if (ntohs(own.sin_port) == listening || ntohs(peer.sin_port) == listening) continue;
    checked(::shutdown(fd, SHUT_RDWR), "shutdown");
    ++count;
  }
  return count;
}

TEST_CASE("loading libfabric changes no signal handler and no variable", "[fabric]") {
  CHECK(loading_left_process_alone());
}

TEST_CASE("a provider or a device that cannot be had is named", "[fabric]") {
  Backend chosen = on_provider("nonesuch");
  Thrown thrown = thrown_by([&] { return chosen.node(); });
  CHECK(thrown.code == hr::Errc::no_transport);
  CHECK(contains(thrown.text, "no provider \"nonesuch\""));

  chosen.options.fabric = {"tcp", "eth9"};
  thrown = thrown_by([&] { return chosen.node(); });
  CHECK(contains(thrown.text, "fabric.devices does not apply"));
}

TEST_CASE("ends with different providers name both, and use another transport", "[fabric]") {
  Link link{beside_tcp(on_provider("shm")), beside_tcp(on_provider("tcp"))};
  CHECK(link.carries(large));
  const std::string reason = fallback_about(link.tx.stats(), "fabric.provider").value_or("");
  CHECK(contains(reason, "provider shm, and the other tcp"));
}

TEST_CASE("an open rail on shm has no file that a killed process would leave", "[fabric]") {
  const Link link{on_provider("shm")};
  std::ifstream maps{"/proc/self/maps"};
  std::size_t mappings = 0;
  for (std::string line; std::getline(maps, line);) {
    if (!contains(line, "/dev/shm/headrace-")) continue;
    ++mappings;
    CHECK(line.ends_with("(deleted)"));
  }
  CHECK(mappings >= 2);
}

TEST_CASE("on shm, a source that is overwritten after its rail has closed is not delivered", "[fabric]") {
  Link link{on_provider("shm")};
  hr::Buffer source = filled(link.tx_node, large, 1);
  Bytes destination(large);
  hr::Request receive = link.rx.recv(tag, std::span{destination});
  const hr::Request send = link.tx.send(tag, source);
  // The sender gets its grant and describes the chunk, and the receiver has yet to look.
  link.tx_node.poll();
  link.rx_node.poll();
  link.tx_node.poll();
  REQUIRE(all_zero(destination));
  destroy(link.tx);
  fill(source, 2);
  CHECK(link.finish(receive).error != success);
}

TEST_CASE("a channel replaces a rail whose provider has lost its connection", "[fabric]") {
  Backend chosen = on_provider("tcp");
  chosen.options.reconnect = true;
  chosen.options.host_timeout = scaled(2s);
  const std::vector<int> before = open_descriptors();
  Link link{chosen};
  const hr::Buffer source = filled(link.tx_node, bulk, 1);
  Bytes destination(bulk);
  std::array requests{link.tx.send(tag, source), link.rx.recv(tag, std::span{destination})};
  link.poll_until([&] { return touched(destination); });
  REQUIRE(cut_providers_connections(link, before) == 2);
  CHECK(link.finish_all(requests) == success);
  CHECK(matches(destination, 1));
  CHECK(link.tx.stats().rails.at(0).failovers == 1);
}

TEST_CASE("an engine spreads a message over a rail for each of its threads", "[fabric]") {
  const Backend chosen = on_provider(GENERATE("tcp", "shm"));
  hr::AnyEngine sender{chosen.factory, chosen.options, {.threads = 2}};
  hr::AnyEngine receiver{chosen.factory, chosen.options, {.threads = 2}};
  hr::EngineListener listener = receiver.listen(chosen.listen);
  hr::EngineChannel tx = sender.connect(listener.address());
  hr::EngineChannel rx = listener.try_accept(patience()).value();
  REQUIRE(tx.ready().wait(patience()).error == success);
  const Bytes source = pattern(4 * large, 1);
  Bytes destination(4 * large);
  hr::EngineRequest send = tx.send(tag, source);
  CHECK(rx.recv(tag, destination).wait(patience()).error == success);
  CHECK(send.wait(patience()).error == success);
  CHECK(destination == source);
  const std::vector<hr::ChannelStats> shares = tx.stats_by_thread();
  REQUIRE(shares.size() == 2);
  for (const hr::ChannelStats& share : shares) CHECK(share.rails.at(0).bytes_sent >= large);
}

}  // namespace
}  // namespace test
