// A batch's tensors as frameworks take them.
#include <headrace/feed/dlpack.hpp>

#include "feed/fixture.hpp"

namespace test {
namespace {

using Exported = std::unique_ptr<DLManagedTensor, void (*)(DLManagedTensor*)>;

Exported exported(const feed::Tensor& tensor, hr::Access access = hr::Access::read_write) {
  DLManagedTensor* const managed = feed::to_dlpack(tensor, access);
  return {managed, managed->deleter};
}

TEST_CASE("each type has its DLPack code, and a tensor is exported in place") {
  // By DType. Older headers have no names for bool and the 8-bit floats.
  const std::array<int, 17> codes{6,        kDLUInt, kDLUInt, kDLUInt,    kDLUInt,   kDLInt,
                                  kDLInt,   kDLInt,  kDLInt,  kDLFloat,   kDLBfloat, kDLFloat,
                                  kDLFloat, 10,      12,      kDLComplex, kDLComplex};
  const feed::Batch batch = carry(on_tcp(), [&](feed::BatchWriter& out) {
    for (std::size_t type = 0; type < codes.size(); ++type)
      fill(out.add(std::to_string(type), static_cast<feed::DType>(type), {2, 3}), type);
    out.add<float>("scalar", {})[0] = 1;
    out.add<float>("none", {0, 3});
  });
  for (std::size_t type = 0; type < codes.size(); ++type) {
    const feed::Tensor tensor = batch[std::to_string(type)];
    const Exported managed = exported(tensor);
    const DLTensor& seen = managed->dl_tensor;
    EXPECT(seen.dtype.code == codes.at(type) && seen.dtype.bits == 8 * feed::size_of(tensor.dtype()));
    EXPECT(seen.data == tensor.slice().bytes().data() && seen.device.device_type == kDLCPU);
    EXPECT(seen.ndim == 2 && seen.shape[0] == 2 && seen.shape[1] == 3 && seen.strides[0] == 3);
  }
  CHECK(exported(batch["scalar"])->dl_tensor.ndim == 0);
  CHECK(exported(batch["none"])->dl_tensor.shape[0] == 0);
}

// This has the members of DLManagedTensorVersioned, which older headers lack.
struct VersionedTensor {
  std::array<std::uint32_t, 2> version;
  void (*deleter)(VersionedTensor*);
  DLTensor dl_tensor;
};

TEST_CASE("a versioned export names the version of DLPack that has the 8-bit floats") {
  const std::array<std::int64_t, 1> shape{0};
  auto* const managed = hr::to_dlpack<VersionedTensor>({}, {10, 8, 1}, shape);
  CHECK(managed->version == std::array<std::uint32_t, 2>{1, 1});
  managed->deleter(managed);
}

TEST_CASE("an exported tensor keeps its batch's memory, past the loader too") {
  FOR_EACH_SETTING;
  const Crew crew{setting, serving(20), one_epoch_of(numbered(lendable))};
  feed::AnyLoader loader =
      make_loader(setting, {crew.address()}, {.pool_bytes = 3 * lendable, .borrow = false});
  feed::Epoch epoch = loader.epoch(0);
  const Exported kept = exported(take(epoch)["data"]);
  Exported dropped = exported(take(epoch)["data"]);
  CHECK(drain(epoch) == range(2, 20));
  dropped.reset();
  sleep_until([&] { return loader.stats().memory_used == lendable; });
  destroy(loader);
  CHECK(matches(std::span{static_cast<const std::byte*>(kept->dl_tensor.data), lendable - 64}, seed_of({})));
}

TEST_CASE("a lent batch is exported only to a caller who will not write to it") {
  const feed::Batch batch =
      carry(on_shm(), [](feed::BatchWriter& out) { write_numbered({}, out, lendable); });
  REQUIRE(batch.lent());
  const Thrown error = error_of([&] { exported(batch["data"]); });
  CHECK(error.code == hr::Errc::access_denied);
  CHECK(contains(error.text, "borrow"));
  CHECK(exported(batch["data"], hr::Access::read)->dl_tensor.data == batch["data"].slice().bytes().data());
}

}  // namespace
}  // namespace test
