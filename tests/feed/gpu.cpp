// The feed with CUDA memory at either end.
#include "cuda/harness/cases.hpp"
#include "feed/fixture.hpp"
#include "support/process.hpp"

namespace test {
namespace {

bool intact_on_gpu(const feed::Batch& batch, std::size_t size) {
  return batch["data"].slice().device_data() != nullptr &&
         matches(batch["data"].slice(), seed_of(batch.id())) &&
         matches(batch["label"].slice(), seed_of(batch.id()) + size);
}

TEST_CASE("batches land in device memory") {
  FOR_EACH_SETTING;
  const std::size_t size = GENERATE(as<std::size_t>{}, small, 3 * large);
  CAPTURE(size);
  check_with_driver([&] {
    const Crew crew{setting, serving(12), numbered(size)};
    feed::AnyLoader loader = make_loader(setting, {crew.address()}, {.memory = gpu});
    std::uint64_t count = 0;
    for (const feed::Batch& batch : loader.epoch(0)) {
      EXPECT(batch.id().index == count++ && !batch.lent() && intact_on_gpu(batch, size));
      EXPECT(thrown_by([&] { return batch["data"].as<std::uint8_t>(); }).code == hr::Errc::wrong_memory);
    }
    EXPECT(count == 12);
  });
}

TEST_CASE("a worker attaches device memory") {
  FOR_EACH_SETTING;
  check_with_driver([&] {
    hr::Buffer source = setting.node().allocate(large + 1, gpu);
    fill(source, 5);
    const feed::Batch batch = carry(setting, [&](feed::BatchWriter& out) {
      out.attach("from the GPU", feed::DType::uint8, {source.size()}, source);
      fill(out.add("behind it", feed::DType::uint8, {small}), 6);
    });
    EXPECT(matches(batch["from the GPU"].slice(), 5) && matches(batch["behind it"].slice(), 6));
  });
}

TEST_CASE("a batch's memory is not reused before its stream has ended", "[stand-in]") {
  FOR_EACH_SETTING;
  check_with_driver([&] {
    const Crew crew{setting, serving(2), numbered(large)};
    feed::AnyLoader loader =
        make_loader(setting, {crew.address()}, {.memory = gpu, .pool_bytes = large, .hold_timeout = 0s});
    hr::Buffer kept = setting.node().allocate(large - 64, gpu);
    feed::Epoch epoch = loader.epoch(0);
    feed::Batch first = take(epoch);
    const Stream stream;
    stream.stall();
    stream.copy(kept.device_data(), first["data"].slice().device_data(), kept.size());
    first.release_after(stream.get());
    EXPECT(!first && !epoch.wait(5 * a_moment()));
    stream.resume();
    EXPECT(intact_on_gpu(take(epoch), large));
    stream.finish();
    EXPECT(matches(kept, seed_of({})));
  });
}

feed::LoaderOptions keeping_pinned(std::size_t pool_bytes = 0) {
  return {.prefetch = 2, .memory = hr::Memory::pinned, .pool_bytes = pool_bytes, .keep = true};
}

bool is_registered(const feed::Batch& batch) {
  const std::span<const std::byte> bytes = batch.slice().bytes();
  return batch.slice().memory().is_pinned() &&
         std::ranges::all_of(std::array{&bytes.front(), &bytes.back()}, [](const std::byte* at) {
           CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
           unsigned type = 0;
           void* value = &type;
           EXPECT_CU(
               DRIVER(cuPointerGetAttributes)(1, &attribute, &value, reinterpret_cast<CUdeviceptr>(at)));
           return type == CU_MEMORYTYPE_HOST;
         });
}

TEST_CASE("with keep, pinned batches are registered where they lie, once a slot, whatever ulimit -l",
          "[stand-in]") {
  FOR_EACH_SETTING;
  check_with_driver([&] {
    const InContext trainers{0};
    limit_locked_memory(0);
    // Later batches reach further into the slots than the first registrations do.
    const Crew crew{setting, lending_writable(200),
                    one_epoch_of([](feed::BatchId id, feed::BatchWriter& out) {
                      write_numbered(id, out, id.index < 100 ? lendable : lendable + lendable / 5);
                    })};
    feed::AnyLoader loader = make_loader(setting, {crew.address()}, keeping_pinned());
    for (const feed::Batch& batch : loader.epoch(0)) {
      batch.discard("data");
      EXPECT(is_registered(batch) && intact(batch) && batch.lent() == setting.lends());
    }
    EXPECT(counters().registrations < 60 && counters().registered_bytes < 8 * mib);
    destroy(loader);
    EXPECT(counters().registered_bytes == 0 && counters().events == 0);
  });
}

TEST_CASE("with keep, a slot that the driver will not register is not borrowed", "[stand-in]") {
  check_with_driver([&] {
    control().abilities.host_registration = false;
    const InContext trainers{0};
    const Crew crew{on_shm(), lending_writable(10), numbered(small)};
    feed::AnyLoader loader = make_loader(on_shm(), {crew.address()}, keeping_pinned());
    for (const feed::Batch& batch : loader.epoch(0))
      EXPECT(intact(batch) && !batch.lent() && batch.slice().memory().is_pinned());
  });
}

TEST_CASE("with keep, a dropped pinned batch waits for streams that the loader was not told of",
          "[stand-in]") {
  FOR_EACH_SETTING;
  const bool loader_lives = GENERATE(true, false);
  check_with_driver([&] {
    control().abilities.version = 12050;
    const Stream stream;
    hr::Buffer uploaded = setting.node().allocate(lendable - 64, gpu);
    // The stream is not of the current context.
    const InContext trainers{1};
    const Crew crew{setting, lending_writable(40), numbered(lendable)};
    feed::AnyLoader loader = make_loader(setting, {crew.address()}, keeping_pinned());
    feed::Epoch epoch = loader.epoch(0);
    feed::Batch first = take(epoch);
    stream.stall();
    stream.copy(uploaded.device_data(), first["data"].slice().bytes().data(), uploaded.size());
    if (!loader_lives) destroy(loader);
    first = {};
    if (loader_lives) EXPECT(drain(epoch) == range(1, 40) && counters().stalls_waited_out == 0);
    stream.finish();
    EXPECT(counters().pageable_bytes == 0 && matches(uploaded, seed_of({})));
  });
}

TEST_CASE("with keep, a pinned batch that another thread drops makes room for a waiting trainer",
          "[stand-in]") {
  check_with_driver([&] {
    const InContext trainers{0};
    const Crew crew{on_shm(), lending_writable(2), numbered(lendable)};
    feed::LoaderOptions options = keeping_pinned(lendable);
    options.hold_timeout = 2 * patience();
    feed::AnyLoader loader = make_loader(on_shm(), {crew.address()}, std::move(options));
    feed::Epoch epoch = loader.epoch(0);
    feed::Batch first = take(epoch);
    const hr::detail::Duration stalled = loader.stats().stall_time;
    const std::jthread dropper{[&] {
      sleep_until([&] { return loader.stats().stall_time > stalled; });
      first = {};
    }};
    EXPECT(intact(take(epoch)));
  });
}

TEST_CASE("with keep, neither a drop nor the loader's thread spoils a capture", "[stand-in]") {
  check_with_driver([&] {
    control().abilities.version = 12050;
    const Stream stream;
    const Crew crew{on_shm(), lending_writable(10), numbered(lendable)};
    feed::AnyLoader loader = make_loader(on_shm(), {crew.address()}, keeping_pinned());
    feed::Epoch epoch = loader.epoch(0);
    stream.stall();
    EXPECT(drain(epoch, 1).size() == 1);
    feed::Batch second = take(epoch);
    sleep_until([&] { return loader.stats().memory_used == 4 * lendable; });
    control().capturing = true;
    second = {};
    stream.resume();
    // The loader's thread has then seen the first batch's fence pass.
    sleep_until([&] { return loader.stats().memory_used == 3 * lendable; });
    control().capturing = false;
    EXPECT(drain(epoch) == range(2, 10));
  });
}

TEST_CASE("with keep, a batch that outlives its loader is not freed unfenced during a capture",
          "[stand-in]") {
  check_with_driver([&] {
    const InContext trainers{0};
    const Stream captured{CU_STREAM_DEFAULT};
    const Crew crew{on_shm(), lending_writable(10), numbered(lendable)};
    feed::AnyLoader loader = make_loader(on_shm(), {crew.address()}, keeping_pinned());
    feed::Epoch epoch = loader.epoch(0);
    std::array batches{take(epoch), take(epoch)};
    destroy(loader);
    const std::size_t registered = counters().registered_bytes;
    captured.begin_capture();
    batches[0] = {};
    captured.end_capture();
    EXPECT(counters().registered_bytes == registered);
    batches[1] = {};
    EXPECT(counters().registered_bytes == 0);
  });
}

TEST_CASE("all streams can be waited for only with a context, and a driver for CUDA 12.5", "[stand-in]") {
  const int version = GENERATE(12040, 12050);
  check_with_driver([&] {
    control().abilities.version = version;
    hr::detail::PinningRuntime& runtime = *hr::detail::find_pinning_runtime();
    EXPECT(!runtime.can_record_all() && !runtime.record_all() && counters().contexts == 0);
    const InContext trainers{1};
    EXPECT(runtime.can_record_all() == (version == 12050));
    EXPECT(static_cast<bool>(runtime.record_all()) == (version == 12050) && counters().contexts == 2);
  });
}

}  // namespace
}  // namespace test
