#pragma once

#include <algorithm>
#include <bitset>
#include <chrono>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/channel/connect/target.hpp"
#include "headrace/engine/impl/engine_impl.hpp"
#include "headrace/engine/impl/member.hpp"

namespace headrace::detail {

/// Connects and ends the channels that together are one channel of an engine. Member 0 is the main channel,
/// which matches all messages. Each further member is on the next thread, and carries only parts. The calls
/// are for the main channel's thread, unless they say otherwise.
class ChannelGroup : public std::enable_shared_from_this<ChannelGroup> {
 public:
  const ForkDetector fork_detector;

  // Any thread may make these calls.

  [[nodiscard]] const std::shared_ptr<EngineImpl>& engine() const noexcept { return engine_; }
  [[nodiscard]] Member& member(unsigned index) noexcept { return members_[index]; }
  [[nodiscard]] Member& main() noexcept { return main_; }
  [[nodiscard]] unsigned thread_of(unsigned index) const noexcept {
    return (main_thread_ + index) % engine_->thread_count();
  }

  /// Gives each thread's share. It waits for them, and so is not for a progress thread.
  std::vector<ChannelStats> stats_by_thread() {
    std::vector<ChannelStats> shares(members_.size());
    for (unsigned index = 0; index < members_.size(); ++index) {
      Member& asked = members_[index];
      ChannelStats& share = shares[thread_of(index)];
      asked.thread.call([&] {
        if (asked.has_channel()) share = asked.channel.stats();
        if (index == 0 && usable_ < members_.size() && !shortfall_.empty())
          share.fallbacks.push_back({"threads", shortfall_});
      });
    }
    return shares;
  }

  /// Takes a further channel that the peer has dialled, on the thread that accepted it. It drops one that
  /// has no place here.
  void accept_further(unsigned index, const ProgressThread& thread, Channel channel) {
    if (index == 0 || index >= members_.size()) return;
    Member& joining = members_[index];
    if (&joining.thread != &thread || !joining.is_vacant()) return;
    connect_member(index, std::move(channel));
    report(index, {});
    joining.thread.requests().add(joining.channel.send(joined_tag, Slice{}), &unheeded_);
  }

  void dial(std::vector<Target> targets) {
    targets_ = std::move(targets);
    secret_ = make_secret();
    dial_member(0, make_secret());
  }

  void accept(Channel channel) {
    connect_member(0, std::move(channel));
    const auto place = find_feature(peers_features(main_.channel), member_feature);
    plan_members();
    if (planned_ == 1 || !place || !engine_->groups.add(place->secret, weak_from_this())) return;
    secret_ = place->secret;
    listed_ = true;
    unsettled_ = planned_ - 1;
    if (shortfall_.empty()) shortfall_ = "the peer has not connected its further threads";
  }

  /// Counts the members that can carry parts, which are the first ones.
  [[nodiscard]] unsigned usable() const noexcept { return usable_; }
  /// Tells whether each member that is planned has joined, or has failed to.
  [[nodiscard]] bool is_settled() const noexcept { return unsettled_ == 0; }
  /// Only the end that dialled is sure to learn that.
  [[nodiscard]] bool is_dialling() const noexcept {
    return !targets_.empty() && !is_settled() && main_.thread.has_node();
  }

  [[nodiscard]] bool is_destroyed() const noexcept { return destroyed_; }

  /// Records that the peer is using this many members, which may be before this end has heard that they have
  /// joined. It gives false if there cannot be so many.
  bool on_peer_uses(unsigned count) {
    if (count > planned_) return false;
    raise_usable(count);
    return true;
  }

  /// Throws for an invalid flow.
  void set_flow(const Flow& flow) {
    main_.channel.set_flow(flow);
    flow_ = flow;
    share_flow();
  }

