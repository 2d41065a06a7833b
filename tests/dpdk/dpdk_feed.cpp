// The feed over Dpdk, whose nodes move to progress threads.
#include "dpdk/harness/backends.hpp"
#include "dpdk/harness/bridge.hpp"
#include "feed/fixture.hpp"

namespace test {
namespace {

TEST_CASE("an epoch on memif outlasts one of its two workers") {
  check_in_child([] {
    const Setting setting{"dpdk", dpdk_backend()};
    const FarCrew steady{setting, serving(200), numbered(lendable)};
    FarCrew doomed{setting, serving(200), numbered(lendable)};
    feed::AnyLoader loader = make_loader(setting, {steady.address, doomed.address});
    await_threads(loader, 2);
    feed::Epoch epoch = loader.epoch(0);
    const Indices first = drain(epoch, 50);
    doomed.process.kill();
    EXPECT(joined(first, drain(epoch)) == range(0, 200));
  });
}

TEST_CASE("an epoch crosses a lossy bridge") {
  check_in_child([] {
    const Bridge bridge;
    bridge.drop(one_percent);
    const Crew crew{{"dpdk", on_port(bridge.plug())}, serving(100), numbered(lendable)};
    feed::AnyLoader loader = make_loader({"dpdk", on_port(bridge.plug())}, {crew.address()});
    EXPECT(drain(loader.epoch(0)) == range(0, 100));
    EXPECT(bridge.dropped() > 0);
  });
}

}  // namespace
}  // namespace test
