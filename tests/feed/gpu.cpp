// The feed with CUDA memory at either end.
#include "cuda/harness/cases.hpp"
#include "feed/fixture.hpp"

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

}  // namespace
}  // namespace test
