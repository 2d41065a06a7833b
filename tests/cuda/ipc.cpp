// From device to device between two processes of one host. Each peer is forked before CUDA's first use.
#include <numeric>
#include <thread>

#include "cuda/harness/backends.hpp"
#include "cuda/harness/cases.hpp"

namespace test {
namespace {

constexpr std::size_t tensor_size = 3 * mib + 5;

void send_pattern(hr::Channel& channel, hr::Slice source, std::uint64_t seed) {
  fill(source, seed);
  EXPECT_OK(channel.send(tag, source).wait(patience()));
}

void receive_pattern(hr::Channel& channel, hr::Slice destination, std::uint64_t seed) {
  EXPECT_OK(channel.recv(tag, destination).wait(patience()));
  EXPECT(matches(destination, seed));
}

void dismiss(Hub& hub, Peer& peer) {
  peer.process.line().say();
  peer.process.join(hub.node);
}

TEST_CASE("slices go from device to device by IPC, with no CPU copy and one mapping") {
  check_with_driver([] {
    constexpr std::size_t count = 4;
    Hub hub{shm_backend()};
    Peer peer = spawn_with_driver(hub, [](Remote& remote) {
      hr::Buffer source = remote.node.allocate(tensor_size + count, gpu);
      for (std::size_t seed = 0; seed < count; ++seed) {
        send_pattern(remote.channel, source.slice(seed, tensor_size), seed);
      }
      EXPECT(use_of(remote.channel, hr::GpuRoute::ipc).sent == count * tensor_size);
      EXPECT(remote.channel.stats().bytes_copied == 0);
      remote.serve();
    });
    hr::Buffer destination = hub.node.allocate(tensor_size + 7, gpu);
    for (std::size_t seed = 0; seed < count; ++seed)
      receive_pattern(peer.channel, destination.slice(7), seed);
    EXPECT(all_zero(destination.slice(0, 7)));
    EXPECT(use_of(peer.channel, hr::GpuRoute::ipc).received == count * tensor_size);
    EXPECT(peer.channel.stats().bytes_copied == 0);
    EXPECT(!on_stand_in() || counters().ipc_opens == 1);
    dismiss(hub, peer);
  });
}

TEST_CASE("writes, reads and receives into a pool go by IPC too") {
  check_with_driver([] {
    Hub hub{shm_backend()};
    Peer peer = spawn_with_driver(hub, [](Remote& remote) {
      hr::Buffer memory = filled(remote.node, tensor_size, 1, gpu);
      hr::Window window = remote.channel.expose(memory);
      remote.share(window);
      remote.serve();
      EXPECT(matches(memory, 2));
      send_pattern(remote.channel, memory, 3);
      remote.serve();
    });
    const hr::WindowToken token = peer.token();
    hr::Buffer local = hub.node.allocate(tensor_size, gpu);
    EXPECT_OK(peer.channel.read(token, 0, local).wait(patience()));
    EXPECT(matches(local, 1));
    fill(local, 2);
    EXPECT_OK(peer.channel.write(token, 0, local).wait(patience()));
    peer.process.line().say();
    hr::Pool pool{hub.node.allocate(2 * tensor_size, gpu)};
    const hr::Result got = peer.channel.recv(tag, pool).wait(patience());
    EXPECT(got.size == tensor_size && matches(got.buffer, 3));

    const RouteUse ipc = use_of(peer.channel, hr::GpuRoute::ipc);
    EXPECT(ipc.sent == tensor_size && ipc.received == 2 * tensor_size);
    dismiss(hub, peer);
  });
}

TEST_CASE("a slice of another allocator's block goes by IPC, and is closed when its send ends") {
  check_with_driver([] {
    Hub hub{shm_backend()};
    Peer peer = spawn_with_driver(hub, [](Remote& remote) {
      // The second block is likely to get the first one's address.
      for (std::uint64_t seed = 0; seed < 2; ++seed) {
        const DeviceMemory block{2 * tensor_size};
        hr::Buffer tensor = remote.node.adopt(block.span().subspan(12'345, tensor_size), gpu);
        send_pattern(remote.channel, tensor, seed);
      }
      remote.serve();
    });
    hr::Buffer destination = hub.node.allocate(tensor_size, gpu);
    for (std::uint64_t seed = 0; seed < 2; ++seed) receive_pattern(peer.channel, destination, seed);
    EXPECT(use_of(peer.channel, hr::GpuRoute::ipc).received == 2 * tensor_size);
    dismiss(hub, peer);
  });
}

TEST_CASE("a host destination, a list with host memory and a small adopted tensor are staged") {
  check_with_driver([] {
    constexpr std::size_t little = 256 * kib;
    Hub hub{shm_backend()};
    Peer peer = spawn_with_driver(hub, [](Remote& remote) {
      hr::Buffer source = remote.node.allocate(tensor_size, gpu);
      send_pattern(remote.channel, source, 1);
      Bytes rest = copy_of(source.slice(large));
      EXPECT_OK(remote.channel.send(tag, {source.slice(0, large), hr::Slice{rest}}).wait(patience()));
      send_pattern(remote.channel, Foreign{remote.node, source.slice(0, little)}.slice(), 2);
      EXPECT(use_of(remote.channel, hr::GpuRoute::staged).sent == tensor_size + large + little);
      remote.serve();
    });
    Bytes host(tensor_size);
    hr::Buffer device = hub.node.allocate(tensor_size, gpu);
    receive_pattern(peer.channel, host, 1);
    receive_pattern(peer.channel, device, 1);
    receive_pattern(peer.channel, device.slice(0, little), 2);
    EXPECT(use_of(peer.channel, hr::GpuRoute::ipc).received == 0);
    dismiss(hub, peer);
  });
}

TEST_CASE("a list goes by IPC from several allocations, whose mappings are kept unless they are adopted") {
  const bool adopted = GENERATE(false, true);
  CAPTURE(adopted);
  check_with_driver([&] {
    // The ranges take several frames, and the copies several batches.
    constexpr std::size_t count = 2048;
    constexpr std::size_t size = 2 * kib;
    Hub hub{shm_backend()};
    Peer peer = spawn_with_driver(hub, [&](Remote& remote) {
      const std::array blocks{DeviceMemory{count * size / 2}, DeviceMemory{count * size / 2}};
      std::vector<hr::Buffer> layers;
      for (const DeviceMemory& block : blocks) {
        layers.push_back(adopted ? remote.node.adopt(block.span(), gpu)
                                 : remote.node.allocate(block.span().size(), gpu));
        fill(layers.back(), layers.size());
      }
      hr::Window window = remote.channel.expose(layers);
      remote.share(window);
      remote.serve();
    });
    const hr::WindowToken token = peer.token();
    hr::Buffer destination = hub.node.allocate(count * size, gpu);
    std::vector<std::size_t> backwards(count);
    std::iota(backwards.rbegin(), backwards.rend(), 0);
    const hr::PieceList list = hr::PieceList::blocks(destination, backwards, backwards, size);
    for (int round = 0; round < 2; ++round) {
      zero(destination);
      if (on_stand_in()) counters().copy_calls = 0;
      EXPECT_OK(peer.channel.read(token, list).wait(patience()));
      EXPECT(!on_stand_in() || (counters().copy_calls <= 8 && counters().imports == (adopted ? 0 : 2)));
      EXPECT(matches(destination.slice(0, count * size / 2), 1) &&
             matches(destination.slice(count * size / 2), 2));
    }
    EXPECT(use_of(peer.channel, hr::GpuRoute::ipc).received == 2 * count * size);
    EXPECT(!on_stand_in() || counters().ipc_opens == (adopted ? 4 : 2));
    dismiss(hub, peer);
  });
}

TEST_CASE("virtual memory goes by IPC where it can be shared, and is mapped anew once it is replaced") {
  const bool shareable = GENERATE(true, false);
  CAPTURE(shareable);
  check_with_driver([&] {
    constexpr std::size_t offset = 12'345;
    Hub hub{shm_backend()};
    Peer peer = spawn_with_driver(hub, [&](Remote& remote) {
      const VirtualMemory segment{3, shareable};
      hr::Buffer tensor = remote.node.adopt(segment.span().subspan(offset, tensor_size), gpu);
      for (std::uint64_t seed = 0; seed < 3; ++seed) {
        if (seed == 2) segment.replace();
        send_pattern(remote.channel, tensor, seed);
      }
      // The memory that was replaced is no longer held, though the tensor lives.
      EXPECT(!on_stand_in() || counters().virtual_handles == 2);
      if (!shareable)
        EXPECT_WORDS(fallback_about(remote.channel.stats(), "cuda ipc").value_or(""), "descriptor");
      remote.parent.hear();
      destroy(tensor);
      remote.serve();
      EXPECT(!on_stand_in() || !shareable || counters().virtual_handles == 0);
    });
    hr::Buffer destination = hub.node.allocate(tensor_size, gpu);
    for (std::uint64_t seed = 0; seed < 3; ++seed) receive_pattern(peer.channel, destination, seed);
    const hr::GpuRoute route = shareable ? hr::GpuRoute::ipc : hr::GpuRoute::staged;
    EXPECT(use_of(peer.channel, route).received == 3 * tensor_size);
    // The tensor lies in two mappings.
    EXPECT(!on_stand_in() || counters().descriptor_imports == (shareable ? 4 : 0));
    EXPECT(!on_stand_in() || counters().reservations == (shareable ? 2 : 0));
    peer.process.line().say();
    repeat_until([&] {
      hub.node.poll(1ms);
      return !on_stand_in() || counters().reservations == 0;
    });
    dismiss(hub, peer);
  });
}

TEST_CASE("virtual memory that is mapped for one GPU is staged once for another, and then mapped",
          "[stand-in]") {
  check_with_driver([] {
    Hub hub{shm_backend()};
    Peer peer = spawn_with_driver(hub, [](Remote& remote) {
      const VirtualMemory segment{2, true};
      hr::Buffer tensor = remote.node.adopt(segment.span().first(tensor_size), gpu);
      for (std::uint64_t seed = 0; seed < 3; ++seed) send_pattern(remote.channel, tensor, seed);
      remote.serve();
    });
    for (std::uint64_t seed = 0; seed < 3; ++seed)
      receive_pattern(peer.channel, hub.node.allocate(tensor_size, hr::Memory::cuda(seed != 0)).slice(0),
                      seed);
    EXPECT(use_of(peer.channel, hr::GpuRoute::ipc).received == 2 * tensor_size);
    dismiss(hub, peer);
  });
}

TEST_CASE("IPC is not used where it is switched off, nor over Tcp") {
  const bool over_tcp = GENERATE(false, true);
  CAPTURE(over_tcp);
  check_with_driver([&] {
    Backend chosen = over_tcp ? tcp_backend() : shm_backend();
    chosen.options.gpu.ipc = over_tcp;
    Hub hub{chosen};
    Peer peer = spawn_with_driver(hub, [](Remote& remote) {
      send_pattern(remote.channel, remote.node.allocate(tensor_size, gpu).slice(0), 1);
      remote.serve();
    });
    receive_pattern(peer.channel, hub.node.allocate(tensor_size, gpu).slice(0), 1);
    EXPECT(use_of(peer.channel, hr::GpuRoute::staged).received == tensor_size);
    dismiss(hub, peer);
  });
}

TEST_CASE("where either end's driver refuses IPC, the bytes are staged and stats say why", "[stand-in]") {
  enum class Lack : std::uint8_t { exporting, importing, legacy_handles };
  const Lack lack = GENERATE(Lack::exporting, Lack::importing, Lack::legacy_handles);
  CAPTURE(lack);
  check_with_driver([&] {
    control().abilities.ipc_export = lack != Lack::exporting;
    control().abilities.ipc_import = lack != Lack::importing;
    control().abilities.growable_segments = lack == Lack::legacy_handles;
    Hub hub{shm_backend()};
    Peer peer = spawn_with_driver(hub, [&](Remote& remote) {
      const DeviceMemory block{tensor_size};
      hr::Buffer source = remote.node.adopt(block.span(), gpu);
      for (std::uint64_t seed = 0; seed < 2; ++seed) send_pattern(remote.channel, source, seed);
      EXPECT(use_of(remote.channel, hr::GpuRoute::staged).sent == 2 * tensor_size);
      EXPECT(lack == Lack::importing || fallback_about(remote.channel.stats(), "cuda ipc"));
      remote.serve();
    });
    hr::Buffer destination = hub.node.allocate(tensor_size, gpu);
    for (std::uint64_t seed = 0; seed < 2; ++seed) receive_pattern(peer.channel, destination, seed);
    EXPECT(use_of(peer.channel, hr::GpuRoute::staged).received == 2 * tensor_size);
    if (lack == Lack::importing) {
      EXPECT_WORDS(fallback_about(peer.channel.stats(), "cuda ipc").value_or(""), "NOT_SUPPORTED");
    }
    dismiss(hub, peer);
  });
}

TEST_CASE("the owner's memory is freed only after the importer has closed it", "[stand-in]") {
  enum class Importer : std::uint8_t { polls, leaves, dies };
  const Importer importer = GENERATE(Importer::polls, Importer::leaves, Importer::dies);
  CAPTURE(importer);
  check_with_driver([&] {
    Hub hub{shm_backend()};
    Peer peer = spawn_with_driver(hub, [&](Remote& remote) {
      hr::Buffer destination = remote.node.allocate(tensor_size, gpu);
      receive_pattern(remote.channel, destination, 1);
      remote.node.poll();
      EXPECT(counters().imports == 1);
      remote.parent.hear();
      if (importer == Importer::leaves) destroy(remote.channel);
      remote.serve();
      EXPECT(counters().imports == 0);
    });
    hr::Buffer source = hub.node.allocate(tensor_size, gpu);
    send_pattern(peer.channel, source, 1);
    destroy(source);
    hub.node.poll(a_moment());
    EXPECT(counters().allocations == 1);

    importer == Importer::dies ? peer.process.kill() : peer.process.line().say();
    repeat_until([&] {
      hub.node.poll(1ms);
      return counters().allocations == 0;
    });
    if (importer != Importer::dies) dismiss(hub, peer);
  });
}

TEST_CASE("once its close has ended, at either end, the owner may free at once", "[stand-in]") {
  const bool by_owner = GENERATE(true, false);
  CAPTURE(by_owner);
  check_with_driver([&] {
    Hub hub{shm_backend()};
    Peer peer = spawn_with_driver(hub, [&](Remote& remote) {
      hr::Buffer source = remote.node.allocate(tensor_size, gpu);
      send_pattern(remote.channel, source, 1);
      if (!by_owner) remote.channel.recv(tag, source).wait(patience());
      EXPECT_OK(remote.channel.close().wait(patience()));
      destroy(source);
      EXPECT(counters().allocations == 0);
    });
    receive_pattern(peer.channel, hub.node.allocate(tensor_size, gpu).slice(0), 1);
    if (!by_owner) EXPECT_OK(peer.channel.close().wait(patience()));
    // With a pause after each poll, the owner has finished before this end has.
    repeat_until([&] {
      hub.node.poll();
      std::this_thread::sleep_for(a_moment());
      return peer.process.line().has_news();
    });
    peer.process.join();
  });
}

TEST_CASE("a message by IPC arrives although its sender exits as soon as the send has ended") {
  check_with_driver([] {
    Hub hub{shm_backend()};
    Peer peer = hub.spawn([](Remote& remote) {
      send_pattern(remote.channel, remote.node.allocate(tensor_size, gpu).slice(0), 1);
    });
    receive_pattern(peer.channel, hub.node.allocate(tensor_size, gpu).slice(0), 1);
    EXPECT(use_of(peer.channel, hr::GpuRoute::ipc).received == tensor_size);
    peer.process.join();
  });
}

TEST_CASE("an IPC copy that either end gives up delivers nothing false, and stops", "[stand-in]") {
  enum class Ending : std::uint8_t { send_cancelled, receive_cancelled, sender_killed };
  const Ending ending = GENERATE(Ending::send_cancelled, Ending::receive_cancelled, Ending::sender_killed);
  CAPTURE(ending);
  check_with_driver([&] {
    Backend chosen = shm_backend();
    chosen.options.cancel_grace = 1ms;
    Hub hub{chosen};
    Peer peer = hub.spawn([&](Remote& remote) {
      hr::Buffer source = filled(remote.node, tensor_size, 1, gpu);
      hr::Request send = remote.channel.send(tag, source);
      remote.serve();
      EXPECT((ending == Ending::send_cancelled ? send.cancel() : send.wait(patience())).error);
      fill(source, 2);
      remote.parent.say("overwritten");
      remote.serve();
    });
    hr::Buffer destination = hub.node.allocate(tensor_size, gpu);
    control().copies_held = true;
    hr::Request receive = peer.channel.recv(tag, destination);
    repeat_until([&] { return receive.test() || counters().pending_copies > 0; });
    EXPECT(counters().imports == 1);

    if (ending == Ending::sender_killed) {
      peer.process.kill();
    } else {
      if (ending == Ending::receive_cancelled)
        EXPECT(receive.cancel().error && counters().pending_copies == 0);
      peer.process.line().say();
      peer.process.line().hear();  // with no poll, so the copy runs after the source has changed
    }
    control().copies_held = false;
    const std::error_code error = receive.wait(patience()).error;
    EXPECT(error || (ending == Ending::sender_killed && matches(destination, 1)));
    EXPECT(counters().pending_copies == 0);
    destroy(peer.channel);
    EXPECT(counters().imports == 0);
  });
}

}  // namespace
}  // namespace test
