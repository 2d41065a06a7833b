#pragma once

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>

#include "headrace/core/process.hpp"

namespace headrace {

/// These are the library's own error codes. Some cross the wire, so new ones go at the end.
enum class Errc {
  timed_out = 1,
  interrupted,
  cancelled,
  withdrawn,
  closed,
  aborted,
  peer_lost,
  host_lost,
  handshake_timeout,
  not_headrace,
  version_mismatch,
  no_transport,
  protocol_violation,
  short_buffer,
  pool_exhausted,
  too_many_announcements,
  stale_window,
  out_of_range,
  access_denied,
  bad_address,
  unknown_host,
  bad_size,
  bad_option,
  untrusted_network,
  memlock_limit,
  forked,
  invalid_handle,
  no_gpu,
  gpu_failure,
  wrong_memory,
  bad_tensor,
  batch_failed,
  no_worker,
  dataset_mismatch,
  bad_state,
  wrong_key,
};

}  // namespace headrace

template <>
struct std::is_error_code_enum<headrace::Errc> : std::true_type {};

namespace headrace {
namespace detail {

inline const char* describe(Errc code) noexcept {
  switch (code) {
    case Errc::timed_out: return "the wait timed out";
    case Errc::interrupted: return "the wait was interrupted by wake()";
    case Errc::cancelled: return "the request was cancelled";
    case Errc::withdrawn: return "the peer cancelled the send that this receive had matched";
    case Errc::closed: return "the channel is closed";
    case Errc::aborted: return "the channel was aborted";
    case Errc::peer_lost: return "the peer exited or its connection broke";
    case Errc::host_lost: return "the peer's host stopped answering";
    case Errc::handshake_timeout: return "the handshake timed out";
    case Errc::not_headrace: return "the other end does not speak the headrace protocol";
    case Errc::version_mismatch: return "the other end speaks another version of the protocol";
    case Errc::no_transport: return "no usable transport";
    case Errc::protocol_violation: return "the peer broke the protocol";
    case Errc::short_buffer: return "the buffer is too short for the message";
    case Errc::pool_exhausted: return "the pool has no room: its leases are all still held";
    case Errc::too_many_announcements:
      return "too many transfers wait for the peer: its max_announcements is reached";
    case Errc::stale_window: return "the window is revoked or belongs to another channel";
    case Errc::out_of_range: return "the range passes the end of the memory";
    case Errc::access_denied: return "the window does not allow this access";
    case Errc::bad_address: return "malformed address";
    case Errc::unknown_host: return "unknown host";
    case Errc::bad_size: return "malformed size";
    case Errc::bad_option: return "invalid option";
    case Errc::untrusted_network:
      return "listening beyond loopback needs Options::key or Options::trust_network";
    case Errc::memlock_limit: return "the limit on locked memory is reached";
    case Errc::forked: return "the object was inherited through fork and is inert";
    case Errc::invalid_handle: return "the object is empty or moved from, or its node is gone";
    case Errc::no_gpu: return "CUDA cannot be used here";
    case Errc::gpu_failure: return "a call to the CUDA driver failed";
    case Errc::wrong_memory: return "the memory is of another kind than the call needs";
    case Errc::bad_tensor: return "the tensor's type, shape or layout cannot be used";
    case Errc::batch_failed: return "a worker could not make the batch";
    case Errc::no_worker: return "no worker is left";
    case Errc::dataset_mismatch: return "the workers serve another dataset";
    case Errc::bad_state: return "the saved state is damaged, or is of another run";
    case Errc::wrong_key: return "the two ends do not have the same key";
  }
  return "unknown error";
}

class ErrorCategory final : public std::error_category {
 public:
  /// A release that adds an `Errc` keeps this version, so that its codes still equal those of older modules.
  static constexpr const char* process_key = "ErrorCategory 1";
  /// A category of libstdc++ serves both of its layouts of strings.
  static constexpr std::uint64_t process_abi = library_abi;

  [[nodiscard]] const char* name() const noexcept override { return "headrace"; }
  [[nodiscard]] std::string message(int code) const override { return describe(static_cast<Errc>(code)); }
  [[nodiscard]] std::error_condition default_error_condition(int code) const noexcept override {
    switch (static_cast<Errc>(code)) {
      case Errc::timed_out:
      case Errc::handshake_timeout: return std::errc::timed_out;
      case Errc::interrupted: return std::errc::interrupted;
      case Errc::cancelled: return std::errc::operation_canceled;
      default: return {code, *this};
    }
  }

