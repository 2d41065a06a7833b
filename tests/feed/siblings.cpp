// One address that stands for several workers of a host.
#include <headrace/feed/protocol/siblings.hpp>

#include "feed/actor.hpp"
#include "support/socket.hpp"

namespace test {
namespace {

std::uint16_t port_in(const std::string& address) { return hr::detail::parse_endpoint(address).port; }

feed::WorkerOptions with_siblings(const std::vector<std::string>& addresses) {
  feed::WorkerOptions options = serving(30);
  for (const std::string& address : addresses) options.sibling_ports.push_back(port_in(address));
  return options;
}

TEST_CASE("a sibling's port keeps its distance on every rail, and through a forwarded range") {
  const std::array<std::uint16_t, 3> ports{6999, 7000, 7002};
  CHECK(wire::sibling_offsets("10.0.0.1:7000,10.0.1.1:8000", ports) == wire::PortOffsets{65535, 2});
  CHECK(wire::sibling_address("10.0.0.1:7000,[::1]:8000", 2) == "10.0.0.1:7002,[::1]:8002");
  CHECK(wire::sibling_address("10.0.0.9:9000", 65535) == "10.0.0.9:8999");
}

TEST_CASE("a loader uses the siblings of the worker that it is given, but not theirs", "[transport]") {
  FOR_EACH_SETTING;
  Brake brake;
  const Make held = [&](feed::BatchId id, feed::BatchWriter& out) {
    brake.hold();
    write_numbered(id, out);
  };
  const Crew unrelated{setting, serving(30)};
  const Crew second{setting, with_siblings({unrelated.address()}), held};
  const Crew third{setting, serving(30), held};
  const Crew first{setting, with_siblings({second.address(), third.address()}), held};
  feed::AnyLoader loader = make_loader(setting, {first.address()});
  feed::Epoch epoch = loader.epoch(0);
  sleep_until([&] { return brake.held() == 3; });
  brake.release();
  CHECK(drain(epoch) == range(0, 30));
  CHECK(loader.stats().workers.size() == 3);
  CHECK(unrelated.worker.listener_stats().accepted == 0);

  CHECK(loader.remove_worker(first.address()));
  sleep_until([&] { return loader.stats().workers.empty(); });
}

TEST_CASE("siblings go on without the worker that named them, until its successor names none") {
  const Crew sibling{on_tcp(), serving(30)};
  std::optional<Crew> first{std::in_place, on_tcp(), with_siblings({sibling.address()})};
  const std::string address = first->address();
  feed::AnyLoader loader = make_loader(on_tcp(), {address});
  await_threads(loader, 2);
  first.reset();
  CHECK(drain(loader.epoch(0)) == range(0, 30));
  first.emplace(on_tcp(), serving(30), numbered(), 1, address);
  sleep_until([&] { return loader.stats().workers.size() == 1; });
  CHECK(drain(loader.epoch(1)) == range(0, 30));
}

TEST_CASE("siblings that are closed, silent or of another dataset cost no batch") {
  const Socket closed = Socket::bound("127.0.0.1");
  const Actor silent{on_tcp()};
  const Crew other{on_tcp(), serving(31)};
  const Crew first{on_tcp(), with_siblings({closed.address(), silent.listener.address(), other.address()})};
  feed::AnyLoader loader = make_loader(on_tcp(), {first.address()});
  sleep_until([&] { return stats_of(loader, other.address()).state == feed::WorkerState::refused; });
  CHECK(drain(loader.epoch(0)) == range(0, 30));
  CHECK(loader.stats().asked_again == 0);
}

TEST_CASE("a worker that is added with a place stands for itself alone") {
  const Crew sibling{on_tcp(), taking_arguments(serving(30))};
  const Crew first{on_tcp(), taking_arguments(with_siblings({sibling.address()}))};
  feed::AnyLoader loader = make_loader(on_tcp(), {}, {.prefetch = 1});
  loader.add_worker(first.address(), 0);
  feed::Epoch epoch = loader.open_epoch(0);
  for (int count = 0; count < 4; ++count) epoch.request({}, 0);
  CHECK(drain(epoch, 4) == range(0, 4));
  CHECK(loader.stats().workers.size() == 1);
}

TEST_CASE("a worker tells of its siblings only when it is asked") {
  const Crew crew{on_tcp(), with_siblings({"127.0.0.1:1"})};
  Actor trainer{on_tcp()};
  trainer.channel = trainer.node.connect(crew.address());
  CHECK(trainer.receive<wire::Status>().value().has_siblings);
  // A loader of the first release would drop a worker that sent a kind of message that it does not know.
  trainer.send(wire::Ask{.request = 1});
  for (wire::Message next; !std::holds_alternative<wire::Ready>(next); next = trainer.receive_any().value())
    CHECK(!std::holds_alternative<wire::Siblings>(next));
  trainer.send(wire::ListSiblings{});
  CHECK(trainer.receive<wire::Siblings>().value().offsets.size() == 1);
}

TEST_CASE("a loader drops a worker that lists siblings unasked") {
  Actor worker{on_tcp()};
  feed::AnyLoader loader = make_loader(on_tcp(), {worker.listener.address()});
  feed::Epoch epoch = loader.epoch(0);
  worker.await_request(5);
  worker.send(wire::Siblings{});
  CHECK(worker.is_dropped());
}

TEST_CASE("a list of siblings that is too long, or has port 0, is refused") {
  feed::WorkerOptions options = serving(1);
  options.sibling_ports = GENERATE(std::vector<std::uint16_t>(257, 1), std::vector<std::uint16_t>{0});
  CHECK(contains(error_of([&] { const Crew crew{on_tcp(), options}; }).text, "sibling_ports"));
}

}  // namespace
}  // namespace test
