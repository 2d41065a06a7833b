#pragma once

#include <algorithm>
#include <chrono>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/channel/extension.hpp"
#include "headrace/channel/node.hpp"
#include "headrace/core/address.hpp"
#include "headrace/feed/loader/host_lookups.hpp"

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
/// later, so it is looked up again and again. Each host is looked up, and its answer published, by itself.
class NameResolver {
 public:
  struct Resolution {
    std::vector<std::string> addresses;
    std::string why_none = "its name has yet to be looked up";
    bool looked_up = false;
  };

  /// `node` is woken when a look-up ends.
  explicit NameResolver(AnyNode& node, HostLookups::Resolve resolve_with = &resolve)
      : lookups_{node, resolve_with} {}

  [[nodiscard]] const std::map<std::string, Resolution>& names() const noexcept { return names_; }

  /// Says whether a name has been added or removed since the last `progress`.
  [[nodiscard]] bool changed() const noexcept { return changed_; }

  void add(const std::string& name) {
    if (names_.contains(name)) return;
    for (const Endpoint& rail : parse_endpoints(name)) {
      Host& host = hosts_[rail.host];
      host.names.insert(name);
      host.numeric = rail.numeric();
      if (host.numeric) host.answer = HostLookups::look_up(rail.host, &resolve);
    }
    publish(name);
  }

  bool remove(const std::string& name) {
    for (auto& [text, host] : hosts_) host.names.erase(name);
    changed_ = true;
    return names_.erase(name) != 0;
  }

  /// Gives true if the addresses may have changed. With `eager`, names are looked up more often.
  bool progress(Instant now, bool eager) {
    for (HostLookups::Answer& answer : lookups_.take_answers()) take(std::move(answer));
    std::erase_if(hosts_,
                  [](const auto& entry) { return entry.second.names.empty() && !entry.second.running; });
    for (auto& [text, host] : hosts_) {
      if (!host.running || host.pace == Pace::slow || now - host.started < slow_lookup) continue;
      host.pace = Pace::slow;
      for (const std::string& name : host.names) publish(name);
    }
    start_lookups(now, std::chrono::milliseconds{eager ? 500 : 5000});
    return std::exchange(changed_, false);
  }

 private:
  /// A worker's other rails wait this long for one whose name has yet to be found.
  static constexpr Duration slow_lookup = std::chrono::milliseconds{250};

  /// A host is slow from when a look-up of it takes `slow_lookup`, until one finds it.
  enum class Pace : bool { prompt, slow };

  struct Host {
    /// These names have the host among their rails.
    std::set<std::string> names;
    bool numeric = false;
    /// This is the latest answer that had addresses, or else the latest of all.
    std::optional<HostLookups::Answer> answer;
    bool running = false;
    Pace pace = Pace::prompt;
    /// The latest look-up began then.
    Instant started;
  };

  void take(HostLookups::Answer answer) {
    Host& host = hosts_.at(answer.host);
    host.running = false;
    if (!answer.addresses.empty()) host.pace = Pace::prompt;
    // A resolver that fails must not take away workers that are serving.
    if (answer.addresses.empty() && host.answer && !host.answer->addresses.empty()) return;
    host.answer = std::move(answer);
    for (const std::string& name : host.names) publish(name);
  }

  /// A list is one worker's rails, so it stays one list. It leaves out a slow host until that is found.
  void publish(const std::string& name) {
    const std::vector<Endpoint> rails = parse_endpoints(name);
    Resolution resolution;
    resolution.looked_up = true;
    std::string list;
    bool complete = true;
    for (const Endpoint& rail : rails) {
      const Host& host = hosts_.at(rail.host);
      if (!host.answer || host.answer->addresses.empty()) {
        complete &= host.pace == Pace::slow;
        resolution.looked_up &= host.answer.has_value();
        if (host.answer) resolution.why_none = host.answer->why_none;
        continue;
      }
      append_item(list, host.answer->addresses.front().with_port(rail.port).text(), ",");
      for (const SocketAddress& address : host.answer->addresses)
        resolution.addresses.push_back(address.with_port(rail.port).text());
    }
    if (rails.size() > 1) resolution.addresses.assign(complete && !list.empty() ? 1 : 0, list);
    resolution.looked_up |= !resolution.addresses.empty();
    names_[name] = std::move(resolution);
    changed_ = true;
  }

  /// The host that has waited longest goes first. Slow hosts leave half of the threads to the others.
  void start_lookups(Instant now, Duration interval) {
    std::vector<std::pair<Instant, std::string>> due;
    for (const auto& [text, host] : hosts_) {
      if (!host.numeric && !host.running && (!host.answer || now - host.started >= interval))
        due.emplace_back(host.started, text);
    }
    std::ranges::sort(due);
    for (const auto& [started, text] : due) {
      Host& host = hosts_.at(text);
      host.running = lookups_.start(text, HostLookups::max_threads / (host.pace == Pace::slow ? 2 : 1));
      if (host.running) host.started = now;
    }
  }

  std::map<std::string, Resolution> names_;
  /// A host stays until it has neither a name nor a look-up.
  std::map<std::string, Host> hosts_;
  bool changed_ = false;
  HostLookups lookups_;
};

}  // namespace headrace::detail::feed
