#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/random.hpp"

// An endpoint of the `shm` provider is a file in /dev/shm, which its peer maps by name.
namespace headrace::detail::fabric {

/// The provider takes an address of this scheme as it is. The address ends with its null character.
inline constexpr std::string_view shm_scheme = "fi_ns://";
inline constexpr std::string_view shm_prefix = "fi_ns://headrace-";

/// The provider's own names hold a process id, which two containers may share.
inline std::string make_shm_address() {
  return std::string{shm_prefix} + std::to_string(make_secret()[0]) + '\0';
}

inline std::string shm_file_of(const std::string& address) {
  return address.substr(shm_scheme.size(), address.size() - shm_scheme.size() - 1);
}

/// Throws unless a peer's address names an endpoint of this library's on this host.
inline void check_shm_address(const std::string& address) {
  if (!address.starts_with(shm_prefix) || address.back() != '\0' ||
      address.find_first_not_of("0123456789", shm_prefix.size()) != address.size() - 1) {
    throw Error{Errc::protocol_violation, "the peer's address is malformed"};
  }
  if (::access(("/dev/shm/" + shm_file_of(address)).c_str(), R_OK | W_OK) != 0)
    throw system_failure("the provider shm needs a peer of this user that shares /dev/shm");
}

/// Keeps the endpoints of a rail whose two ends are in one process until both ends have gone. There the
/// provider uses the peer's own mapping, and would go on using it after the peer had unmapped it. An endpoint
/// that nobody polls does nothing. Any thread may use this.
class ShmPairs {
 public:
  static constexpr const char* process_key = "ShmPairs 1";

  explicit ShmPairs(ShmPairs* /*parents*/) noexcept {}

  static ShmPairs& instance() { return process_wide<RenewedAfterFork<ShmPairs>>().get(); }

  void join(const Secret& rail, std::shared_ptr<void> endpoint) {
    const std::lock_guard lock{mutex_};
    Pair& pair = pairs_[rail];
    pair.endpoints.push_back(std::move(endpoint));
    ++pair.ends;
  }

  /// The caller must have dropped its own reference to the endpoint.
  void leave(const Secret& rail) noexcept {
    const std::lock_guard lock{mutex_};
    const auto found = pairs_.find(rail);
    --found->second.ends;
    if (found->second.ends == 0) pairs_.erase(found);
  }

  ForkDetector fork_detector;

 private:
  struct Pair {
    std::vector<std::shared_ptr<void>> endpoints;
    int ends = 0;
  };

  std::mutex mutex_;
  std::map<Secret, Pair> pairs_;
};

}  // namespace headrace::detail::fabric
