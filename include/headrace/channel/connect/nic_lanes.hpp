#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "headrace/channel/connect/rail_connector.hpp"

namespace headrace::detail {

/// Adds the lanes between chosen NICs, beside those whose NICs follow from a dialled address. The dialler
/// adds one for each pair of `NicPairing`, and later those that either end wants in order to avoid staging.
class NicLanes {
 public:
  NicLanes(NodeImpl& node, RailSet& rails, RailConnector& connector, RailMessages& messages,
           const Negotiation& negotiation, Role role) noexcept
      : node_{node},
        rails_{rails},
        connector_{connector},
        messages_{messages},
        negotiation_{negotiation},
        role_{role} {}

  /// The dialler calls this once it has dialled its addresses, of which `socket` is one. It waits until their
  /// rails have said which NICs they took, so that no pair gets two rails.
  void add_aligned(const ControlSocket& socket) {
    if (state_ != State::undecided) return;
    if (!wants_pairs(socket)) {
      state_ = State::by_address_only;
      return;
    }
    if (std::ranges::any_of(rails_.lanes(), [](const auto& lane) { return awaits_offer(*lane); })) return;
    state_ = State::paired;
    const NicPairing pairing{node_.nics.listed(), negotiation_.peers_nics()};
    for (const NicPair nics : pairing.pairs()) add(nics);
  }

  /// Asks for rails that would spare the transfers which are being staged.
  void add_crossing() {
    while (const auto staged = rails_.steering().take_staged()) {
      for (const NicPair nics :
           crossing_pairs(node_.nics.listed(), negotiation_.peers_nics(), staged->affinity, staged->cost)) {
        if (role_ == Role::dialler) {
          add(nics);
        } else {
          messages_.send({.type = ControlMessage::Type::want_pair, .words = {word_of(nics)}}, {});
        }
      }
    }
  }

  /// It gives false for an invalid message.
  bool on_want_pair(const ControlMessage& message) {
    const auto nics = nic_pair_in(message.words[0], node_.nics.listed(), negotiation_.peers_nics());
    if (role_ != Role::dialler || !nics) return false;
    add(*nics);
    return true;
  }

 private:
  enum class State : std::uint8_t { undecided, by_address_only, paired };

  static bool awaits_offer(const Lane& lane) noexcept {
    return lane.state() == Lane::State::connecting && !lane.has_rail();
  }

  /// `local_address` chooses a NIC, and within one host more NICs add no speed. Naming NICs overrides both.
  [[nodiscard]] bool wants_pairs(const ControlSocket& socket) const {
    const auto own = node_.nics.all();
    const std::size_t peers = negotiation_.peers_nics().size();
    if (own.empty() || peers == 0 || own.size() + peers == 2) return false;
    if (std::ranges::any_of(own, &PlacedNic::named)) return true;
    const bool one_host = socket.remote().loopback() || socket.remote().host() == socket.local().host();
    return node_.options.local_address.empty() && !one_host;
  }

  void add(NicPair nics) {
    const auto has_them = [&](const auto& lane) { return lane->has_rail() && lane->nics() == nics; };
    if (state_ == State::paired && std::ranges::none_of(rails_.lanes(), has_them))
      static_cast<void>(connector_.lane_between(nics));
  }

  NodeImpl& node_;
  RailSet& rails_;
  RailConnector& connector_;
  RailMessages& messages_;
  const Negotiation& negotiation_;
  const Role role_;
  /// It changes only at the dialler.
  State state_ = State::undecided;
};

}  // namespace headrace::detail
