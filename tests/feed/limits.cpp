// The feed at its limits, under a cap on memory and CPU time, and on tight hosts.
#include "feed/actor.hpp"
#include "support/process.hpp"
#include "support/tight_hosts.hpp"

namespace test {
namespace {

// Says this to a worker again and again, under new numbers, and reads nothing. Gives how often that took.
std::uint64_t repeat_until_dropped(const std::string& address, wire::MessageKind kind) {
  Setting boundless = on_tcp();
  boundless.backend.options.max_unread_bytes = 0;
  boundless.backend.options.max_announcements = UINT32_MAX;
  hr::AnyNode node = boundless.node();
  hr::Channel channel = node.connect(address);
  wire::MessageHeader message{kind};
  repeat_until([&] {
    for (int count = 0; count < 256; ++count) {
      ++message.request;
      if (channel.send(wire::control_tag, hr::detail::bytes_of(message)).wait(patience()).error) return true;
    }
    return channel.flush().wait(patience()).error != success;
  });
  return message.request;
}

TEST_CASE("a worker drops a trainer that asks without end, or reads no answers, and serves on") {
  const wire::MessageKind kind = GENERATE(wire::MessageKind::ask, wire::MessageKind::fetch);
  check_in_child([&] {
    cap_memory_and_time(96 * mib);
    // With no thread in `run`, the requests pile up.
    const Crew crew{on_tcp(), serving(10), numbered(), kind == wire::MessageKind::ask ? 0U : 1U};
    const std::uint64_t count = repeat_until_dropped(crew.address(), kind);
    EXPECT(count >= 65'000 && count < 67'000);
    const feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()});
    sleep_until([&] { return stats_of(loader, crew.address()).state == feed::WorkerState::ready; });
  });
}

TEST_CASE("a header past the limit is refused by its size alone") {
  check_in_child([] {
    Actor actor{on_tcp()};
    const std::string address = actor.listener.address();
    hr::Buffer header = actor.node.allocate(256 * mib);
    cap_memory_and_time(32 * mib);
    const feed::AnyLoader loader = make_loader(on_tcp(), {address});
    actor.channel = accept_from(actor.listener);
    actor.send_bytes(header.bytes());
    sleep_until([&] { return contains(stats_of(loader, address).reason, "a message of 256 MiB"); });
  });
}

TEST_CASE("a batch or an option past its limit is refused with that limit") {
  check_in_child([] {
    cap_memory_and_time(128 * mib);
    std::string errors;
    const feed::Batch batch = carry(on_tcp(), [&](feed::BatchWriter& out) {
      errors += error_of([&] { out.add<int>(std::string(mib, 'x'), {}); }).text;
      errors += error_of([&] { out.add<int>("deep", std::vector<std::int64_t>(mib, 1)); }).text;
      errors += error_of([&] {
                  for (std::size_t number = 0;; ++number) out.add<int>(std::to_string(number), {0});
                }).text;
    });
    errors += error_of([] { make_loader(on_tcp(), {}, {.prefetch = 4097}); }).text;
    errors +=
        error_of([] { const Crew crew{on_tcp(), {.dataset = std::string(1025, 'x'), .batches = 1}}; }).text;
    EXPECT(batch.tensors().size() == 16384 && errors.size() < 1000);
    for (const char* limit : {"255 bytes", "16 dimensions", "16384 tensors", "4096", "1024"})
      expect(contains(errors, limit), errors.c_str(), __FILE__, __LINE__);
  });
}

TEST_CASE("on each tight host, an ordinary user's trainer is fed") {
  FOR_EACH_SETTING;
  const TightHost host = GENERATE(from_range(tight_hosts()));
  INFO(host.name);
  const auto work = [&](const Line& parent) {
    const Crew crew{setting, serving(100), numbered(lendable), 2};
    parent.say(crew.address());
    parent.hear();
  };
  const auto train = [&](const std::string& address) {
    // More batches at once than descriptors, and more bytes than /dev/shm or locked memory holds.
    feed::AnyLoader loader = make_loader(setting, {address}, {.prefetch = 80});
    EXPECT(drain(loader.epoch(0)) == range(0, 100));
    const feed::WorkerStats stats = stats_of(loader, address);
    EXPECT(stats.transport == setting.transport && stats.losses == 0);
  };
  check_in_child([&] {
    Child worker = start_on(host, work);
    const std::string address = worker.line().hear();
    start_on(host, [&](const Line&) { train(address); }).join();
    worker.line().say();
    worker.join();
  });
}

TEST_CASE("with a 64 KiB memlock limit, pinned batches fail with the limit and the remedy") {
  FOR_EACH_SETTING;
  check_in_child([&] {
    limit_locked_memory(64 * kib);
    const Thrown error = error_of([&] {
      carry(setting, [](feed::BatchWriter& out) { write_numbered({}, out, large); },
            {.memory = hr::Memory::pinned});
    });
    EXPECT_CODE(error.code, hr::Errc::memlock_limit);
    EXPECT(contains(error.text, "64 KiB") && contains(error.text, "ulimit -l"));
  });
}

}  // namespace
}  // namespace test
