// How lists and small chunks are lent and read.
#include <algorithm>
#include <headrace/transport/rdma/direct_sender.hpp>
#include <headrace/transport/rdma/records.hpp>

#include "rdma/harness/exchange.hpp"
#include "rdma/harness/soft_nics.hpp"
#include "rdma/harness/spy.hpp"
#include "support/catch.hpp"

namespace test {
namespace {

TEST_CASE("small pieces are lent by the hundred, many to a packet, and no byte between them") {
  constexpr std::size_t count = 512;
  constexpr std::size_t piece = 4 * kib;
  Spy spy;
  Link link{backend()};
  hr::Buffer source = filled(link.tx_node, 2 * count * piece, 1);
  hr::Buffer destination = link.rx_node.allocate(count * piece);
  spy.packets = 0;
  pass_pieces(link, pieces_of(source, piece, 2 * piece), {destination});
  CHECK(spy.packets < count / 8);
  CHECK(spy.opened_to_peers.size() == count);
  CHECK(std::ranges::all_of(spy.opened_to_peers, [&](std::span<const std::byte> range) {
    return range.size() == piece &&
           static_cast<std::size_t>(range.data() - source.bytes().data()) % (2 * piece) == 0;
  }));
  if (spy.binds != 0) CHECK(spy.most_open_windows >= count / 2);
  CHECK(spy.open_windows == 0);
  CHECK(link.tx.stats().bytes_copied + link.rx.stats().bytes_copied == 0);
}

TEST_CASE("more small messages than there are loans are lent at once") {
  constexpr std::size_t count = 128;
  const Spy spy;
  Link link{backend()};
  hr::Buffer source = filled(link.tx_node, count * 8 * kib, 1);
  hr::Buffer destination = link.rx_node.allocate(source.size());
  std::vector<hr::Request> requests;
  for (const hr::Slice& piece : pieces_of(source, 8 * kib, 8 * kib))
    requests.push_back(link.tx.send(tag, piece));
  link.settle();
  for (const hr::Slice& piece : pieces_of(destination, 8 * kib, 8 * kib))
    requests.push_back(link.rx.recv(tag, piece));
  link.rx_node.poll();
  // The receiver reads nothing meanwhile.
  repeat_until([&] {
    link.tx_node.poll();
    return spy.opened_to_peers.size() == count;
  });
  CHECK(link.finish_all(requests) == success);
  CHECK(matches(destination, 1));
}

TEST_CASE("pieces that are staged side by side share a window") {
  const Spy spy;
  Link link{backend()};
  Bytes source = pattern(64 * kib, 1);
  std::vector<hr::Slice> pieces;
  for (std::size_t offset = 0; offset < source.size(); offset += kib)
    pieces.emplace_back(std::span{source}.subspan(offset, kib / 2));
  hr::Buffer destination = link.rx_node.allocate(source.size() / 2);
  pass_pieces(link, pieces, {destination});
  const bool windows = !fallback_about(link.tx.stats(), "memory windows");
  CHECK(spy.opened_to_peers.size() == (windows ? 1 : pieces.size()));
}

TEST_CASE("scattered READs are refilled while others are in flight") {
  // With one completion at a time, it does not matter how quick the device is.
  const Spy spy{{.completions_per_poll = 1}};
  Link link{backend()};
  hr::Buffer source = filled(link.tx_node, 256 * kib, 1);
  hr::Buffer destination = link.rx_node.allocate(2 * source.size());
  pass_pieces(link, {source}, pieces_of(destination, 512, kib));
  CHECK(spy.refills >= 8);
  CHECK(spy.signalled < spy.requests / 3);
}

TEST_CASE("chunks are spread over as many data queue pairs as both ends have") {
  const auto [dialler, listener] =
      GENERATE(std::pair<std::uint8_t, std::uint8_t>{2, 2}, std::pair<std::uint8_t, std::uint8_t>{4, 3},
               std::pair<std::uint8_t, std::uint8_t>{1, 4});
  Backend dialling = backend();
  Backend listening = backend();
  REQUIRE(dialling.options.rdma.data_queue_pairs == 2);
  dialling.options.rdma.data_queue_pairs = dialler;
  listening.options.rdma.data_queue_pairs = listener;
  const Spy spy;
  Link link{dialling, listening};
  const std::size_t count = std::min(dialler, listener);
  hr::Buffer source = link.tx_node.allocate(count * large);
  hr::Buffer destination = link.rx_node.allocate(source.size());
  pass_buffer(link, source, destination, 1);
  CHECK(spy.bytes_read.size() == count);
  for (const auto& [qp, bytes] : spy.bytes_read) CHECK(bytes == large);
}

TEST_CASE("the number of data queue pairs is checked") {
  Backend chosen = backend();
  chosen.options.rdma.data_queue_pairs = GENERATE(as<std::uint8_t>{}, 0, 5);
  const Thrown error = thrown_by([&] { return chosen.node(); });
  CHECK(error.code == hr::Errc::bad_option);
  CHECK(contains(error.text, "data_queue_pairs"));
}

TEST_CASE("a packet with a wrong loan or release ends the channel, and nothing is read") {
  using namespace hr::detail::rdma;
  static constexpr std::size_t body = sizeof(PacketHeader) + 20;
  static constexpr std::size_t length = body + sizeof(ChunkRoute) + offsetof(RemoteRange, length);
  // Each is a byte of the packet that announces a chunk of 64 KiB, and its new value.
  using Change = std::pair<std::size_t, std::uint8_t>;
  const Change change =
      GENERATE(Change{body, 9}, Change{length + 2, 0}, Change{length + 3, 0x80},
               Change{sizeof(PacketHeader), 19}, Change{offsetof(PacketHeader, released), 1});
  CAPTURE(change.first);
  Spy spy;
  Link link{backend()};
  spy.on_packet = [&](std::span<std::byte> packet) {
    const bool has_chunk = packet.size() > body && packet[sizeof(PacketHeader) + 3] == std::byte{0x80};
    if (has_chunk) packet[change.first] = std::byte{change.second};
  };
  const hr::Buffer source = filled(link.tx_node, 64 * kib, 1);
  hr::Buffer destination = link.rx_node.allocate(source.size());
  const hr::Request send = link.tx.send(tag, source);
  CHECK(link.finish(link.rx.recv(tag, destination)).error == hr::Errc::protocol_violation);
  CHECK(all_zero(destination));
}

TEST_CASE("a NIC that is not Soft-RoCE reads a chunk with one READ", "[soft]") {
  const SoftNics nics{"mlx5"};
  Link link{backend()};
  hr::Buffer source = link.tx_node.allocate(64 * kib);
  hr::Buffer destination = link.rx_node.allocate(source.size());
  pass_buffer(link, source, destination, 1);
  std::size_t reads = 0;
  for (const auto& qp : nics->queue_pairs()) reads += qp.reads;
  CHECK(reads == 1);
}

TEST_CASE("a signal that finds no slot is posted at the next completion", "[soft]") {
  using namespace hr::detail::rdma;
  static std::uint32_t latest = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> devices{::ibv_get_device_list(nullptr),
                                                                     &::ibv_free_device_list};
  const std::unique_ptr<ibv_context, int (*)(ibv_context*)> device{::ibv_open_device(*devices),
                                                                   &::ibv_close_device};
  ProtectionDomain domain{device.get(), 0};
  ibv_context recorder{};
  recorder.ops.post_send = [](ibv_qp*, ibv_send_wr* request, ibv_send_wr**) {
    latest = request->imm_data;
    return 0;
  };
  ibv_qp qp{};
  qp.context = &recorder;
  DirectSender sender{domain, qp, 0, 256, large, false};
  for (std::uint32_t number = 1; number <= DirectSender::max_signals + 2; ++number) sender.signal(number);
  CHECK(latest == DirectSender::max_signals);
  sender.on_completion();
  CHECK(latest == DirectSender::max_signals + 2);
}

}  // namespace
}  // namespace test
