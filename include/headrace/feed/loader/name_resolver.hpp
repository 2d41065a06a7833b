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

/// A worker as the user named it, in one spelling. Throws for a malformed address.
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
/// later, so it is looked up again and again; on another thread, since a resolver can block for seconds.
class NameResolver {
 public:
  struct Found {
    std::vector<std::string> addresses;
    std::string why_none = "its name has yet to be looked up";
    bool looked_up = false;
  };

  /// `node` is woken when a look-up ends.
  explicit NameResolver(AnyNode& node) noexcept : node_{node} {}

  [[nodiscard]] const std::map<std::string, Found>& names() const noexcept { return names_; }

  /// Since the last `tend`.
  [[nodiscard]] bool changed() const noexcept { return changed_; }

  void add(const std::string& name) {
    if (!names_.try_emplace(name).second) return;
    if (!needs_resolver(name)) names_[name] = look_up(name);
    changed_ = true;
    due_ = {};
  }

  bool remove(const std::string& name) {
    changed_ = true;
    return names_.erase(name) != 0;
  }

  /// True if the addresses may have changed. With `eager`, names are looked up more often.
  bool tend(Instant now, bool eager) {
    if (running_.valid() && done_) {
      for (auto& [name, found] : running_.get()) {
        const auto known = names_.find(name);
        // A resolver that fails must not take away workers that are serving.
        if (known != names_.end() && (!found.addresses.empty() || known->second.addresses.empty()))
          known->second = std::move(found);
      }
      changed_ = true;
    }
    if (!running_.valid() && now >= due_ - (eager ? std::chrono::milliseconds{4500} : Duration{})) {
      due_ = now + std::chrono::seconds{5};
      start();
    }
    return std::exchange(changed_, false);
  }

 private:
  static bool needs_resolver(const std::string& name) {
    return !std::ranges::all_of(parse_endpoints(name), &Endpoint::numeric);
  }

  /// A list is one worker's rails, so it stays one list.
  static Found look_up(const std::string& name) {
    Found found{{}, {}, true};
    try {
      const std::vector<Endpoint> rails = parse_endpoints(name);
      std::string list;
      for (const Endpoint& rail : rails) {
        const std::vector<SocketAddress> addresses = resolve(rail);
        append_item(list, addresses.at(0).text(), ",");
        for (const SocketAddress& address : addresses) found.addresses.push_back(address.text());
      }
      if (rails.size() > 1) found.addresses = {list};
    } catch (const Error& error) {
      found = {{}, error.what(), true};
    }
    return found;
  }

  void start() {
    std::map<std::string, Found> wanted;
    for (const auto& [name, found] : names_) {
      if (needs_resolver(name)) wanted[name];
    }
    if (wanted.empty()) return;
    done_ = false;
    running_ = std::async(std::launch::async, [this, all = std::move(wanted)]() mutable {
      for (auto& [name, found] : all) found = look_up(name);
      done_ = true;
      node_.wake();
      return std::move(all);
    });
  }

  AnyNode& node_;
  std::map<std::string, Found> names_;
  bool changed_ = false;
  Instant due_;
  std::atomic<bool> done_{false};
  /// Last, since its destructor waits for the thread.
  std::future<std::map<std::string, Found>> running_;
};

}  // namespace headrace::detail::feed
