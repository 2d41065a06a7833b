// Contract 10: handles move, and may be destroyed in any order.
#include <algorithm>
#include <random>

#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/process.hpp"

namespace test {
namespace {

template <class... Handles>
constexpr bool move_only = ((std::is_nothrow_move_constructible_v<Handles> &&
                             std::is_move_assignable_v<Handles> && !std::is_copy_constructible_v<Handles>) &&
                            ...);
static_assert(
    move_only<hr::AnyNode, hr::Listener, hr::Channel, hr::Request, hr::Window, hr::Buffer, hr::Pool>);

TEST_CASE("everything may be destroyed in any order, with transfers under way", "[brief]") {
  Backend chosen = backend();
  chosen.options.cancel_grace = 1ms;
  const std::size_t descriptors = open_descriptors().size();
  for (unsigned seed = 0; seed < 40 / chosen.shrink; ++seed) {
    CAPTURE(seed);
    Link link{chosen};
    hr::Buffer source = allocate(link.tx_node, 4 * large);
    hr::Buffer exposed = allocate(link.rx_node, 4 * large);
    hr::Pool pool{allocate(link.rx_node, 4 * large)};
    hr::Window window = link.expose(exposed);
    hr::Channel dialling = link.tx_node.connect(link.listener.address());
    hr::Request send = link.tx.send(tag, source);
    hr::Request write = link.tx.write(window.token(), 0, source);
    hr::Request receive = link.rx.recv(tag, pool);
    hr::Request unmatched = link.rx.recv(other_tag, exposed.slice(0, 1));
    for (unsigned round = 0; round < seed % 8; ++round) link.poll();

    std::vector<std::function<void()>> steps;
    const auto add = [&](auto&... handles) { (steps.emplace_back([&handles] { destroy(handles); }), ...); };
    add(link.tx_node, link.rx_node, link.listener, link.tx, link.rx, dialling);
    add(source, exposed, pool, window, send, write, receive, unmatched);
    std::ranges::shuffle(steps, std::mt19937{seed});
    for (const auto& step : steps) step();
    REQUIRE(open_descriptors().size() == descriptors);
  }
}

TEST_CASE("when a node goes, its requests are aborted and its handles say so") {
  Link link{backend()};
  hr::Buffer buffer = filled(link.rx_node, large, 1);
  hr::Request pending = link.rx.recv(tag, buffer);
  Bytes idle(small);
  hr::Request peers = link.tx.recv(tag, std::span{idle});
  destroy(link.rx_node);

  CHECK(pending.wait().error == hr::Errc::aborted);
  CHECK(link.rx.send(tag, buffer).wait().error == hr::Errc::invalid_handle);
  CHECK(thrown_by([&] { return link.listener.accept(); }).code == hr::Errc::invalid_handle);
  CHECK(matches(buffer, 1));
  CHECK(peers.wait(patience()).error == hr::Errc::closed);
}

TEST_CASE("moving a handle does not disturb what it owns") {
  Link link{backend()};
  hr::Buffer source = filled(link.tx_node, large, 1);
  hr::Buffer destination = allocate(link.rx_node, large);
  hr::Request send = link.tx.send(tag, source);
  hr::Request receive = link.rx.recv(tag, destination);
  link.poll();

  hr::AnyNode tx_node = std::move(link.tx_node);
  const hr::Channel tx = std::move(link.tx);
  const hr::Buffer moved_destination = std::move(destination);
  hr::Request moved_receive = std::move(receive);
  repeat_until([&] {
    tx_node.poll();
    return moved_receive.test();
  });
  CHECK(moved_receive.wait().error == success);
  CHECK(matches(moved_destination, 1));
}

TEST_CASE("calls on an empty handle give invalid_handle") {
  Link link{backend()};
  hr::Buffer buffer = allocate(link.tx_node, small);
  hr::Window window = link.expose(buffer);
  const hr::WindowToken token = window.token();
  hr::Request request = link.tx.recv(tag, buffer);
  CHECK(static_cast<bool>(request));
  CHECK_FALSE(static_cast<bool>(hr::Request{}));
  destroy(request);
  destroy(window);
  destroy(link.tx);
  destroy(link.listener);
  destroy(link.tx_node);

  CHECK_FALSE(static_cast<bool>(request));
  CHECK(request.wait().error == hr::Errc::invalid_handle);
  CHECK(request.cancel().error == hr::Errc::invalid_handle);
  std::array requests{link.tx.ready(), link.tx.send(tag, buffer),       link.tx.recv(tag, buffer),
                      link.tx.flush(), link.tx.write(token, 0, buffer), link.tx.read(token, 0, buffer),
                      link.tx.close()};
  for (hr::Request& each : requests) CHECK(each.wait().error == hr::Errc::invalid_handle);
  for (const Thrown& error :
       {thrown_by([&] { return link.tx.expose(buffer); }), thrown_by([&] { return link.listener.accept(); }),
        thrown_by([&] { return link.tx_node.listen(backend().listen); }),
        thrown_by([&] { return allocate(link.tx_node, small); })}) {
    CHECK(error.code == hr::Errc::invalid_handle);
  }
}

}  // namespace
}  // namespace test
