// Losing and regaining rails, in virtual time.
#include "sim/harness/stream.hpp"
#include "support/catch.hpp"
#include "support/trace.hpp"

namespace test::sim {
namespace {

const World::Cables unlike_rails{{.rate = gbit(4)}, {.rate = gbit(1)}};

TEST_CASE("a lost rail stalls the channel for at most 200 ms, and returns within 3 s of healing") {
  enum class Harm : std::uint8_t { silent, silent_out, silent_back, error };
  const Harm harm = GENERATE(Harm::silent, Harm::silent_out, Harm::silent_back, Harm::error);
  const std::size_t lost = GENERATE(as<std::size_t>{}, 0, 1);
  CAPTURE(harm, lost);
  World world;
  Pair& pair = world.connect(unlike_rails);
  Cable& cable = *pair.cables[lost];
  Stream stream{world, pair, mib, 16};
  world.run_for(300ms);

  if (harm == Harm::error) world.network.break_cable(cable, world.now(), 1s);
  cable.silent = {harm == Harm::silent || harm == Harm::silent_out,
                  harm == Harm::silent || harm == Harm::silent_back};
  world.run_for(200ms);
  for (const std::size_t side : {dialler, acceptor}) {
    CHECK(pair.rail(lost, side).state >= hr::RailState::probing);  // a new one may be half made
    CHECK(pair.rail(lost, side).failovers == 1);
  }
  CHECK(pair.ends[dialler].stats().fallbacks.size() == 1);
  CHECK(stream.rate_over(2s) / unlike_rails[1 - lost].rate >= 0.97);

  cable.heal();
  const std::uint64_t before = pair.rail(lost).bytes_sent;
  for (int step = 0; step < 30 && pair.rail(lost).bytes_sent == before; ++step) world.run_for(100ms);
  CHECK(pair.rail(lost).bytes_sent > before);
  CHECK(stream.rate_over(1s) / gbit(5) >= 0.9);
  CHECK(stream.longest_stall() <= 200);
  CHECK(pair.failovers() == 2);
  CHECK(pair.ends[dialler].stats().fallbacks.empty());
}

TEST_CASE("a notice waits for the pieces that a lost rail held") {
  const std::size_t lost = GENERATE(as<std::size_t>{}, 0, 1);
  const int cut_after = GENERATE(0, 1, 3, 6, 9);
  CAPTURE(lost, cut_after);
  constexpr std::size_t block = 4 * kib;
  const Bytes source = pattern(4 * mib, 1);
  Bytes destination(source.size());
  std::vector<std::size_t> blocks;
  for (std::size_t left = source.size() / block; left != 0; --left) blocks.push_back(left - 1);
  World world;
  world.network.moves_payload = true;
  Pair& pair = world.connect({{.rate = gbit(2)}, {.rate = gbit(1), .delay = 1ms}});
  const hr::Window window = pair.ends[acceptor].expose(destination);
  hr::Request notice = pair.ends[acceptor].recv(hr::Tag{1}, hr::Slice{});
  hr::Request write = pair.ends[dialler].write(
      window.token(), hr::PieceList::blocks(source, blocks, blocks, block), {hr::Tag{1}});
  bool whole_at_notice = false;
  {
    bool noticed = false;
    const Program owner{*pair.hosts[acceptor], [&] {
                          if (!noticed && notice.done()) whole_at_notice = destination == source;
                          noticed = notice.done();
                          return false;
                        }};
    world.run_for(cut_after * 1ms);
    REQUIRE(!noticed);
    pair.cables[lost]->silent = {true, true};
    REQUIRE(world.run_until([&] { return noticed && write.done(); }, 2s));
  }
  CHECK(whole_at_notice);
  CHECK(notice.wait().error == success);
  CHECK(write.wait().error == success);
}

TEST_CASE("a trace shows a failover, its cause, and the rail that replaces the lost one") {
  const ScratchFile file;
  {
    World world;
    Pair& pair = world.connect({{.rate = mbit(100)}, {.rate = mbit(50)}}, {.trace_file = file.path()});
    const Stream stream{world, pair, mib, 4};
    world.run_for(300ms);
    pair.cables[1]->silent = {true, true};
    world.run_for(500ms);
    pair.cables[1]->heal();
    world.run_for(4s);
    REQUIRE(pair.in_service(1));
  }
  std::size_t failed = 0;
  std::size_t served = 0;
  for (const TraceSpan& rail : read_trace(file.path()).find("rail")) {
    served += rail.phases() == "connecting, up, in service";
    if (rail.find("failover").empty()) continue;
    ++failed;
    CHECK(rail.phases() == "connecting, up, in service, fenced");
    CHECK(contains(rail.find("failover").at(0).arg("reason"), "it was silent"));
    CHECK(rail.find("resend").size() == 1);
  }
  CHECK(failed == 2);
  CHECK(served == 4);
}

TEST_CASE("a peer that polls seldom, or not at all for a while, loses no rail") {
  const std::size_t side = GENERATE(as<std::size_t>{}, dialler, acceptor);
  const int interval = GENERATE(3, 15, 100, 3000);
  CAPTURE(side, interval);
  World world;
  Pair& pair = world.connect({{.rate = gbit(10)}, {.rate = mbit(100), .delay = 1ms}});
  Stream stream{world, pair};
  world.run_for(200ms);
  pair.hosts.at(side)->poll_interval = Millis{interval};
  world.run_for(4s);
  pair.hosts.at(side)->poll_interval = {};
  pair.hosts.at(side)->away_until = {};
  world.run_for(500ms);
  CHECK(pair.failovers() == 0);
  CHECK(stream.rate_over(200ms) / gbit(10) >= 0.9);
}

TEST_CASE("a silence on every rail at once loses none") {
  World world;
  Pair& pair = world.connect(unlike_rails);
  Stream stream{world, pair};
  world.run_for(200ms);
  for (Cable* const cable : pair.cables) cable->cut();
  world.run_for(2s);
  for (Cable* const cable : pair.cables) cable->heal();
  world.run_for(500ms);
  CHECK(pair.failovers() == 0);
  CHECK(stream.rate_over(500ms) / gbit(5) >= 0.9);
}

TEST_CASE("an idle channel falls silent, and finds a dead rail at its next use") {
  const int delay = GENERATE(1, 12);
  const std::size_t lost = GENERATE(as<std::size_t>{}, 0, 1);
  CAPTURE(delay, lost);
  World world;
  Pair& pair = world.connect({{.delay = Millis{delay}}, {.delay = Millis{delay} * 3 / 2}});
  time_message(world, pair, mib);
  world.run_for(1s);
  const std::uint64_t frames = world.network.frames_sent;
  pair.cables[lost]->cut();
  world.run_for(5s);
  CHECK(world.network.frames_sent == frames);
  CHECK(pair.failovers() == 0);
  time_message(world, pair, 64);
  world.run_for(1s);
  CHECK(pair.rail(lost).failovers == 1);
}

TEST_CASE("an address that is dead at connect joins later") {
  const LastRail last = GENERATE(LastRail::refuses, LastRail::silent);
  CAPTURE(last);
  World world;
  Host& from = world.add_host();
  Host& to = world.add_host();
  Pair& pair = world.connect(from, to, {{.rate = gbit(1)}, {.rate = gbit(1)}}, last);
  Stream stream{world, pair};
  CHECK(stream.rate_over(2s) / gbit(1) >= 0.95);
  CHECK(pair.ends[dialler].stats().rails.size() == 1);
  CHECK(pair.ends[dialler].stats().fallbacks.size() == 1);

  hr::Listener second;
  if (pair.closed_port) {
    const std::string address = pair.closed_port->address();
    pair.closed_port.reset();
    second = to.node.listen(address);
  }
  pair.cables[1]->heal();
  world.run_for(3s);
  CHECK(pair.in_service(1));
  CHECK(stream.rate_over(1s) / gbit(2) >= 0.95);
  CHECK(pair.ends[dialler].stats().fallbacks.empty());
}

}  // namespace
}  // namespace test::sim