  /// Ends the members from this index on.
  void abort(std::error_code code, std::string_view reason, unsigned first = 0) noexcept {
    if (destroyed_) return;
    engine_->attempt([&] {
      const Failure why{code, std::string{reason}};
      if (first == 0) main_.abort(why);
      for (unsigned index = std::max(first, 1U); index < planned_; ++index)
        on_member(index, [why](Member& ended) { ended.abort(why); });
    });
  }

  /// Destroys every member, and waits until the requests have ended. It is not for a progress thread.
  void destroy() noexcept {
    main_.thread.call([&] {
      destroyed_ = true;
      if (listed_) engine_->groups.remove(secret_);
      main_.destroy();
      // This ends what was held behind a stream.
      on_settled();
      main_.thread.collect();
    });
    if (members_.size() == 1) return;
    for (unsigned index = 1; index < members_.size(); ++index)
      members_[index].thread.call([&] { members_[index].destroy(); });
    // This follows the parts that have just been sent back.
    main_.thread.call([&] { main_.thread.collect(); });
  }

 protected:
  ChannelGroup(std::shared_ptr<EngineImpl> engine, unsigned main_thread)
      : engine_{std::move(engine)}, main_thread_{main_thread}, main_{add_members()} {}
  ~ChannelGroup() = default;

  /// Each member has joined or has failed to, or the group is being destroyed.
  virtual void on_settled() = 0;

 private:
  /// The acceptor sends an empty message with this tag on a further channel that it has tied to its group.
  /// Every other tag there is the number of a transfer, and so is not zero.
  static constexpr Tag joined_tag{0};

  /// Follows the dialling of one member, on its thread.
  struct Joiner final : RequestOwner, Review {
    Joiner(ChannelGroup& owner, unsigned of_member) noexcept : group{owner}, index{of_member} {}

    void on_request_ended(Result result) override {
      if (index == 0) return group.on_main_opened(result.error);
      Review::unlink();
      Member& own = group.member(index);
      // The peer may yet tie this member to its group and use it, so it stays open.
      if (result.error == Errc::cancelled) return report_failure("the peer did not answer in time");
      if (result.error) return give_up(own.is_running() ? result.error.message() : own.failure().reason);
      if (joined_receive) return group.report(index, {});
      on_opened(own);
    }

    void on_opened(Member& own) {
      // The member may have been destroyed since its handshake ended.
      if (!own.has_channel()) return give_up("the channel has ended");
      const auto peer = find_feature(peers_features(own.channel), threads_feature);
      if (!peer || !same_secret(peer->secret, group.peer_.secret))
        return give_up("another process answered at the same address, as behind a load balancer");
      joined_receive = own.thread.requests().add(own.channel.recv(joined_tag, Slice{}), this);
      deadline = after(std::chrono::steady_clock::now(), group.engine_->options.handshake_timeout);
      own.thread.add(*this);
    }

    Instant review(Instant now) override {
      if (now < deadline) return deadline;
      Review::unlink();
      group.member(index).thread.requests().cancel(*joined_receive);
      return never;
    }

    void give_up(const std::string& reason) {
      group.member(index).abort({Errc::closed, reason});
      report_failure(reason);
    }

    void report_failure(const std::string& reason) {
      group.report(index, "a further thread could not connect: " + reason);
    }

    ChannelGroup& group;
    const unsigned index;
    /// Once the handshake is over, this waits for the message with `joined_tag`, until the deadline.
    std::optional<Ticket> joined_receive;
    Instant deadline;
  };

  struct Unheeded final : RequestOwner {
    void on_request_ended(Result /*result*/) override {}
  };

  Member& add_members() {
    for (unsigned index = 0; index < engine_->thread_count(); ++index) {
      members_.emplace_back(engine_->thread(thread_of(index)));
      joiners_.emplace_back(*this, index);
    }
    return members_.front();
  }

  template <class Call>
  void on_member(unsigned index, Call call) {
    members_[index].thread.post_call(
        [self = shared_from_this(), index, call = std::move(call)] { call(self->member(index)); });
  }

