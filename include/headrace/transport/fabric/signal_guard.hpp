#pragma once

#include <dlfcn.h>

#include <array>
#include <csignal>
#include <cstddef>
#include <string_view>

namespace headrace::detail::fabric {

/// Takes back the signal handlers that libfabric installs while this lives. The PSM libraries install theirs
/// when they are loaded, and the `shm` provider when it first opens an endpoint. A handler that another
/// thread of the program installs meanwhile stays.
class SignalGuard {
 public:
  SignalGuard() noexcept {
    for (std::size_t index = 0; index < signals.size(); ++index)
      ::sigaction(signals[index], nullptr, &before_[index]);
  }
  SignalGuard(const SignalGuard&) = delete;
  SignalGuard& operator=(const SignalGuard&) = delete;

  ~SignalGuard() {
    for (std::size_t index = 0; index < signals.size(); ++index) {
      struct sigaction now{};
      ::sigaction(signals[index], nullptr, &now);
      if (now.sa_handler != before_[index].sa_handler && is_foreign(now))
        ::sigaction(signals[index], &before_[index], nullptr);
    }
  }

 private:
  static constexpr std::array signals{SIGSEGV, SIGBUS, SIGILL, SIGABRT, SIGINT, SIGTERM};

  static bool is_foreign(const struct sigaction& action) noexcept {
    Dl_info where{};
    if (::dladdr(reinterpret_cast<void*>(action.sa_handler), &where) == 0) return false;
    const std::string_view path = where.dli_fname;
    const std::string_view file = path.substr(path.rfind('/') + 1);
    return file.starts_with("libfabric.") || file.starts_with("libpsm") ||
           file.starts_with("libinfinipath") || file.ends_with("-fi.so");
  }

  std::array<struct sigaction, signals.size()> before_{};
};

}  // namespace headrace::detail::fabric
