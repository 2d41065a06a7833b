// Buffers and slices, from each kind of node.
#include "support/catch.hpp"
#include "support/child.hpp"
#include "support/link.hpp"
#include "support/nodes.hpp"
#include "support/process.hpp"

namespace test {
namespace {

// Shm allocates memory that a peer can map, and Tcp ordinary memory.
hr::AnyNode any_node() { return GENERATE(false, true) ? make_node<ShmNode>({}) : make_node<TcpNode>({}); }

TEST_CASE("a buffer is zeroed, page-aligned and of its exact size") {
  hr::AnyNode node = any_node();
  for (const std::size_t size : {std::size_t{1}, 4 * kib, 4 * kib + 1, 2 * mib, 2 * mib + 1}) {
    for (int round = 0; round < 2; ++round) {  // the second may get the first one's memory
      CAPTURE(size);
      hr::Buffer buffer = node.allocate(size);
      CHECK(buffer.size() == size);
      CHECK(buffer.bytes().size() == size);
      CHECK(buffer.memory() == hr::Memory::host);
      CHECK(reinterpret_cast<std::uintptr_t>(buffer.bytes().data()) % (4 * kib) == 0);
      CHECK(all_zero(buffer.bytes()));
      fill(buffer.bytes(), 1);
    }
  }
}

TEST_CASE("empty buffers are legal") {
  hr::AnyNode node = any_node();
  for (const hr::Buffer& buffer : {hr::Buffer{}, node.allocate(0), node.allocate(0, hr::Memory::pinned),
                                   node.adopt({}), node.adopt({}, hr::Memory::pinned)}) {
    CHECK(buffer.size() == 0);
    CHECK(buffer.bytes().empty());
    CHECK(buffer.slice(0).size() == 0);
  }
}

TEST_CASE("a size that cannot be had is an error") {
  hr::AnyNode node = any_node();
  for (const std::size_t size : {std::size_t{1} << 60U, SIZE_MAX - 100, SIZE_MAX}) {
    CAPTURE(size);
    CHECK(thrown_by([&] { return node.allocate(size); }).code != success);
  }
}

TEST_CASE("a slice is a view of the range it names, and never passes the end") {
  hr::Buffer buffer = any_node().allocate(100);
  CHECK(buffer.slice(10, 20).bytes().data() == &buffer.bytes()[10]);
  CHECK(buffer.slice(10, 20).size() == 20);
  CHECK(std::as_const(buffer).slice(10).bytes().data() == &buffer.bytes()[10]);
  CHECK(buffer.slice(10).size() == 90);
  CHECK(buffer.slice(100).size() == 0);

  CHECK(thrown_by([&] { return buffer.slice(101); }).code == hr::Errc::out_of_range);
  CHECK(thrown_by([&] { return buffer.slice(1, 100); }).code == hr::Errc::out_of_range);
  CHECK(thrown_by([&] { return buffer.slice(2, SIZE_MAX); }).code == hr::Errc::out_of_range);
}

TEST_CASE("a move hands over the memory, and leaves an empty buffer") {
  hr::AnyNode node = any_node();
  std::array buffers{filled(node, small, 1), node.allocate(8)};
  const std::byte* address = buffers[0].bytes().data();
  buffers[1] = std::move(buffers[0]);
  CHECK(buffers[0].size() == 0);
  CHECK(buffers[1].bytes().data() == address);
  CHECK(matches(buffers[1].bytes(), 1));
}

TEST_CASE("adopt neither copies nor frees the caller's memory") {
  Bytes own = pattern(10 * kib, 1);
  hr::Buffer adopted = any_node().adopt(std::span{own}.subspan(3));
  CHECK(adopted.bytes().data() == &own[3]);
  CHECK(adopted.size() == own.size() - 3);
  destroy(adopted);
  CHECK(matches(own, 1));
}

TEST_CASE("buffers still come when descriptors have run out") {
  check_in_child([] {
    limit_descriptors(64);
    Link link{Backend::of<ShmNode>()};
    std::vector<hr::Buffer> buffers;
    while (buffers.size() < 200) buffers.push_back(filled(link.tx_node, 64 * kib, buffers.size()));
    Bytes destination(64 * kib);
    for (std::uint64_t seed = 0; seed < buffers.size(); ++seed) {
      std::array requests{link.tx.send(tag, buffers[seed]), link.rx.recv(tag, std::span{destination})};
      EXPECT_CODE(link.finish_all(requests), success);
      EXPECT(matches(destination, seed));
    }
  });
}

TEST_CASE("in a program that does not include cuda.hpp, asking for CUDA memory names that header") {
  hr::AnyNode node = Backend::of<TcpNode>().node();
  const Thrown error = thrown_by([&] { return node.allocate(small, hr::Memory::cuda(0)); });
  CHECK(error.code == hr::Errc::no_gpu);
  CHECK(contains(error.text, "headrace/cuda.hpp"));
}

}  // namespace
}  // namespace test
