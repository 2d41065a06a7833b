// What a trace shows of channels, rails and requests.
#include <cstdlib>

#include "support/catch.hpp"
#include "support/child.hpp"
#include "support/link.hpp"
#include "support/nodes.hpp"
#include "support/trace.hpp"

namespace test {
namespace {

Backend traced_backend(const ScratchFile& file, bool shm = true) {
  Backend chosen = shm ? Backend::of<ShmNode>() : Backend::of<TcpNode>();
  chosen.options.trace_file = file.path();
  return chosen;
}

TraceSpan only_span(const TraceSpan& trace, std::string_view name) {
  const std::vector<TraceSpan> found = trace.find(name);
  CAPTURE(name);
  REQUIRE(found.size() == 1);
  return found.front();
}

TEST_CASE("a trace has the phases of a large message, and the life of its channel and rail") {
  const bool shm = GENERATE(true, false);
  const ScratchFile file;
  {
    Link link{traced_backend(file, shm)};
    const hr::Buffer source = filled(link.tx_node, large, 1);
    hr::Buffer destination = allocate(link.rx_node, large);
    std::array requests{link.tx.send(hr::Tag{~0ULL}, source), link.rx.recv(hr::any_tag, destination)};
    REQUIRE(link.finish_all(requests) == success);
    REQUIRE(link.finish(link.tx.close()).error == success);
    link.poll_until([&] { return link.rx.stats().state == hr::ChannelState::closed; });
  }
  const TraceSpan trace = read_trace(file.path());
  const TraceSpan send = only_span(trace, "send");
  const TraceSpan receive = only_span(trace, "recv");
  CHECK(send.phases() == "waiting, announced, granted, moving");
  CHECK(receive.phases() == "waiting, moving");
  CHECK(only_span(send, "moving").arg("transfer") == only_span(receive, "moving").arg("transfer"));
  CHECK(receive.arg("accepts") == "any tag");
  for (const TraceSpan& request : {send, receive}) {
    CHECK(request.arg("result") == "success");
    CHECK(request.arg("bytes") == std::to_string(large));
    CHECK(request.arg("tag") == "18446744073709551615");
  }

  REQUIRE(trace.find("channel").size() == 2);
  for (const TraceSpan& channel : trace.find("channel")) {
    CHECK(channel.phases() == "handshaking, running");
    CHECK(channel.has_ended);
    CHECK(contains(channel.arg("reason"), "closed"));
    CHECK(channel.find(channel.arg("role") == "dialler" ? "local close" : "peer close").size() >= 2);
    CHECK_FALSE(channel.find("transmit").at(0).arg("reason").empty());
  }
  REQUIRE(trace.find("rail").size() == 2);
  for (const TraceSpan& rail : trace.find("rail")) {
    CHECK(rail.phases() == "connecting, up, in service");
    CHECK(rail.arg("transport") == (shm ? "shm" : "tcp"));
  }
}

TEST_CASE("a trace has every small message, and says which came before their receive") {
  const ScratchFile file;
  {
    Link link{traced_backend(file)};
    const Bytes source = pattern(8, 1);
    Bytes destination(8);
    for (int count = 0; count < 3; ++count) {
      std::array requests{link.rx.recv(tag, std::span{destination}), link.tx.send(tag, std::span{source})};
      REQUIRE(link.finish_all(requests) == success);
    }
    REQUIRE(link.finish(link.tx.send(other_tag, std::span{source})).error == success);
    REQUIRE(link.finish(link.tx.flush()).error == success);
  }
  const TraceSpan trace = read_trace(file.path());
  CHECK(trace.find("send").size() == 4);
  CHECK(trace.find("recv").size() == 3);
  CHECK(only_span(trace, "unexpected message").arg("tag") == "2");
}

TEST_CASE("a trace has both ends of a write and a read, and the cause of a failure") {
  const ScratchFile file;
  {
    Link link{traced_backend(file)};
    hr::Buffer here = allocate(link.tx_node, large);
    hr::Buffer there = allocate(link.rx_node, large);
    const hr::Window window = link.rx.expose(there);
    REQUIRE(link.finish(link.tx.write(window.token(), 0, here)).error == success);
    REQUIRE(link.finish(link.tx.read(window.token(), 0, here)).error == success);
    hr::Request send = link.tx.send(tag, here);
    link.settle();
    REQUIRE(send.cancel().error == hr::Errc::cancelled);
  }
  const TraceSpan trace = read_trace(file.path());
  CHECK(only_span(trace, "write").phases() == "waiting, announced, granted, moving");
  CHECK(only_span(trace, "serve write").phases() == "waiting, moving");
  CHECK(only_span(trace, "read").phases() == "waiting, moving");
  CHECK(only_span(trace, "serve read").phases() == "waiting, announced, granted, moving");
  CHECK(only_span(trace, "send").phases() == "waiting, announced");
  CHECK(only_span(trace, "send").arg("result") == "the request was cancelled");
}

TEST_CASE("HEADRACE_TRACE shows where a process hangs, while it does and after it is killed") {
  const ScratchFile file;
  Child child{[&](const Line& /*parent*/) {
    checked(::setenv("HEADRACE_TRACE", file.path().c_str(), 1), "setenv");
    Link link{Backend::of<TcpNode>()};
    const hr::Buffer source = filled(link.tx_node, large, 1);
    static_cast<void>(link.tx.send(tag, source).wait(patience()));
  }};
  repeat_until([&] {
    ::usleep(10'000);
    try {
      return !read_trace(file.path()).find("announced").empty();
    } catch (const std::exception&) {
      return false;  // It has not been written yet, or is being written.
    }
  });
  const int process = child.pid();
  child.kill();
  const TraceSpan send = only_span(read_trace(file.path()), "send");
  CHECK(send.phases() == "waiting, announced");
  CHECK_FALSE(send.has_ended);
  CHECK(send.process == process);
}

TEST_CASE("the option names the trace in place of HEADRACE_TRACE, and an empty variable names none") {
  check_in_child([] {
    const ScratchFile by_option;
    const ScratchFile by_variable;
    checked(::setenv("HEADRACE_TRACE", by_variable.path().c_str(), 1), "setenv");
    EXPECT(Link{traced_backend(by_option)}.carries());
    EXPECT(!read_trace(by_option.path()).find("send").empty());
    EXPECT(::access(by_variable.path().c_str(), F_OK) != 0);
    checked(::setenv("HEADRACE_TRACE", "", 1), "setenv");
    EXPECT(Link{Backend::of<ShmNode>()}.carries());
  });
}

TEST_CASE("a node whose trace cannot be written says why") {
  Backend chosen = Backend::of<ShmNode>();
  const ScratchFile file;
  chosen.options.trace_file = file.path() + "/missing/trace.json";
  const Thrown thrown = thrown_by([&] { return chosen.node(); });
  CHECK(thrown.code == std::errc::no_such_file_or_directory);
  CHECK(contains(thrown.text, "the trace file \"" + chosen.options.trace_file));
}

}  // namespace
}  // namespace test
