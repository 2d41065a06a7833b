#include "rdma/harness/exchange.hpp"

namespace test {
namespace {

// This is more messages than a rail has receives, or can expose chunks.
class Burst {
 public:
  Burst(hr::AnyNode& tx_node, hr::Channel& tx, hr::AnyNode& rx_node, hr::Channel& rx)
      : source_{allocate(tx_node, count * stride)}, destination_{allocate(rx_node, count * stride)} {
    for (std::size_t index = 0; index < count; ++index) {
      fill(part(source_, index), index);
      requests_.push_back(rx.recv(tag, part(destination_, index)));
      requests_.push_back(tx.send(tag, part(source_, index)));
    }
  }

  void finish(Link& link) {
    EXPECT_CODE(link.finish_all(requests_), success);
    for (std::size_t index = 0; index < count; ++index) EXPECT(matches(part(destination_, index), index));
  }

 private:
  static constexpr std::size_t count = 160;
  static constexpr std::size_t stride = 9 * kib;

  static hr::Slice part(hr::Buffer& buffer, std::size_t index) {
    constexpr std::array<std::size_t, 4> sizes{8, 3 * kib, 4 * kib, stride};
    return buffer.slice(index * stride, sizes.at(index % sizes.size()));
  }

  hr::Buffer source_;
  hr::Buffer destination_;
  std::vector<hr::Request> requests_;
};

}  // namespace

void pass_buffer(Link& link, hr::Buffer& source, hr::Buffer& destination, std::uint64_t seed) {
  fill(source, seed);
  std::array requests{link.tx.send(tag, source), link.rx.recv(tag, destination)};
  EXPECT_CODE(link.finish_all(requests), success);
  EXPECT(matches(destination, seed));
}

std::vector<hr::Slice> pieces_of(hr::Buffer& buffer, std::size_t size, std::size_t stride) {
  std::vector<hr::Slice> pieces;
  for (std::size_t offset = 0; offset + size <= buffer.size(); offset += stride)
    pieces.push_back(buffer.slice(offset, size));
  return pieces;
}

void pass_pieces(Link& link, const std::vector<hr::Slice>& sources,
                 const std::vector<hr::Slice>& destinations) {
  const auto joined = [](const std::vector<hr::Slice>& pieces) {
    Bytes all;
    for (const hr::Slice& piece : pieces) {
      const Bytes part = copy_of(piece);
      all.insert(all.end(), part.begin(), part.end());
    }
    return all;
  };
  std::array requests{link.tx.send(tag, sources), link.rx.recv(tag, destinations)};
  EXPECT_CODE(link.finish_all(requests), success);
  EXPECT(joined(sources) == joined(destinations));
}

void exchange_everything(Link& link, std::size_t size) {
  Burst there{link.tx_node, link.tx, link.rx_node, link.rx};
  Burst back{link.rx_node, link.rx, link.tx_node, link.tx};
  there.finish(link);
  back.finish(link);

  hr::Buffer local = allocate(link.tx_node, size);
  hr::Buffer remote = allocate(link.rx_node, size);
  pass_buffer(link, local, remote, 1);
  EXPECT(link.carries(size));

  hr::Window window = link.rx.expose(remote);
  fill(local, 2);
  EXPECT_OK(link.finish(link.tx.write(window.token(), 0, local)));
  EXPECT(matches(remote, 2));
  fill(remote, 3);
  EXPECT_OK(link.finish(link.tx.read(window.token(), 0, local)));
  EXPECT(matches(local, 3));
}

void poll_until_lent(Link& link, const Spy& spy) {
  std::size_t packets = 0;
  repeat_until([&] {
    link.rx_node.poll();
    packets = spy.packets;
    link.tx_node.poll();
    return !spy.opened_to_peers.empty();
  });
  // A chunk is announced once its window is bound.
  repeat_until([&] {
    link.tx_node.poll();
    return spy.packets != packets;
  });
}

}  // namespace test
