#pragma once

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/random.hpp"
#include "headrace/core/text.hpp"
#include "headrace/core/time.hpp"
#include "headrace/trace/trace_file.hpp"

namespace headrace::detail {

/// A named number or text that a viewer shows with its event. It refers to the caller's text.
struct TraceArg {
  TraceArg(std::string_view named, std::string_view value) noexcept
      : name{named}, text{value}, is_text{true} {}
  template <std::integral Number>
  TraceArg(std::string_view named, Number value) noexcept
      : name{named}, number{static_cast<std::uint64_t>(value)} {}

  std::string_view name;
  std::string_view text;
  std::uint64_t number = 0;
  bool is_text = false;
};

using TraceArgs = std::initializer_list<TraceArg>;

/// Names a track: the row on which a viewer draws the nested spans of one request, rail or batch.
enum class TrackId : std::uint64_t { none };

/// Records the events of one node, and of the feed that runs on it, as a Chrome trace. It buffers a bounded
/// amount, and its owner calls `flush` before it sleeps. Any thread may use it. No event can fail: one that
/// cannot be written is counted, and the count appears in the trace. In a forked child it does nothing.
class Tracer {
 public:
  /// Gives null unless `path` or HEADRACE_TRACE names a file. Throws if that file cannot be used.
  static std::shared_ptr<Tracer> open(const std::string& path) {
    if (!path.empty()) return std::make_shared<Tracer>(TraceFile{path});
    const char* const variable = ::secure_getenv("HEADRACE_TRACE");
    if (variable == nullptr || *variable == '\0') return nullptr;
    try {
      return std::make_shared<Tracer>(TraceFile{variable});
    } catch (const Error& error) {
      throw Error{error.code(), std::string{"HEADRACE_TRACE: "} + error.what()};
    }
  }

  explicit Tracer(TraceFile file) : file_{std::move(file)} {
    format(names_, 'M', "process_name", TrackId::none, {{"name", program_invocation_short_name}});
    // The file is a valid trace from the start.
    write(brief_patience);
  }

  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer() { finish(); }

  /// Tracks differ between the tracers of a process too, since each counts from a random number.
  TrackId new_track() noexcept { return TrackId{next_track_.fetch_add(1, std::memory_order_relaxed)}; }

  // Spans and instants on a track. Spans nest, and each ends under the name with which it began.

  void begin(TrackId track, std::string_view name, TraceArgs args = {}) noexcept {
    add('b', name, track, args);
  }
  void end(TrackId track, std::string_view name, TraceArgs args = {}) noexcept {
    add('e', name, track, args);
  }
  void instant(TrackId track, std::string_view name, TraceArgs args = {}) noexcept {
    add('n', name, track, args);
  }

  // The same on the row of the calling thread.

  void begin(std::string_view name, TraceArgs args = {}) noexcept { add('B', name, TrackId::none, args); }
  void end(std::string_view name, TraceArgs args = {}) noexcept { add('E', name, TrackId::none, args); }
  void instant(std::string_view name, TraceArgs args = {}) noexcept { add('i', name, TrackId::none, args); }

  /// Labels the row of the calling thread.
  void name_thread(std::string_view name) {
    if (fork_detector_.forked()) return;
    std::string event;
    format(event, 'M', "thread_name", TrackId::none, {{"name", name}});
    const std::lock_guard lock{mutex_};
    if (names_.size() < max_names_size) names_ += event;
    buffer_ += event;
  }

  /// Writes what is buffered. Gives false if another process keeps the file locked.
  bool flush() noexcept { return flush_within(brief_patience); }

  /// The same with more patience, for the last events.
  void finish() noexcept { flush_within(std::chrono::milliseconds{200}); }

 private:
  static constexpr std::chrono::milliseconds brief_patience{2};
  static constexpr std::size_t flush_size = 64 * kib;
  static constexpr std::size_t max_buffer_size = 4 * mib;
  static constexpr std::size_t max_names_size = 16 * kib;
  static constexpr std::size_t max_text_size = 1 * kib;

