#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/channel/extension.hpp"
#include "headrace/channel/node.hpp"
#include "headrace/core/address.hpp"

namespace headrace::detail::feed {

/// Gives one spelling for a worker as the user named it. Throws for a malformed address.
inline std::string worker_name(std::string_view typed) {
  std::string name;
  for (const Endpoint& endpoint : parse_endpoints(typed)) {
    // These throw for what no look-up could mend.
    if (endpoint.port == 0 || endpoint.numeric()) check_addresses(endpoint.text());
    append_item(name, endpoint.text(), ",");
  }
  return name;
}

/// Turns the names of workers into addresses. A host name may stand for several workers, and for others
/// later, so it is looked up again and again. That is done on another thread, since a resolver can block for
/// seconds.
class NameResolver {
 public:
  struct Resolution {
    std::vector<std::string> addresses;
    std::string why_none = "its name has yet to be looked up";
    bool looked_up = false;
  };

  /// `node` is woken when a look-up ends.
  explicit NameResolver(AnyNode& node) noexcept : node_{node} {}

  [[nodiscard]] const std::map<std::string, Resolution>& names() const noexcept { return names_; }

  /// Says whether a name has been added or removed since the last `progress`.
  [[nodiscard]] bool changed() const noexcept { return changed_; }

  void add(const std::string& name) {
    if (names_.contains(name)) return;
    names_[name] = needs_resolver(name) ? Resolution{} : look_up(name);
    changed_ = true;
    next_lookup_ = {};
  }

  bool remove(const std::string& name) {
    changed_ = true;
    return names_.erase(name) != 0;
  }

  /// Gives true if the addresses may have changed. With `eager`, names are looked up more often.
  bool progress(Instant now, bool eager) {
    if (lookup_.valid() && done_) {
      for (auto& [name, resolution] : lookup_.get()) {
        const auto known = names_.find(name);
        // A resolver that fails must not take away workers that are serving.
        if (known != names_.end() && (!resolution.addresses.empty() || known->second.addresses.empty()))
          known->second = std::move(resolution);
      }
      changed_ = true;
    }
    if (!lookup_.valid() && now >= next_lookup_ - (eager ? std::chrono::milliseconds{4500} : Duration{})) {
      next_lookup_ = now + std::chrono::seconds{5};
      start_lookup();
    }
    return std::exchange(changed_, false);
  }

 private:
  static bool needs_resolver(const std::string& name) {
    return !std::ranges::all_of(parse_endpoints(name), &Endpoint::numeric);
  }

  /// A list is one worker's rails, so it stays one list.
  static Resolution look_up(const std::string& name) {
    Resolution resolution{{}, {}, true};
    try {
      const std::vector<Endpoint> rails = parse_endpoints(name);
      std::string list;
      for (const Endpoint& rail : rails) {
        const std::vector<SocketAddress> addresses = resolve(rail);
        append_item(list, addresses.at(0).text(), ",");
        for (const SocketAddress& address : addresses) resolution.addresses.push_back(address.text());
      }
      if (rails.size() > 1) resolution.addresses = {list};
    } catch (const Error& error) {
      resolution = {{}, error.what(), true};
    }
    return resolution;
  }

  void start_lookup() {
    std::map<std::string, Resolution> wanted;
    for (const auto& [name, resolution] : names_) {
      if (needs_resolver(name)) wanted.try_emplace(name);
    }
    if (wanted.empty()) return;
    done_ = false;
    lookup_ = std::async(std::launch::async, [this, all = std::move(wanted)]() mutable {
      for (auto& [name, resolution] : all) resolution = look_up(name);
      done_ = true;
      node_.wake();
      return std::move(all);
    });
  }

  AnyNode& node_;
  std::map<std::string, Resolution> names_;
  bool changed_ = false;
  Instant next_lookup_;
  std::atomic<bool> done_{false};
  /// It comes last, since its destructor waits for the thread.
  std::future<std::map<std::string, Resolution>> lookup_;
};

}  // namespace headrace::detail::feed
