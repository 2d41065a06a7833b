// The trace as a file: shared, bounded, and always JSON.
#include <poll.h>
#include <sys/resource.h>

#include <filesystem>
#include <fstream>
#include <headrace/channel/extension.hpp>
#include <headrace/trace/tracer.hpp>
#include <headrace/transport/shm.hpp>
#include <set>

#include "support/catch.hpp"
#include "support/child.hpp"
#include "support/link.hpp"
#include "support/trace.hpp"

namespace test {
namespace {

using hr::detail::TraceFile;
using hr::detail::Tracer;

void trace_one_event(const std::string& path, std::string_view name) {
  Tracer{TraceFile{path}}.instant(name);
}

void make_older_than_this_run(const std::string& path) {
  std::filesystem::last_write_time(path, std::filesystem::file_time_type::clock::now() - 24h);
}

Descriptor lock_as_writer(const std::string& path) {
  Descriptor file{checked(::open(path.c_str(), O_RDWR | O_CLOEXEC), "open")};
  struct flock writer{};
  writer.l_type = F_WRLCK;
  writer.l_start = 1;
  writer.l_len = 1;
  checked(::fcntl(file.get(), F_OFD_SETLK, &writer), "fcntl");
  return file;
}

TEST_CASE("a trace is valid before its first event") {
  const ScratchFile file;
  const Tracer tracer{TraceFile{file.path()}};
  CHECK(read_trace(file.path()).find("process_name").size() == 1);
}

TEST_CASE("a node that finds the trace locked wakes to try again") {
  const ScratchFile file;
  hr::Node<hr::Shm> node{{.trace_file = file.path()}};
  {
    const Descriptor other_writer = lock_as_writer(file.path());
    hr::detail::tracer_of(node)->instant("event");
    while (!node.arm()) node.poll();
  }
  pollfd ready{node.fd(), POLLIN, 0};
  REQUIRE(::poll(&ready, 1, 60'000) == 1);
  node.poll();
  while (!node.arm()) node.poll();
  CHECK(read_trace(file.path()).find("event").size() == 1);
}

TEST_CASE("text in a trace stays text") {
  const ScratchFile file;
  const std::string cut_letter = std::string(1023, 'a') + "\xc3\xa9";
  Tracer{TraceFile{file.path()}}.instant("event",
                                         {{"text", "\"},\\\n\x1b[2J\xff caf\xc3\xa9"}, {"long", cut_letter}});
  const TraceSpan event = read_trace(file.path()).find("event").at(0);
  CHECK(event.arg("text") == "\"},\\\n?[2J? caf\xc3\xa9");
  CHECK(event.arg("long") == std::string(1023, 'a') + "?");
}

TEST_CASE("processes that write one trace at once lose no event") {
  constexpr std::size_t count = 2000;
  const ScratchFile file;
  std::vector<Child> children;
  children.reserve(3);
  for (int number = 0; number < 3; ++number) {
    children.emplace_back([&](const Line& /*parent*/) {
      Tracer tracer{TraceFile{file.path()}};
      for (std::size_t index = 0; index < count; ++index) {
        tracer.instant("event");
        if (index % 10 == 0) tracer.flush();
      }
      // On a loaded machine, another may keep the lock for longer than the destructor waits.
      for (int tries = 0; tries < 50; ++tries) tracer.finish();
    });
  }
  for (Child& child : children) child.join();
  const TraceSpan trace = read_trace(file.path());
  CHECK(trace.find("event").size() == 3 * count);
  std::set<int> named;
  for (const TraceSpan& name : trace.find("process_name")) named.insert(name.process);
  CHECK(named.size() == 3);
}

TEST_CASE("a trace of an earlier run is replaced, unless it is still in use") {
  const ScratchFile file;
  trace_one_event(file.path(), "first");
  trace_one_event(file.path(), "second");
  CHECK(read_trace(file.path()).find("first").size() == 1);

  const bool in_use = GENERATE(false, true);
  std::optional<TraceFile> other;
  if (in_use) other.emplace(file.path());
  make_older_than_this_run(file.path());
  trace_one_event(file.path(), "third");
  CHECK(read_trace(file.path()).find("first").size() == (in_use ? 1 : 0));
  CHECK(read_trace(file.path()).find("third").size() == 1);
}

TEST_CASE("a process that is killed at any byte of an append leaves the others a valid trace") {
  const ScratchFile file;
  Tracer survivor{TraceFile{file.path()}};
  const std::string append = R"(,
{"ph":"i","name":"killed ,\n{","pid":1,"tid":1,"ts":1,"args":{}}
]
)";
  for (std::size_t written = 1; written < append.size(); ++written) {
    CAPTURE(written);
    survivor.instant("before");
    survivor.instant("last");
    REQUIRE(survivor.flush());
    std::fstream killed{file.path()};
    killed.seekp(-3, std::ios::end);
    killed << append.substr(0, written) << std::flush;
    survivor.instant("after");
    REQUIRE(survivor.flush());
    const TraceSpan trace = read_trace(file.path());
    REQUIRE(trace.find("before").size() == written);
    REQUIRE(trace.find("after").size() == written);
  }
}

TEST_CASE("an error names the variable that chose the file") {
  check_in_child([] {
    checked(::setenv("HEADRACE_TRACE", "/dev/null", 1), "setenv");
    EXPECT(contains(thrown_by([] { return Tracer::open(""); }).text, "HEADRACE_TRACE"));
  });
}

TEST_CASE("what is not a trace is never written over") {
  const ScratchFile file;
  std::ofstream{file.path()} << "[1, 2]";
  make_older_than_this_run(file.path());
  CHECK(contains(thrown_by([&] { return TraceFile{file.path()}; }).text, "something other than a trace"));
  CHECK(std::filesystem::file_size(file.path()) == 6);
  CHECK(contains(thrown_by([] { return TraceFile{"/dev/null"}; }).text, "not a regular file"));
}

TEST_CASE("a full trace is renamed, so that the latest events are kept within twice the limit") {
  constexpr std::size_t limit = 200 * kib;
  const bool by_ulimit = GENERATE(false, true);
  const ScratchFile file;
  check_in_child([&] {
    const rlimit file_size{limit, limit};
    if (by_ulimit) checked(::setrlimit(RLIMIT_FSIZE, &file_size), "setrlimit");
    Tracer first{by_ulimit ? TraceFile{file.path()} : TraceFile{file.path(), limit}};
    Tracer second{TraceFile{file.path(), limit}};
    second.name_thread("second");
    second.flush();
    for (int index = 0; index < 10'000; ++index) first.instant("event", {{"index", index}});
    first.flush();
    second.instant("last");
  });
  const TraceSpan older = read_trace(file.path() + ".old");
  const TraceSpan newer = read_trace(file.path());
  CHECK(std::filesystem::file_size(file.path()) <= limit);
  CHECK(std::filesystem::file_size(file.path() + ".old") <= limit);
  CHECK(std::stoi(older.find("event").back().arg("index")) + 1 ==
        std::stoi(newer.find("event").at(0).arg("index")));
  CHECK(newer.find("event").back().arg("index") == "9999");
  CHECK(newer.find("last").size() == 1);
  CHECK(newer.find("thread_name").size() == 1);
}

TEST_CASE("a process that keeps the trace locked costs others events, and neither a hang nor memory") {
  constexpr std::size_t count = 10'000;
  const ScratchFile file;
  {
    Tracer tracer{TraceFile{file.path()}};
    const Descriptor stopped = lock_as_writer(file.path());
    const std::string text(1000, 'a');
    for (std::size_t index = 0; index < count; ++index) tracer.instant("event", {{"text", text}});
    CHECK(!tracer.flush());
    CHECK(read_trace(file.path()).find("event").empty());
  }
  CHECK(std::filesystem::file_size(file.path()) < 4 * mib + 4 * kib);
  const TraceSpan trace = read_trace(file.path());
  CHECK(trace.find("event").size() + std::stoul(trace.find("events lost").at(0).arg("count")) == count);
}

TEST_CASE("a forked child leaves its parent's tracer be") {
  const ScratchFile file;
  {
    Tracer tracer{TraceFile{file.path()}};
    tracer.instant("parent");
    check_in_child([&] {
      tracer.instant("child");
      tracer.finish();
    });
  }
  CHECK(read_trace(file.path()).find("parent").size() == 1);
  CHECK(read_trace(file.path()).find("child").empty());
}

}  // namespace
}  // namespace test
