// A peer of an earlier release names fewer features. A relay that hides one makes each end take the other for
// such a peer.
#include "support/catch.hpp"
#include "support/nodes.hpp"
#include "support/relay.hpp"

namespace test {
namespace {

TEST_CASE("a peer without lists refuses only scattered ones, in words that name both versions") {
  Relay relay;
  relay.hide("lists");
  Link link{Backend::of<TcpNode>(), &relay};
  hr::Buffer remote = allocate(link.rx_node, 2 * large);
  const hr::Window window = link.rx.expose(remote);
  const hr::Buffer local = filled(link.tx_node, 2 * large, 1);

  const hr::PieceList scattered = hr::PieceList::blocks(local, {1, 0}, {1, 0}, large);
  CHECK(link.finish(link.tx.write(window.token(), scattered)).error == hr::Errc::version_mismatch);
  const std::string reason = fallback_about(link.tx.stats(), "lists").value_or("");
  CHECK((contains(reason, "1.0") && contains(reason, "1.1")));
  CHECK(all_zero(remote));

  const hr::PieceList in_order = hr::PieceList::blocks(local, {0, 1}, {0, 1}, large);
  CHECK(link.finish(link.tx.write(window.token(), in_order, {tag})).error == success);
  CHECK(link.finish(link.rx.recv(tag, hr::Slice{})).error == success);
  CHECK(matches(remote, 1));
  CHECK(link.finish(link.tx.close()).error == success);
}

}  // namespace
}  // namespace test
