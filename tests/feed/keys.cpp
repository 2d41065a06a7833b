// Shared keys between loaders and workers.
#include <headrace/auth.hpp>

#include "feed/fixture.hpp"

namespace test {
namespace {

Setting with_key(Setting setting, char letter) {
  setting.backend.options.key = hr::make_key(std::string(32, letter));
  return setting;
}

TEST_CASE("a loader with the wrong key is told at once, and so is its worker") {
  const Crew crew{with_key(on_shm(), 'a'), serving(10)};
  feed::AnyLoader loader = make_loader(with_key(on_shm(), 'b'), {crew.address()}, {.no_worker_timeout = 1h});
  feed::Epoch epoch = loader.epoch(0);
  const Thrown error = thrown_by([&] { return take(epoch); });
  CHECK(error.code == hr::Errc::wrong_key);
  CHECK(contains(error.text, crew.address()));
  sleep_until([&] { return contains(crew.worker.listener_stats().last_refusal, "key"); });
  CHECK(crew.worker.listener_stats().accepted == 0);
}

TEST_CASE("a worker with another key is left out, and the rest serve") {
  const Crew stranger{with_key(on_shm(), 'a'), serving(10)};
  const Crew crew{with_key(on_shm(), 'b'), serving(10)};
  feed::AnyLoader loader = make_loader(with_key(on_shm(), 'b'), {stranger.address(), crew.address()});
  feed::Epoch epoch = loader.epoch(0);
  CHECK(drain(epoch) == range(0, 10));
  sleep_until([&] { return stats_of(loader, stranger.address()).state == feed::WorkerState::refused; });
}

}  // namespace
}  // namespace test