  /// It runs on the member's thread.
  void connect_member(unsigned index, Channel channel) {
    // Only the main channel may refuse a transfer for its number, since a message cannot do without a part.
    if (index != 0) wait_at_max_announcements(channel);
    members_[index].connect(std::move(channel));
  }

  /// It runs on the member's thread.
  void dial_member(unsigned index, const Secret& channel_secret) {
    Member& own = members_[index];
    const bool alone = members_.size() == 1;
    const std::string place = alone ? "" : format_feature(member_feature, {index, secret_});
    connect_member(index, detail::dial(own.thread.node(), {targets_, channel_secret, place}));
    if (alone) return;
    own.thread.requests().add(own.channel.ready(), &joiners_[index]);
    if (index != 0) return;
    main_secret_ = channel_secret;
    unsettled_ = 1;
  }

  void plan_members() {
    const auto peer = find_feature(peers_features(main_.channel), threads_feature);
    if (peer && peer->number >= 1 && peer->number <= max_engine_threads) peer_ = *peer;
    planned_ = std::min(peer_.number, engine_->thread_count());
    if (planned_ < members_.size())
      shortfall_ = planned_ == 1 ? "the peer has one" : "the peer has only " + std::to_string(planned_);
  }

  void on_main_opened(std::error_code error) {
    if (!error && main_.is_running()) plan_members();
    unsettled_ = planned_ - 1;
    for (unsigned index = 1; index < planned_; ++index) {
      const unsigned peers_thread = (thread_for(main_secret_, peer_.number) + index) % peer_.number;
      on_member(index, [this, index, peers_thread](const Member& own) {
        if (!own.is_vacant() || !own.thread.has_node()) return report(index, "the channel has ended");
        dial_member(index, make_secret_for(peers_thread, peer_.number));
      });
    }
    if (is_settled()) on_settled();
  }

  /// Tells the main thread, from the member's, that the member has joined, or else why it has not.
  void report(unsigned index, std::string failure) {
    on_member(0, [this, index, failure = std::move(failure)](Member& /*main*/) {
      if (index >= planned_ || is_settled()) return;
      joined_[index] = failure.empty();
      if (!failure.empty()) shortfall_ = failure;
      unsigned count = usable_;
      while (count < planned_ && joined_[count]) ++count;
      raise_usable(count);
      --unsettled_;
      if (is_settled()) on_settled();
    });
  }

  void raise_usable(unsigned count) {
    if (count <= usable_) return;
    usable_ = count;
    if (flow_) share_flow();
  }

  void share_flow() {
    Flow share = *flow_;
    for (std::uint64_t* const rate : {&share.max_send_rate, &share.max_receive_rate}) {
      if (*rate != 0) *rate = std::max<std::uint64_t>(*rate / usable_, 1);
    }
    for (unsigned index = 0; index < usable_; ++index) {
      const auto apply = [share](Member& own) {
        if (own.is_running()) own.channel.set_flow(share);
      };
      if (index == 0) {
        apply(main_);
      } else {
        on_member(index, apply);
      }
    }
  }

  const std::shared_ptr<EngineImpl> engine_;
  const unsigned main_thread_;
  std::deque<Member> members_;
  std::deque<Joiner> joiners_;
  Member& main_;
  Unheeded unheeded_;

  // These four are set before any further member is dialled, whose thread then reads them.
  /// It is empty at the end that accepted.
  std::vector<Target> targets_;
  /// This ties the further channels to the main one.
  Secret secret_{};
  Secret main_secret_{};
  /// This is the peer's `threads_feature`.
  FeatureValue peer_{1};

  /// Both ends have threads for this many members.
  unsigned planned_ = 1;
  unsigned usable_ = 1;
  unsigned unsettled_ = 0;
  std::bitset<max_engine_threads> joined_;
  /// This says why some threads carry no parts.
  std::string shortfall_;
  std::optional<Flow> flow_;
  /// The group is in the engine's `GroupTable`.
  bool listed_ = false;
  bool destroyed_ = false;
};

}  // namespace headrace::detail
