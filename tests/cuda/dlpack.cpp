// Tensors in and out with no copy, and layouts that a run of bytes cannot hold.
#include <headrace/dlpack.hpp>
#include <list>

#include "cuda/harness/backends.hpp"
#include "cuda/harness/cases.hpp"

namespace test {
namespace {

using Extents = std::vector<std::int64_t>;

constexpr DLDataType float32{kDLFloat, 32, 1};

// A framework's tensor, which counts the calls of its deleter.
struct Tensor {
  Tensor(void* data, DLDeviceType type, Extents extents, Extents steps = {})
      : shape{std::move(extents)}, strides{std::move(steps)} {
    managed.dl_tensor = {data,    {type, 0},    static_cast<int>(shape.size()),
                         float32, shape.data(), strides.empty() ? nullptr : strides.data(),
                         0};
    managed.manager_ctx = this;
    managed.deleter = [](DLManagedTensor* self) { ++static_cast<Tensor*>(self->manager_ctx)->deletions; };
  }
  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;

  std::error_code refusal() {
    return thrown_by([&] { return hr::from_dlpack(&managed); }).code;
  }

  Extents shape;
  Extents strides;
  DLManagedTensor managed{};
  int deletions = 0;
};

void* data_of(hr::Slice slice) {
  return slice.device_data() != nullptr ? slice.device_data() : slice.bytes().data();
}

hr::Memory each_tensor_memory() {
  const int kind = GENERATE(0, 1, 2);
  UNSCOPED_INFO("memory " << kind);
  return std::array{hr::Memory::host, hr::Memory::pinned, gpu}.at(static_cast<std::size_t>(kind));
}

DLDeviceType type_of(hr::Memory memory) {
  if (memory.cuda_device()) return kDLCUDA;
  return memory.is_pinned() ? kDLCUDAHost : kDLCPU;
}

TEST_CASE("tensors of one block share a mapping, and the last is deleted only once the peer has closed it") {
  check_with_driver([] {
    constexpr std::size_t count = 4;
    constexpr std::size_t size = 256 * kib;
    Hub hub{shm_backend()};
    Peer peer = spawn_with_driver(hub, [](Remote& remote) {
      const DeviceMemory block{count * size};
      std::list<Tensor> tensors;
      hr::Buffer previous;
      for (std::size_t seed = 0; seed < count; ++seed) {
        Tensor& tensor = tensors.emplace_back(&block.span()[seed * size], kDLCUDA, Extents{size / 4});
        hr::Buffer source = hr::from_dlpack(&tensor.managed);
        fill(source, seed);
        EXPECT_OK(remote.channel.send(tag, source).wait(patience()));
        previous = std::move(source);
      }
      destroy(previous);
      EXPECT(tensors.front().deletions == 1 && tensors.back().deletions == 0);
      repeat_until([&] {
        remote.node.poll(1ms);
        return std::ranges::all_of(tensors, [](const Tensor& tensor) { return tensor.deletions == 1; });
      });
      remote.parent.say("deleted");
    });
    hr::Buffer destination = hub.node.allocate(count * size, gpu);
    std::vector<hr::Request> receives(count);
    for (std::size_t seed = 0; seed < count; ++seed)
      receives.at(seed) = peer.channel.recv(tag, destination.slice(seed * size, size));
    for (hr::Request& receive : receives) EXPECT_OK(receive.wait(patience()));
    peer.process.line().hear(hub.node);
    for (std::size_t seed = 0; seed < count; ++seed)
      EXPECT(matches(destination.slice(seed * size, size), seed));
    EXPECT(use_of(peer.channel, hr::GpuRoute::ipc).received == count * size);
    EXPECT(!on_stand_in() || (counters().ipc_opens == 1 && counters().imports == 0));
    peer.process.join();
  });
}

TEST_CASE("a tensor with no deleter is closed when its send ends, since its owner may then free it") {
  check_with_driver([] {
    constexpr std::size_t size = 2 * mib;
    Hub hub{shm_backend()};
    Peer peer = spawn_with_driver(hub, [](Remote& remote) {
      const DeviceMemory block{size};
      Tensor tensor{block.span().data(), kDLCUDA, {size / 4}};
      tensor.managed.deleter = nullptr;
      hr::Buffer source = hr::from_dlpack(&tensor.managed);
      fill(source, 1);
      EXPECT_OK(remote.channel.send(tag, source).wait(patience()));
      remote.serve();
    });
    hr::Buffer destination = hub.node.allocate(size, gpu);
    EXPECT_OK(peer.channel.recv(tag, destination).wait(patience()));
    EXPECT(matches(destination, 1));
    EXPECT(!on_stand_in() || (counters().ipc_opens == 1 && counters().imports == 0));
    peer.process.line().say();
    peer.process.join(hub.node);
  });
}

TEST_CASE("a tensor at an offset is sent in place, and deleted once its request has ended") {
  const Backend chosen = each_backend();
  const hr::Memory memory = each_tensor_memory();
  check_with_driver([&] {
    constexpr std::size_t offset = 12;
    Link link{chosen};
    hr::Buffer storage = link.tx_node.allocate(large + 2 * offset, memory);
    fill(storage.slice(offset, large), 1);
    Tensor tensor{data_of(storage), type_of(memory), {256, 1024}, {1024, 1}};
    tensor.managed.dl_tensor.byte_offset = offset;

    hr::Buffer imported = hr::from_dlpack(&tensor.managed);
    EXPECT(imported.size() == large && data_of(imported) == data_of(storage.slice(offset)));
    EXPECT(imported.memory().cuda_device() == memory.cuda_device());
    hr::Request send = link.tx.send(tag, imported);
    destroy(imported);
    EXPECT(tensor.deletions == 0);

    Bytes destination(large);
    EXPECT_OK(link.finish(link.rx.recv(tag, std::span{destination})));
    EXPECT(matches(destination, 1));
    EXPECT_OK(link.finish(send));
    destroy(send);
    EXPECT(tensor.deletions == 1);
  });
}

TEST_CASE("transposed, sliced, reversed and broadcast views are refused, and stay the caller's") {
  const hr::Memory memory = each_tensor_memory();
  check_with_driver([&] {
    hr::Buffer storage = tcp_backend().node().allocate(small, memory);
    for (const Extents& strides : {Extents{1, 4}, {12, 1}, {12, 2}, {6, -1}, {0, 1}, {1, 0}}) {
      Tensor view{data_of(storage), type_of(memory), {4, 6}, strides};
      const Thrown error = thrown_by([&] { return hr::from_dlpack(&view.managed); });
      EXPECT_CODE(error.code, hr::Errc::bad_tensor);
      EXPECT_WORDS(error.text, "contiguous");
      EXPECT(view.deletions == 0);
    }
  });
}

TEST_CASE("scalars, empty tensors, and any stride on an axis of one are taken") {
  Bytes storage(small);
  const auto size_of = [&](void* data, const Extents& shape, const Extents& strides) {
    Tensor tensor{data, kDLCPU, shape, strides};
    const std::size_t size = hr::from_dlpack(&tensor.managed).size();
    CHECK(tensor.deletions == 1);
    return size;
  };
  CHECK(size_of(storage.data(), {}, {}) == 4);
  CHECK(size_of(storage.data(), {2, 3}, {}) == 24);
  CHECK(size_of(storage.data(), {2, 1, 3}, {3, 77, 1}) == 24);
  CHECK(size_of(nullptr, {5, 0}, {1, 5}) == 0);
}

TEST_CASE("a tensor that makes no sense is refused, and stays the caller's") {
  Bytes storage(small);
  Tensor tensor{storage.data(), kDLCPU, {2, 3}};
  SECTION("a negative extent") { tensor.shape[0] = -2; }
  SECTION("a size that overflows") { tensor.shape[0] = tensor.shape[1] = std::int64_t{1} << 32U; }
  SECTION("no data") { tensor.managed.dl_tensor.data = nullptr; }
  SECTION("another vendor's device") { tensor.managed.dl_tensor.device.device_type = kDLROCM; }
  CHECK(tensor.refusal() == hr::Errc::bad_tensor);
  CHECK(tensor.deletions == 0);
  CHECK(thrown_by([] { return hr::from_dlpack(static_cast<DLManagedTensor*>(nullptr)); }).code ==
        hr::Errc::bad_tensor);
}

TEST_CASE("host memory that claims to be a device's is refused, and stays the caller's") {
  check_with_driver([] {
    Bytes storage(small);
    Tensor tensor{storage.data(), kDLCUDA, {2, 3}};
    EXPECT_CODE(tensor.refusal(), hr::Errc::wrong_memory);
    EXPECT(tensor.deletions == 0);
  });
}

TEST_CASE("an exported slice has its address, shape and strides, and holds its lease") {
  const hr::Memory memory = each_tensor_memory();
  check_with_driver([&] {
    hr::Pool pool{tcp_backend().node().allocate(small, memory)};
    hr::Buffer lease = pool.acquire(small);
    const hr::Slice part = lease.slice(64, 96);
    fill(part, 1);
    void* const address = data_of(part);
    DLManagedTensor* const exported = hr::to_dlpack(part, float32, Extents{2, 3, 4});
    destroy(lease);
    EXPECT(pool.available() == 0);

    const DLTensor& tensor = exported->dl_tensor;
    EXPECT(tensor.data == address && tensor.byte_offset == 0 && tensor.ndim == 3 && tensor.dtype.bits == 32);
    EXPECT(tensor.device.device_type == (memory == gpu ? kDLCUDA : kDLCPU) && tensor.device.device_id == 0);
    EXPECT(Extents(tensor.shape, tensor.shape + 3) == Extents{2, 3, 4});
    EXPECT(Extents(tensor.strides, tensor.strides + 3) == Extents{12, 4, 1});

    hr::Buffer back = hr::from_dlpack(exported);
    EXPECT(data_of(back) == address && matches(back, 1));
    destroy(back);
    EXPECT(pool.available() == small);
  });
}

TEST_CASE("an export names its device", "[stand-in]") {
  check_with_driver([] {
    hr::Buffer buffer = tcp_backend().node().allocate(4, hr::Memory::cuda(1));
    DLManagedTensor* const exported = hr::to_dlpack(buffer, float32, {});
    EXPECT(exported->dl_tensor.device.device_id == 1);
    EXPECT(hr::from_dlpack(exported).memory() == hr::Memory::cuda(1));
  });
}

TEST_CASE("an export is refused for a shape that does not fit, and for memory that it cannot hold") {
  hr::Buffer buffer = tcp_backend().node().allocate(24);
  Bytes raw(24);
  const auto refusal = [](hr::Slice slice, const Extents& shape) {
    return thrown_by([&] { return hr::from_dlpack(hr::to_dlpack(slice, float32, shape)); }).code;
  };
  CHECK(refusal(buffer, {2, 3}) == success);
  CHECK(refusal(buffer, {2, 4}) == hr::Errc::bad_tensor);
  CHECK(refusal(buffer, {-2, -3}) == hr::Errc::bad_tensor);
  CHECK(refusal(raw, {2, 3}) == hr::Errc::wrong_memory);
}

}  // namespace
}  // namespace test
