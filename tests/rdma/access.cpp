// Contract 12 at the NIC: what a key opens, tried with bare verbs on the receiver's own queue pair.
#include <algorithm>
#include <memory>

#include "rdma/harness/exchange.hpp"
#include "rdma/harness/read_only.hpp"
#include "rdma/harness/site.hpp"
#include "rdma/harness/spy.hpp"
#include "support/catch.hpp"

namespace test {
namespace {

enum class Answer : std::uint8_t { allowed, refused, none };

// It takes the library's completions too, so the channel is of no use afterwards.
Answer try_key(RemoteRead remote, ibv_wr_opcode opcode, std::span<std::byte> local) {
  constexpr std::uint64_t id = 0x7E577E57;
  const auto start = reinterpret_cast<std::uintptr_t>(local.data());
  const std::unique_ptr<ibv_mr, decltype(&::ibv_dereg_mr)> mr{
      ::ibv_reg_mr_iova2(remote.qp->pd, local.data(), local.size(), start, IBV_ACCESS_LOCAL_WRITE),
      &::ibv_dereg_mr};
  EXPECT(mr != nullptr);
  ibv_sge entry{start, static_cast<std::uint32_t>(local.size()), mr->lkey};
  ibv_send_wr request{};
  request.wr_id = id;
  request.sg_list = &entry;
  request.num_sge = 1;
  request.opcode = opcode;
  request.send_flags = IBV_SEND_SIGNALED;
  request.wr.rdma = {remote.address, remote.key};
  ibv_send_wr* rejected = nullptr;
  EXPECT(::ibv_post_send(remote.qp, &request, &rejected) == 0);

  ibv_wc done{};
  repeat_until([&] { return ::ibv_poll_cq(remote.qp->send_cq, 1, &done) == 1 && done.wr_id == id; });
  if (done.status == IBV_WC_SUCCESS) return Answer::allowed;
  if (done.status == IBV_WC_RETRY_EXC_ERR || done.status == IBV_WC_WR_FLUSH_ERR) return Answer::none;
  expect(done.status == IBV_WC_REM_ACCESS_ERR || done.status == IBV_WC_REM_INV_REQ_ERR,
         ::ibv_wc_status_str(done.status), __FILE__, __LINE__);
  return Answer::refused;
}

Backend without_grace() {
  Backend chosen = backend();
  chosen.options.cancel_grace = 0ms;
  chosen.options.rdma.ack_timeout = 60ms;
  return chosen;
}

// A sender whose buffer has one part that is meant for the receiver.
struct Lending {
  static constexpr std::size_t size = 64 * kib;

  explicit Lending(bool windows) : spy{{.memory_windows = windows}} { fill(meant.bytes(), 2); }

  // Polls until the receiver has been given the key, and no further.
  RemoteRead await_key() {
    spy.first_read.reset();
    link.poll_until([&] { return spy.first_read.has_value(); });
    return spy.first_read.value();
  }

  RemoteRead begin_send() {
    requests = {link.tx.send(tag, meant), link.rx.recv(tag, destination)};
    return await_key();
  }

