// Contract 10: in a forked child the parent's objects are inert, and hold nothing open.
#include "support/catch.hpp"
#include "support/hub.hpp"

namespace test {
namespace {

// A link with a bulk message partly across it.
struct MidTransfer {
  MidTransfer() {
    link.poll_until([&] { return touched(destination); });
  }

  bool completes() {
    EXPECT_OK(link.finish(receive));
    EXPECT_OK(link.finish(send));
    return matches(destination, 1) && link.carries();
  }

  Link link{backend()};
  hr::Buffer source = filled(link.tx_node, bulk / 2, 1);
  hr::Buffer destination = allocate(link.rx_node, bulk / 2);
  hr::Window window = link.tx.expose(source);
  hr::Request send = link.tx.send(tag, source);
  hr::Request receive = link.rx.recv(tag, destination);
};

TEST_CASE("a child that destroys all it inherited leaves the parent's transfer intact", "[brief]") {
  std::optional<MidTransfer> transfer{std::in_place};
  Child{[&](const Line&) { transfer.reset(); }}.join();
  CHECK(transfer->completes());
  hr::Channel next = transfer->link.tx_node.connect(transfer->link.listener.address());
  CHECK(transfer->link.finish(next.ready()).error == success);
}

TEST_CASE("a child that uses an inherited handle gets forked") {
  MidTransfer transfer;
  Link& link = transfer.link;
  Bytes bytes(small);
  hr::Request pending = link.rx.recv(other_tag, std::span{bytes});
  Child{[&](const Line&) {
    EXPECT_CODE(pending.wait(patience()).error, hr::Errc::forked);
    EXPECT_CODE(link.tx.send(other_tag, std::span{bytes}).wait(patience()).error, hr::Errc::forked);
    EXPECT_CODE(link.rx.recv(tag, std::span{bytes}).wait(patience()).error, hr::Errc::forked);
    EXPECT_CODE(link.tx.close().wait(patience()).error, hr::Errc::forked);
    EXPECT_CODE(thrown_by([&] { return link.listener.accept(); }).code, hr::Errc::forked);
    EXPECT_CODE(thrown_by([&] { return link.rx_node.listen(backend().listen); }).code, hr::Errc::forked);
  }}.join();
  CHECK(transfer.completes());
  CHECK_FALSE(pending.test());
}

TEST_CASE("a child can make nodes of its own, and then drop what it inherited") {
  std::optional<Link> inherited{std::in_place, backend()};
  Child{[&](const Line&) {
    Link own{backend()};  // may get the descriptor numbers that the inherited objects had
    inherited.reset();
    EXPECT(own.carries(large));
  }}.join();
  CHECK(inherited->carries(large));
}

TEST_CASE("a lingering child does not keep its parent's port") {
  Hub hub{backend()};
  const std::string address = hub.listener.address();
  const Child lingering{[](const Line& parent) {
    parent.say("running");
    parent.hear();
  }};
  lingering.line().hear();
  destroy(hub.listener);
  CHECK(hub.node.listen(address).address() == address);
}

TEST_CASE("a peer's death is noticed although its child lingers") {
  Hub hub{backend()};
  Peer peer = hub.spawn([](Remote& remote) {
    // Not a Child, which would die with its parent. It takes over the line, and ends when that does.
    if (checked(::fork(), "fork") == 0) {
      remote.parent.say("lingering");
      remote.parent.hear();
      remote.parent.say("still here");
      ::_exit(0);
    }
    ::pause();
  });
  peer.process.line().hear(hub.node);
  peer.process.kill();

  Bytes destination(small);
  const Stopwatch watch;
  CHECK(peer.channel.recv(tag, std::span{destination}).wait(patience() / 2).error == hr::Errc::peer_lost);
  CHECK(watch.elapsed() < scaled(1s));
  peer.process.line().say();
  CHECK(peer.process.line().hear() == "still here");
}

}  // namespace
}  // namespace test
