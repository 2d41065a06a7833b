#pragma once

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/channel/progress/any_driver.hpp"
#include "headrace/channel/wire/nic_list.hpp"
#include "headrace/core/address.hpp"
#include "headrace/core/options.hpp"
#include "headrace/core/text.hpp"
#include "headrace/schedule/connection_search.hpp"

namespace headrace::detail {

/// Works out what the two ends agree on, from this node's options and the peer's `terms`. It does no I/O.
class Negotiation {
 public:
  using Transports = std::span<const TransportSlot* const>;

  /// All must outlive this. The user's shares are for the rails to the dialled addresses, so an end that has
  /// them lists no NICs, and gets no other rails.
  Negotiation(const Options& options, const std::vector<TransportSlot>& transports, NicList nics) noexcept
      : options_{options},
        transports_{transports},
        own_nics_{options.schedule.mode == ScheduleMode::weighted ? NicList{} : nics} {}

  [[nodiscard]] ControlMessage own_terms() const noexcept {
    return {.type = ControlMessage::Type::terms,
            .code = options_.schedule.mode == ScheduleMode::offload_first,
            .serial = static_cast<std::uint32_t>(options_.schedule.cpu_budget * 1e6),
            .words = {options_.max_unread_bytes, options_.max_announcements}};
  }

  /// Gives the text that goes with `own_terms`, on a socket with this address at this end.
  [[nodiscard]] std::string own_text(const SocketAddress& local) const {
    std::string names;
    for (const TransportSlot& slot : transports_) {
      if (slot.driver) append_item(names, slot.capabilities.name);
    }
    append_item(names, feature::resume);
    append_item(names, feature::lists);
    const auto shares_memory = [](const TransportSlot& slot) {
      return slot.driver && slot.capabilities.maps_buffers;
    };
    if (std::ranges::any_of(transports_, shares_memory)) append_item(names, feature::ipc_lists);
    if (options_.reconnect) append_item(names, feature::reconnect);
    append_item(names, std::string{feature::connections} + std::to_string(options_.tcp.connections));
    if (local) append_item(names, std::string{feature::address} + local.text());
    append_nic_items(names, own_nics_);
    return names;
  }

  /// Takes the peer's terms, once, from a socket to `remote`. Names that this end does not know are ignored.
  void on_terms(const ControlMessage& terms, const std::string& text, const SocketAddress& remote) {
    peers_terms_ = {terms.words[0], terms.words[1]};
    if (terms.code != 0) peers_cpu_budget_ = terms.serial / 1e6;
    const std::vector<std::string_view> offered = split_list(text);
    std::string transports;
    for (const std::string_view name : offered) {
      peer_resumes_ |= name == feature::resume;
      peers_terms_.takes_lists |= name == feature::lists;
      peers_terms_.takes_ipc_lists |= name == feature::ipc_lists;
      peer_reconnects_ |= name == feature::reconnect;
      if (name.starts_with(feature::address))
        translated_ = name.substr(feature::address.size()) != remote.text();
      if (name.starts_with(feature::connections)) take_connections(name.substr(feature::connections.size()));
      if (name.starts_with(feature::nics) && !own_nics_.empty())
        take_nic_item(name.substr(feature::nics.size()), peers_nics_);
      if (!name.starts_with('+')) append_item(transports, name);
    }
    for (const TransportSlot& slot : transports_) {
      const std::string name{slot.capabilities.name};
      if (!slot.driver) {
        unshared_.push_back({name, slot.why_not.reason});
      } else if (std::find(offered.begin(), offered.end(), name) == offered.end()) {
        unshared_.push_back({name, "the peer has only " + printable(transports)});
      } else {
        shared_.push_back(&slot);
      }
    }
  }

  [[nodiscard]] const Terms& peers_terms() const noexcept { return peers_terms_; }
  [[nodiscard]] bool peer_resumes() const noexcept { return peer_resumes_; }
  /// Tells whether a lone rail is to be replaced when it fails.
  [[nodiscard]] bool reconnects() const noexcept {
    return peer_resumes_ && (options_.reconnect || peer_reconnects_);
  }
  [[nodiscard]] bool peer_takes_connections() const noexcept { return peer_resumes_ && peers_connections_; }
  /// Gives the number of connections to each address, unless both ends leave it to the search.
  [[nodiscard]] std::optional<std::uint32_t> fixed_connections() const noexcept {
    if (!peer_takes_connections()) return 1;
    const std::uint32_t own = options_.tcp.connections;
    const std::uint32_t peers = *peers_connections_;
    if (own == 0 && peers == 0) return std::nullopt;
    return own == 0 || peers == 0 ? own + peers : std::min(own, peers);
  }
  [[nodiscard]] std::uint32_t most_connections() const noexcept {
    return fixed_connections().value_or(ConnectionSearch::most);
  }
  /// Tells whether the peer has another address than the one that was dialled.
  [[nodiscard]] bool translated() const noexcept { return translated_; }
  /// It is empty unless both ends list NICs.
  [[nodiscard]] NicList peers_nics() const noexcept { return peers_nics_; }
  /// Gives the transports that both ends can use.
  [[nodiscard]] Transports shared() const noexcept { return shared_; }
  /// Gives this node's other transports, each with the reason.
  [[nodiscard]] const std::vector<Fallback>& unshared() const noexcept { return unshared_; }

  /// A frame of a striped channel may have to move to any rail that the channel will ever have.
  [[nodiscard]] std::size_t striped_eager_limit() const noexcept {
    std::size_t limit = std::numeric_limits<std::size_t>::max();
    for (const TransportSlot* const slot : shared_) {
      if (!slot->capabilities.exclusive) limit = std::min(limit, slot->capabilities.eager_limit);
    }
    return limit;
  }

  /// Tells whether either end has a budget for CPU rails.
  [[nodiscard]] bool has_cpu_budget() const noexcept {
    return options_.schedule.mode == ScheduleMode::offload_first || peers_cpu_budget_;
  }

  /// The receiver's cores may be the precious ones, so its wish to spare them counts too.
  [[nodiscard]] ScheduleMode schedule_mode() const noexcept {
    const ScheduleMode own = options_.schedule.mode;
    return own == ScheduleMode::fastest && peers_cpu_budget_ ? ScheduleMode::offload_first : own;
  }

  [[nodiscard]] double cpu_budget() const noexcept {
    const ScheduleOptions& own = options_.schedule;
    return std::min(own.mode == ScheduleMode::offload_first ? own.cpu_budget : 1,
                    peers_cpu_budget_.value_or(1));
  }

 private:
  /// A later release may allow more than this one.
  void take_connections(std::string_view number) noexcept {
    std::uint32_t count = 0;
    if (std::from_chars(number.data(), number.data() + number.size(), count).ec == std::errc{})
      peers_connections_ = std::min(count, max_tcp_connections);
  }

  const Options& options_;
  const std::vector<TransportSlot>& transports_;
  const NicList own_nics_;
  std::vector<ListedNic> peers_nics_;
  Terms peers_terms_;
  bool peer_resumes_ = false;
  bool peer_reconnects_ = false;
  bool translated_ = false;
  std::optional<std::uint32_t> peers_connections_;
  /// It is set if the peer runs `ScheduleMode::offload_first`.
  std::optional<double> peers_cpu_budget_;
  std::vector<const TransportSlot*> shared_;
  std::vector<Fallback> unshared_;
};

}  // namespace headrace::detail
