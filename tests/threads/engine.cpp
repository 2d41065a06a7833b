// An engine's calls, from many threads at once.
#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <headrace/engine/impl/channel_impl.hpp>
#include <memory>

#include "support/child.hpp"
#include "threads/harness/engines.hpp"

namespace test {
namespace {

// One field of the status of each thread whose name starts as an engine's do.
std::vector<std::string> status_of_engine_threads(const std::string& field) {
  std::vector<std::string> values;
  for (const auto& task : std::filesystem::directory_iterator{"/proc/self/task"}) {
    std::ifstream status{task.path() / "status"};
    std::string line;
    if (!std::getline(status, line) || !contains(line, "hr-engine-")) continue;
    while (std::getline(status, line)) {
      if (line.starts_with(field + ":\t")) values.push_back(line.substr(field.size() + 2));
    }
  }
  return values;
}

}  // namespace

TEST_CASE("threads post to one channel of an engine at once, and each keeps its order") {
  const unsigned threads = GENERATE(1U, 2U);
  const bool shm = GENERATE(false, true);
  EnginePair pair{{threads, threads, shm}};
  const auto size_of = [](std::uint64_t number) { return number == 7 ? three_parts : 1 + number * 1777; };
  constexpr std::uint64_t count = 40;
  on_threads(8, [&](unsigned index) {
    const hr::Tag own{index / 2};
    const bool sends = index % 2 == 0;
    std::vector<Bytes> messages;
    std::vector<hr::EngineRequest> requests;
    for (std::uint64_t number = 0; number < count; ++number) {
      messages.push_back(sends ? pattern(size_of(number), own.value * count + number)
                               : Bytes(size_of(number)));
      requests.push_back(sends ? pair.tx.send(own, messages.back()) : pair.rx.recv(own, messages.back()));
    }
    for (std::uint64_t number = 0; number < count; ++number) {
      const hr::Result result = requests[number].wait(patience());
      EXPECT_OK(result);
      EXPECT(result.size == size_of(number) && result.tag == own);
      EXPECT(matches(messages[number], own.value * count + number));
    }
  });
  CHECK(pair.rx.stats().messages_received == 4 * count);
}

TEST_CASE("an engine talks to a node, and says why it uses one thread") {
  hr::AnyEngine engine = make_engine(3);
  TcpNode node;
  hr::EngineListener engines_listener = engine.listen("127.0.0.1:0");
  hr::Listener nodes_listener = node.listen("127.0.0.1:0");
  const bool engine_dials = GENERATE(true, false);
  hr::EngineChannel ours = engine_dials ? engine.connect(nodes_listener.address()) : hr::EngineChannel{};
  hr::Channel theirs = engine_dials ? nodes_listener.accept() : node.connect(engines_listener.address());
  REQUIRE(theirs.ready().wait(patience()).error == success);
  if (!engine_dials) ours = engines_listener.accept();

  hr::Buffer buffer = node.allocate(three_parts);
  const hr::Buffer source = filled(engine, three_parts, 1);
  hr::EngineRequest sent = ours.send(tag, source);
  CHECK(theirs.recv(tag, buffer).wait(patience()).error == success);
  CHECK(matches(buffer, 1));
  zero(buffer);
  const hr::Window window = theirs.expose(buffer);
  hr::EngineRequest written = ours.write(window.token(), 0, source, hr::Notice{other_tag});
  CHECK(theirs.recv(other_tag, hr::Slice{}).wait(patience()).error == success);
  CHECK(matches(buffer, 1));
  CHECK(sent.wait(patience()).size == three_parts);
  CHECK(written.wait(patience()).size == three_parts);
  CHECK(threads_that_sent(ours) == 1);
  CHECK(why_fewer_threads(ours) == "the peer has one");
}

TEST_CASE("a wait on an engine's request times out, and another thread may cancel it") {
  EnginePair pair{{1, 1}};
  Bytes bytes(small);
  hr::EngineRequest request = pair.rx.recv(tag, bytes);
  CHECK(request.wait(1ms).error == hr::Errc::timed_out);
  CHECK(request.state() == hr::RequestState::waiting);
  CHECK_FALSE(request.done());
  on_threads(4, [&](unsigned index) {
    EXPECT_CODE((index < 2 ? request.wait(patience()) : request.cancel()).error, hr::Errc::cancelled);
  });
  CHECK(request.state() == hr::RequestState::ended);
  CHECK(pair.rx.recv(tag, bytes).wait(1ms).error == hr::Errc::timed_out);
  CHECK(hr::EngineRequest{}.wait().error == hr::Errc::invalid_handle);
  CHECK(hr::EngineChannel{}.flush().wait().error == hr::Errc::invalid_handle);
  CHECK(pair.carries());
}

TEST_CASE("an engine's queue gives each request once, to any of its threads") {
  EnginePair pair{{1, 1, true}};
  constexpr std::size_t count = 400;
  hr::EngineQueue<std::unique_ptr<Bytes>> queue;
  CHECK_FALSE(readable(queue.fd()));
  CHECK_FALSE(queue.pop(1ms));
  std::vector<std::atomic<int>> seen(count);
  on_threads(4, [&](unsigned index) {
    for (std::uint64_t number = index; number < count; number += 4) {
      auto bytes = std::make_unique<Bytes>(small);
      hr::EngineRequest received = pair.rx.recv(hr::Tag{number}, *bytes);
      queue.add(std::move(received), std::move(bytes));
      const Bytes message = pattern(small, number);
      EXPECT_OK(pair.tx.send({number}, message).wait(patience()));
      const auto completion = queue.pop(patience());
      EXPECT(completion && matches(*completion->value, completion->result.tag.value));
      ++seen[completion->result.tag.value];
    }
  });
  CHECK(std::ranges::all_of(seen, [](const std::atomic<int>& times) { return times == 1; }));
  CHECK(queue.size() == 0);
  CHECK_FALSE(readable(queue.fd()));
  queue.add({}, nullptr);
  CHECK(readable(queue.fd()));
  CHECK(queue.try_pop()->result.error == hr::Errc::invalid_handle);
}

TEST_CASE("an engine's queue cancels the requests that it owns, and not those that it watches") {
  EnginePair pair{{1, 1}};
  Bytes bytes(small);
  hr::EngineRequest kept = pair.rx.recv(tag, bytes);
  hr::EngineQueue<> other;
  {
    hr::EngineQueue<> queue;
    queue.watch(kept, 1);
    CHECK(thrown_by([&] { other.watch(kept, 2); }).code == hr::Errc::invalid_handle);
    queue.add(pair.rx.recv(hr::Tag{99}, bytes), 3);
  }
  CHECK(pair.carries(small));
  CHECK_FALSE(kept.done());
  other.watch(kept, 4);
  CHECK(kept.cancel().error == hr::Errc::cancelled);
  REQUIRE(readable(other.fd(), patience()));
  CHECK(other.try_pop()->value == 4);
}

TEST_CASE("channels on different threads receive into one pool") {
  EnginePair pair{{2, 2}};
  // An engine gives the channels that it dials to its threads in turn.
  hr::EngineChannel second_tx = pair.tx_engine.connect(pair.listener.address());
  hr::EngineChannel second_rx = pair.listener.accept();
  hr::Pool pool{pair.tx_engine.allocate(8 * mib)};
  on_threads(2, [&](unsigned index) {
    for (std::uint64_t number = 0; number < 100; ++number) {
      const Bytes message = pattern(number == 50 ? three_parts : 1 + number * 100, number);
      hr::EngineRequest sent = (index == 0 ? pair.rx : second_rx).send(tag, message);
      const hr::Result result = (index == 0 ? pair.tx : second_tx).recv(tag, pool).wait(patience());
      EXPECT(result.buffer.size() == message.size() && matches(result.buffer, number));
      EXPECT_OK(sent.wait(patience()));
    }
  });
}

TEST_CASE("an engine may be destroyed while other threads use its handles") {
  const bool destroys_receiver = GENERATE(false, true);
  for (int round = 0; round < 4; ++round) {
    EnginePair pair{{2, 2, round % 2 == 0}};
    hr::Buffer memory = pair.rx_engine.allocate(2 * three_parts);
    const hr::Buffer source = filled(pair.tx_engine, three_parts, 1);
    hr::EngineWindow window = pair.rx.expose(memory.slice(0, three_parts));
    hr::EngineChannel& doomed = destroys_receiver ? pair.rx : pair.tx;
    hr::EngineRequest unmatched = doomed.recv(other_tag, hr::Slice{});
    std::atomic<int> moved{0};
    on_threads(4, [&](unsigned index) {
      const auto post = [&] {
        if (index == 0) return pair.tx.write(window.token(), 0, source);
        return index == 1 ? pair.tx.send(tag, source) : pair.rx.recv(tag, memory.slice(three_parts));
      };
      if (index == 3) {
        repeat_until([&] { return moved >= round; });
        return destroy(destroys_receiver ? pair.rx_engine : pair.tx_engine);
      }
      std::error_code error;
      while (!(error = post().wait(patience()).error)) ++moved;
      EXPECT(error != hr::Errc::timed_out);
    });
    CHECK(unmatched.done());
    CHECK(unmatched.wait().error == hr::Errc::aborted);
    CHECK(doomed.ready().wait().error == hr::Errc::invalid_handle);
    CHECK(doomed.stats().state == hr::ChannelState::failed);
    on_threads(4, [&](unsigned index) {
      if (index == 0) destroy(pair.tx);
      if (index == 1) destroy(pair.rx);
      if (index == 2) destroy(pair.listener);
      if (index == 3) destroy(window);
    });
  }
}

TEST_CASE("an exception on a progress thread ends the engine's requests") {
  EnginePair pair{{2, 2}};
  hr::EngineRequest ours = pair.tx.recv(tag, hr::Slice{});
  hr::EngineRequest theirs = pair.rx.recv(tag, hr::Slice{});
  REQUIRE(ours.state() == hr::RequestState::waiting);
  const unsigned thread = GENERATE(0U, 1U);
  hr::detail::Internals::of(pair.tx_engine)->thread(thread).post_call([] { throw std::bad_alloc{}; });
  CHECK(ours.wait(patience()).error == hr::Errc::aborted);
  CHECK(theirs.wait(patience()).error == hr::Errc::closed);
  CHECK(pair.tx.flush().wait(patience()).error == hr::Errc::invalid_handle);
}

TEST_CASE("destroying an engine ends a wait in accept") {
  hr::AnyEngine engine = make_engine(2);
  hr::EngineListener listener = engine.listen("127.0.0.1:0");
  CHECK_FALSE(listener.try_accept(1ms));
  CHECK_FALSE(readable(listener.fd()));
  on_threads(2, [&](unsigned index) {
    if (index == 0) return destroy(engine);
    EXPECT_CODE(thrown_by([&] { return listener.try_accept(patience()); }).code, hr::Errc::invalid_handle);
  });
  CHECK(readable(listener.fd()));
}

TEST_CASE("an engine's handles are inert in a forked child") {
  EnginePair pair{{2, 2}};
  Bytes bytes(small);
  hr::EngineRequest request = pair.rx.recv(tag, bytes);
  hr::EngineWindow window = pair.rx_engine.expose(bytes);
  hr::EngineQueue<> queue;
  queue.watch(request, 1);
  check_in_child([&] {
    EXPECT_CODE(request.wait().error, hr::Errc::forked);
    EXPECT_CODE(pair.tx.send(tag, bytes).wait().error, hr::Errc::forked);
    EXPECT_CODE(pair.tx.stats().error, hr::Errc::forked);
    EXPECT_CODE(thrown_by([&] { return pair.listener.accept(); }).code, hr::Errc::forked);
    EXPECT_CODE(thrown_by([&] { return pair.tx_engine.allocate(1); }).code, hr::Errc::forked);
    EXPECT(!queue.pop());
    destroy(queue);
    destroy(window);
    destroy(request);
    destroy(pair);
  });
  CHECK(pair.carries());
}

TEST_CASE("an engine places and names its threads, which take no signals") {
  const int cpu = ::sched_getcpu();
  const hr::Engine<hr::Tcp> engine{{}, {.threads = 2, .cpus = {cpu}}};
  // The threads of earlier engines are listed for a moment after they have been joined.
  repeat_until([] { return status_of_engine_threads("Pid").size() == 2; });
  CHECK(status_of_engine_threads("Cpus_allowed_list") == std::vector(2, std::to_string(cpu)));
  for (const std::string& mask : status_of_engine_threads("SigBlk"))
    CHECK((std::stoull(mask, nullptr, 16) >> (SIGINT - 1) & 1) == 1);
}

TEST_CASE("an engine that cannot be made throws why") {
  CHECK(thrown_by([] { make_engine(0); }).code == hr::Errc::bad_option);
  CHECK(thrown_by([] { make_engine(1, {.cancel_grace = -1s}); }).code == hr::Errc::bad_option);
  int made = 0;
  const auto fails_third = [&](const hr::Options& options) {
    if (++made == 3) throw hr::Error{hr::Errc::no_transport};
    return make_node<TcpNode>(options);
  };
  CHECK(thrown_by([&] { hr::AnyEngine{fails_third, {}, {.threads = 4}}; }).code == hr::Errc::no_transport);
  hr::AnyEngine engine = make_engine(2);
  CHECK(thrown_by([&] { return engine.connect("no port"); }).code == hr::Errc::bad_address);
  const hr::EngineListener listener = engine.listen("127.0.0.1:0");
  CHECK(thrown_by([&] { return engine.listen(listener.address()); }).code == std::errc::address_in_use);
}

}  // namespace test