  // Categories are compared by name, because a module that links the standard library statically has a
  // generic category of its own.
  using std::error_category::equivalent;
  [[nodiscard]] bool equivalent(int code, const std::error_condition& other) const noexcept override {
    const std::error_condition own = default_error_condition(code);
    return own.value() == other.value() && std::strcmp(own.category().name(), other.category().name()) == 0;
  }
};

/// Codes are equal only if their categories are one object, so each module points to the process's. The
/// pointer is set at load, so that making a code costs no guard check.
struct CategorySlot {
  static constexpr unsigned note_type = 2;
  static constexpr std::uint64_t valid = 0x53e1'a97c'04d8'0000 + ErrorCategory::process_abi;

  std::uint64_t signature;
  const ErrorCategory* category;
};

#pragma GCC visibility push(hidden)

/// This serves only code that runs before the initialisers of every module that includes this file.
inline constinit const ErrorCategory fallback_category{};

extern "C" {
[[gnu::used]] inline constinit CategorySlot headrace_category_slot{CategorySlot::valid, &fallback_category};
}

#pragma GCC visibility pop

/// Sets the pointer of every module that is mapped. A module's code can run before its own initialisers,
/// because the loader may bind an earlier module's calls to its copy of an inline function, such as
/// `std::error_code(Errc)`.
HEADRACE_ON_LOAD void share_error_category() noexcept {
  HEADRACE_EMIT_NOTE(2, headrace_category_slot);
  const ErrorCategory* const shared = &process_wide<ErrorCategory>();
  if (headrace_category_slot.category == shared) return;
  headrace_category_slot.category = shared;
  const auto visit = [](dl_phdr_info* module, std::size_t /*size*/, void* /*unused*/) {
    auto* const slot = find_slot<CategorySlot>(*module);
    const ErrorCategory* const category = headrace_category_slot.category;
    // The threads of a module that has its pointer may be reading it.
    if (slot != nullptr && slot->category != category) slot->category = category;
    return 0;
  };
  ::dl_iterate_phdr(visit, nullptr);
}

inline bool is_errc(std::error_code code) noexcept {
  return code.category() == *headrace_category_slot.category;
}

/// Copying this avoids the call into the standard library that `std::error_code{}` makes.
/// It is ready before any static of the program's.
[[gnu::init_priority(101)]] inline const std::error_code success;

inline std::error_code system_code(int number) noexcept { return {number, std::generic_category()}; }

}  // namespace detail

inline std::error_code make_error_code(Errc code) noexcept {
  return {static_cast<int>(code), *detail::headrace_category_slot.category};
}

/// Local set-up throws this. `what()` names the cause and, where there is one, the remedy.
class Error : public std::system_error {
 public:
  Error(std::error_code code, const std::string& text) : std::system_error{code}, text_{text} {}
  Error(Errc code, const std::string& text) : Error{make_error_code(code), text} {}
  explicit Error(Errc code) : Error{code, detail::describe(code)} {}

  [[nodiscard]] const char* what() const noexcept override { return text_.what(); }

 private:
  /// Unlike a string, it is copied without throwing, as an exception must be.
  std::runtime_error text_;
};

namespace detail {

/// Makes the `Error` for a failed system call. Its text is "`doing`: the system's words".
inline Error system_failure(const std::string& doing, int number = errno) {
  std::string text = doing + ": " + system_code(number).message();
  // The limit also bounds the descriptors that a user has in flight between processes.
  if (number == EMFILE || number == ETOOMANYREFS) text += "; raise the limit with `ulimit -n`";
  if (number == EFBIG) text += "; raise the limit with `ulimit -f`";
  return {system_code(number), text};
}

/// Holds an `Errc`, a negated error number or zero for success, in a size that is cheap to move.
class ShortCode {
 public:
  ShortCode() = default;
  ShortCode(Errc code) noexcept : value_{static_cast<std::int16_t>(code)} {}
  explicit ShortCode(std::error_code code) noexcept
      : value_{static_cast<std::int16_t>(code && !is_errc(code) ? -code.value() : code.value())} {}

  explicit operator bool() const noexcept { return value_ != 0; }
  friend bool operator==(ShortCode, ShortCode) noexcept = default;

  [[nodiscard]] std::error_code code() const noexcept {
    if (value_ == 0) return success;
    return value_ < 0 ? system_code(-value_) : make_error_code(static_cast<Errc>(value_));
  }

 private:
  std::int16_t value_ = 0;
};

/// Says why something ended, as a code and in words.
struct Failure {
  std::error_code code;
  std::string reason;

  Failure() = default;
  Failure(std::error_code code, std::string reason) : code{code}, reason{std::move(reason)} {}
  Failure(Errc code, std::string reason) : Failure{make_error_code(code), std::move(reason)} {}
  explicit Failure(const Error& error) : Failure{error.code(), error.what()} {}
  explicit operator bool() const noexcept { return static_cast<bool>(code); }
};

}  // namespace detail
}  // namespace headrace