  Spy spy;
  Link link{without_grace()};
  hr::Buffer memory = filled(link.tx_node, 3 * size, 1);
  hr::Slice meant = memory.slice(size, size);
  hr::Buffer destination = link.rx_node.allocate(size);
  std::array<hr::Request, 2> requests;
  Bytes seen = Bytes(size);
};

TEST_CASE("during a transfer its key opens that range, for reading, to that peer") {
  const bool windows = GENERATE(true, false);
  CAPTURE(windows);
  Lending lending{windows};
  Link& link = lending.link;

  SECTION("the range can be read") {
    CHECK(try_key(lending.begin_send(), IBV_WR_RDMA_READ, lending.seen) == Answer::allowed);
    CHECK(matches(lending.seen, 2));
    REQUIRE(lending.spy.opened_to_peers.size() == 1);
    CHECK(lending.spy.opened_to_peers[0].data() == lending.meant.bytes().data());
    CHECK(lending.spy.opened_to_peers[0].size() == Lending::size);
  }
  SECTION("the next byte cannot") {
    RemoteRead remote = lending.begin_send();
    // Soft-RoCE checks a window's key, but only the bounds of the registration under it. The section above
    // shows that the window is bound to the range exactly.
    const bool lax = windows && link.tx.stats().rails.at(0).detail.starts_with("rxe");
    remote.address += (lax ? 2 : 1) * Lending::size;
    CHECK(try_key(remote, IBV_WR_RDMA_READ, std::span{lending.seen}.first(1)) == Answer::refused);
  }
  SECTION("a wrong key stops the lender's rail, which names the cause") {
    RemoteRead remote = lending.begin_send();
    remote.key ^= 0x80;
    CHECK(try_key(remote, IBV_WR_RDMA_READ, lending.seen) == Answer::refused);
    // Soft-RoCE raises no event for this.
    if (!in_guest()) {
      CHECK(lending.requests[0].wait(patience()).error == hr::Errc::peer_lost);
      CHECK(contains(link.tx.stats().reason, "access violation"));
    }
  }
  SECTION("it cannot be written") {
    CHECK(try_key(lending.begin_send(), IBV_WR_RDMA_WRITE, lending.seen) == Answer::refused);
    CHECK(matches(lending.meant.bytes(), 2));
  }
  SECTION("another channel cannot use the key") {
    ibv_qp* const other = lending.begin_send().qp;
    REQUIRE(link.finish_all(lending.requests) == success);
    const hr::Channel other_tx = std::exchange(link.tx, link.tx_node.connect(link.listener.address()));
    const hr::Channel other_rx = std::exchange(link.rx, link.accept());
    RemoteRead remote = lending.begin_send();
    REQUIRE(std::exchange(remote.qp, other) != other);
    CHECK(try_key(remote, IBV_WR_RDMA_READ, lending.seen) == Answer::refused);
    CHECK(all_zero(lending.seen));
  }
}

TEST_CASE("a key to read-only memory opens that range to that peer, and only during the transfer") {
  Lending lending{true};
  Link& link = lending.link;
  const ReadOnlyMemory memory{3 * Lending::size, 3};
  hr::Buffer adopted = link.tx_node.adopt(memory.bytes());
  lending.meant = adopted.slice(0, Lending::size);
  RemoteRead remote = lending.begin_send();

  SECTION("the range can be read") {
    CHECK(try_key(remote, IBV_WR_RDMA_READ, lending.seen) == Answer::allowed);
    CHECK(matches(lending.seen, 3));
  }
  SECTION("the next byte cannot") {
    remote.address += Lending::size;
    CHECK(try_key(remote, IBV_WR_RDMA_READ, std::span{lending.seen}.first(1)) == Answer::refused);
  }
  SECTION("nor can the range, afterwards") {
    REQUIRE(link.finish_all(lending.requests) == success);
    CHECK(try_key(remote, IBV_WR_RDMA_READ, lending.seen) == Answer::refused);
  }
  SECTION("another channel cannot use the key") {
    ibv_qp* const other = remote.qp;
    REQUIRE(link.finish_all(lending.requests) == success);
    const hr::Channel other_tx = std::exchange(link.tx, link.tx_node.connect(link.listener.address()));
    const hr::Channel other_rx = std::exchange(link.rx, link.accept());
    remote = lending.begin_send();
    REQUIRE(std::exchange(remote.qp, other) != other);
    CHECK(try_key(remote, IBV_WR_RDMA_READ, lending.seen) == Answer::refused);
  }
  // The memory must outlive all that uses it.
  destroy(link.tx);
  lending.requests = {};
}

TEST_CASE("a key opens nothing once its transfer has ended") {
  const bool windows = GENERATE(true, false);
  CAPTURE(windows);
  Lending lending{windows};
  Link& link = lending.link;
  RemoteRead remote;
  SECTION("a send") {
    remote = lending.begin_send();
    REQUIRE(link.finish_all(lending.requests) == success);
  }
  SECTION("a read of a window that is then revoked") {
    hr::Window window = link.tx.expose(lending.meant);
    hr::Request read = link.rx.read(window.token(), 0, lending.destination);
    remote = lending.await_key();
    REQUIRE(link.finish(read).error == success);
    link.settle();
    window.revoke();
  }
  REQUIRE(matches(lending.destination.bytes(), 2));
  REQUIRE(link.tx.stats().state == hr::ChannelState::open);
  CHECK(try_key(remote, IBV_WR_RDMA_READ, lending.seen) == Answer::refused);
  CHECK(all_zero(lending.seen));
}

TEST_CASE("a key opens nothing once its transfer has been cut short") {
  const bool windows = GENERATE(true, false);
  CAPTURE(windows);
  Lending lending{windows};
  Link& link = lending.link;
  hr::Window window = link.tx.expose(lending.meant);
  lending.requests[0] = link.rx.read(window.token(), 0, lending.destination);
  const RemoteRead remote = lending.await_key();
  window.revoke();
  REQUIRE(link.tx.stats().error == hr::Errc::aborted);
  CHECK(try_key(remote, IBV_WR_RDMA_READ, lending.seen) == Answer::none);
  CHECK(all_zero(lending.seen));
}

}  // namespace
}  // namespace test
