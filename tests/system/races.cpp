// Events in an awkward order, which each test forces by choosing which end polls.
#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/namespaces.hpp"
#include "support/nodes.hpp"

namespace test {
namespace {

Backend shm_or_tcp(bool shm) { return shm ? Backend::of<ShmNode>() : Backend::of<TcpNode>(); }

// Lets one end do all that it can without the other.
void poll_alone(hr::AnyNode& node) {
  repeat_until([&] { return !node.poll(a_moment()); });
}

TEST_CASE("arm does not let the caller sleep on a request that it has just ended") {
  const bool shm = GENERATE(false, true);
  CAPTURE(shm);
  Link link{shm_or_tcp(shm)};
  link.settle();
  const Bytes source = pattern(large, 1);
  // The small send queues behind the large one, so it ends only when the node next runs.
  const hr::Request ahead = link.tx.send(tag, std::span{source});
  hr::Request send = link.tx.send(other_tag, std::span{source}.first(small));
  REQUIRE(link.tx.stats().messages_sent == 0);

  CHECK_FALSE(link.tx_node.arm());
  CHECK(link.tx.stats().messages_sent == 1);
  CHECK(send.wait(0s).error == success);
  repeat_until([&] { return link.tx_node.arm(); });
}

TEST_CASE("a close ends when the send that it waited for is withdrawn") {
  const bool shm = GENERATE(false, true);
  const bool matched = GENERATE(false, true);
  CAPTURE(shm, matched);
  Link link{shm_or_tcp(shm)};
  const Bytes source = pattern(large, 1);
  Bytes destination(large);
  hr::Request send = link.tx.send(tag, std::span{source});
  hr::Request closing = link.tx.close();
  link.settle();
  REQUIRE_FALSE(closing.test());
  hr::Request receive = link.rx.recv(matched ? tag : other_tag, std::span{destination});
  poll_alone(link.rx_node);

  CHECK(send.cancel().error == hr::Errc::cancelled);
  CHECK(link.finish(closing).error == success);
  CHECK(link.finish(receive).error == hr::Errc::closed);
  CHECK(all_zero(destination));
}

TEST_CASE("a granted send that waits behind another cancels without harm to the channel") {
  const bool shm = GENERATE(false, true);
  CAPTURE(shm);
  Link link{shm_or_tcp(shm)};
  const Bytes source = pattern(bulk, 1);
  Bytes first(bulk);
  Bytes second(large);
  hr::Request ahead = link.tx.send(tag, std::span{source});
  hr::Request behind = link.tx.send(other_tag, std::span{source}.first(large));
  link.settle();
  std::array receives{link.rx.recv(tag, std::span{first}), link.rx.recv(other_tag, std::span{second})};
  poll_alone(link.rx_node);
  poll_alone(link.tx_node);
  REQUIRE(link.tx.stats().bytes_copied > 0);  // so the grants have come

  CHECK(behind.cancel().error == hr::Errc::cancelled);
  REQUIRE(link.finish(ahead).error == success);
  CHECK(link.finish(receives[0]).error == success);
  CHECK(matches(first, 1));
  CHECK(link.carries());
  CHECK(all_zero(second));
}

TEST_CASE("a peer's exit is noticed although one of its addresses is cut") {
  const bool first_is_cut = GENERATE(false, true);
  CAPTURE(first_is_cut);
  check_in_child([&] {
    const std::string doomed = "192.0.2.3";
    const hr::Options options{.trust_network = true, .host_timeout = 1h};
    Child far = start_far_host([&](const Line& near) {
      ip({"address", "add", doomed + "/24", "dev", far_device});
      hr::AnyNode own = make_node<TcpNode>(options);
      hr::Listener listener =
          own.listen(first_is_cut ? doomed + ":0," + far_host + ":0" : far_host + ":0," + doomed + ":0");
      near.say(listener.address());
      hr::Channel accepted = accept_from(listener);
      give_echo(own, accepted);
      near.hear(own);
      // Without the address, the host neither answers there nor tells of the exit.
      ip({"address", "delete", doomed + "/24", "dev", far_device});
      near.say("cut");
      near.hear();
    });
    hr::AnyNode node = make_node<TcpNode>(options);
    hr::Channel channel = node.connect(far.line().hear());
    ask_echo(node, channel);
    EXPECT(channel.stats().rails.size() == 2);
    Bytes bytes(small);
    hr::Request receive = channel.recv(tag, std::span{bytes});
    poll_alone(node);
    far.line().say();
    far.line().hear(node);

    far.kill();
    EXPECT_CODE(receive.wait(patience()).error, hr::Errc::peer_lost);
  });
}

}  // namespace
}  // namespace test