  static void append_text(std::string& out, std::string_view text) {
    out += '"';
    for (const char letter : printable_lines(text.substr(0, max_text_size))) {
      if (letter == '"' || letter == '\\' || letter == '\n') out += '\\';
      out += letter == '\n' ? 'n' : letter;
    }
    out += '"';
  }

  /// Viewers read numbers as doubles, so a tag or a seed that would lose digits goes as text.
  static void append_number(std::string& out, std::uint64_t number) {
    const std::string_view quote = number >> 53 != 0 ? "\"" : "";
    out.append(quote).append(std::to_string(number)).append(quote);
  }

  /// All the processes of a host share the steady clock, so their events line up.
  void format(std::string& out, char phase, std::string_view name, TrackId track, TraceArgs args) const {
    thread_local const std::pair<pid_t, pid_t> first_ids{::getpid(), ::gettid()};
    const pid_t thread = first_ids.first == process_ ? first_ids.second : ::gettid();
    const std::int64_t nanoseconds = Duration{std::chrono::steady_clock::now().time_since_epoch()}.count();
    out.append(",\n{\"ph\":\"").append(1, phase).append("\",\"cat\":\"headrace\",\"name\":");
    append_text(out, name);
    out.append(",\"pid\":").append(std::to_string(process_));
    out.append(",\"tid\":").append(std::to_string(thread));
    out.append(",\"ts\":").append(std::to_string(nanoseconds / 1000)).append(".");
    out.append(std::to_string(1000 + nanoseconds % 1000), 1);
    if (track != TrackId::none) {
      out.append(R"(,"id2":{"local":")").append(std::to_string(static_cast<std::uint64_t>(track)));
      out.append("\"}");
    }
    out.append(",\"args\":{");
    for (const TraceArg& arg : args) {
      if (&arg != args.begin()) out += ',';
      append_text(out, arg.name);
      out += ':';
      arg.is_text ? append_text(out, arg.text) : append_number(out, arg.number);
    }
    out.append("}}");
  }

  [[gnu::noinline, gnu::cold]] void add(char phase, std::string_view name, TrackId track,
                                        TraceArgs args) noexcept {
    if (fork_detector_.forked()) return;
    const std::lock_guard lock{mutex_};
    const std::size_t size_before = buffer_.size();
    if (size_before < max_buffer_size) {
      format(buffer_, phase, name, track, args);
      ++buffered_events_;
    } else {
      ++lost_events_;
    }
    // While the file is busy, it is tried once for each further `flush_size`.
    if (buffer_.size() / flush_size != size_before / flush_size) write({});
  }

  [[gnu::noinline, gnu::cold]] bool flush_within(std::chrono::milliseconds patience) noexcept {
    if (fork_detector_.forked()) return true;
    const std::lock_guard lock{mutex_};
    if (!buffer_.empty() || lost_events_ != 0) write(patience);
    return buffer_.empty();
  }

  void write(std::chrono::milliseconds patience) {
    const int callers_errno = errno;
    const std::size_t size_before = buffer_.size();
    if (lost_events_ != 0) format(buffer_, 'i', "events lost", TrackId::none, {{"count", lost_events_}});
    const TraceFile::Outcome outcome = file_.append(buffer_, names_, patience);
    errno = callers_errno;
    if (outcome == TraceFile::Outcome::busy) return buffer_.resize(size_before);
    lost_events_ = outcome == TraceFile::Outcome::written ? 0 : lost_events_ + buffered_events_;
    buffered_events_ = 0;
    buffer_.clear();
  }

  const pid_t process_ = ::getpid();
  const ForkDetector fork_detector_;
  std::atomic<std::uint64_t> next_track_{(make_secret()[0] >> 16) + 1};
  std::mutex mutex_;
  TraceFile file_;
  std::string names_;
  std::string buffer_;
  std::uint64_t buffered_events_ = 0;
  std::uint64_t lost_events_ = 0;
};

}  // namespace headrace::detail
