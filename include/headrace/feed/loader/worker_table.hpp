#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <system_error>
#include <utility>
#include <variant>
#include <vector>

#include "headrace/feed/loader/balancer_search.hpp"
#include "headrace/feed/loader/name_resolver.hpp"
#include "headrace/feed/loader/remote_worker.hpp"
#include "headrace/feed/plan/batch_request.hpp"
#include "headrace/trace/tracer.hpp"

namespace headrace::detail::feed {

/// A `WorkerTable` reports on its ready workers through this.
class WorkerEvents {
 public:
  /// The worker has been admitted, or has sent a new status.
  virtual void on_worker_ready(const RemoteWorker& worker) = 0;
  /// The connection is closed by now.
  virtual void on_worker_lost(WorkerId worker, Loss loss) = 0;
  /// Takes any message but a status or a list of siblings. Gives false if it is invalid.
  virtual bool on_message(RemoteWorker& worker, const Message& message, Instant now) = 0;
  /// Only a worker that has requests can be too silent.
  [[nodiscard]] virtual bool has_requests(WorkerId worker) const = 0;
  /// Gives `never` if no batch is on its way from the worker.
  [[nodiscard]] virtual Instant oldest_fetch(WorkerId worker) const = 0;

 protected:
  ~WorkerEvents() = default;
};

/// Owns a loader's connections to its workers. It dials them, admits those that serve the right dataset, and
/// disconnects those that die or fall silent, to dial them again.
class WorkerTable {
 public:
  /// The key is the address. Further workers behind a load balancer's address have a number after it.
  using Workers = std::map<std::string, RemoteWorker>;

  /// `tracer` may be null.
  WorkerTable(AnyNode& node, const headrace::feed::LoaderOptions& options, WorkerEvents& events,
              Tracer* tracer)
      : node_{node},
        events_{events},
        tracer_{tracer},
        resolver_{node},
        vote_{options.dataset},
        worker_timeout_{options.worker_timeout} {}

  [[nodiscard]] Workers& workers() noexcept { return workers_; }
  [[nodiscard]] NameResolver& resolver() noexcept { return resolver_; }
  [[nodiscard]] DatasetVote& vote() noexcept { return vote_; }

  /// The workers of that name hold the place, or none.
  void add(const std::string& name, std::optional<WorkerPlace> place) {
    resolver_.add(name);
    places_.erase(name);
    if (place) places_.emplace(name, *place);
  }

  /// Gives false if no worker was added by that name.
  bool remove(const std::string& name) {
    places_.erase(name);
    return resolver_.remove(name);
  }

  [[nodiscard]] std::optional<WorkerPlace> place_of(const RemoteWorker& worker) const {
    for (const auto& [name, place] : places_) {
      if (std::ranges::count(resolver_.names().at(name).addresses, worker.address()) != 0) return place;
    }
    return std::nullopt;
  }

  /// While this is on, workers that take no arguments are refused, from the next `progress` on.
  void require_arguments(bool required) noexcept { requires_arguments_ = required; }

  /// The worker may have been lost since the message became due, and then needs it no more.
  template <class Outbound>
  void send(WorkerId id, const Outbound& message) {
    if (RemoteWorker* const worker = find(id)) worker->connection().send(message);
  }

  /// Gives null once that connection has been closed.
  [[nodiscard]] RemoteWorker* find(WorkerId id) noexcept {
    for (auto& [address, worker] : workers_) {
      if (worker.id() == id) return &worker;
    }
    return nullptr;
  }

  [[nodiscard]] bool any_usable() const noexcept {
    return any([](const RemoteWorker& worker) { return worker.ready() && worker.stats().threads != 0; });
  }

  /// Says what is wrong with each worker, when none is usable.
  [[nodiscard]] std::string reasons() const {
    std::string text;
    const auto add = [&](const std::string& who, const std::string& why) {
      if (text.size() < 1000) append_item(text, why.starts_with(who) ? why : who + ": " + why, "; ");
    };
    for (const auto& [name, resolution] : resolver_.names()) {
      if (resolution.addresses.empty()) add(name, resolution.why_none);
    }
    for (const auto& [address, worker] : workers_) add(worker.address(), worker.complaint());
    return text.empty() ? "the loader has none" : text;
  }

  [[nodiscard]] bool all_have_wrong_key() const noexcept {
    return !workers_.empty() &&
           !any([](const RemoteWorker& worker) { return worker.failure() != Failure::wrong_key; });
  }

  /// Says whether some worker serves the wrong dataset, and none is ready.
  [[nodiscard]] bool only_wrong_datasets() const noexcept {
    return any([](const RemoteWorker& worker) { return worker.failure() == Failure::wrong_dataset; }) &&
           !any([](const RemoteWorker& worker) { return worker.ready(); });
  }

  /// Says whether every worker has been found, and is either ready or refused.
  [[nodiscard]] bool none_pending() const noexcept {
    const auto unresolved = [](const auto& entry) { return entry.second.addresses.empty(); };
    return !resolver_.changed() && std::ranges::none_of(resolver_.names(), unresolved) &&
           !any([](const RemoteWorker& worker) { return !worker.ready() && !worker.refused(); });
  }

  void progress(Instant now) {
    const bool names_changed = resolver_.progress(now, !any_usable());
    if (std::exchange(siblings_changed_, false) || names_changed) follow_addresses();
    for (auto& [address, worker] : workers_) {
      if (!worker.connected()) dial(worker, now);
      if (worker.connected()) receive(worker, now);
    }
    if (!vote_.chosen().known()) hold_vote(now);
    for (auto& [address, worker] : workers_) {
      if (worker.has_status()) admit_or_refuse(worker);
    }
    // A probe finds such a worker again if it comes back.
    std::erase_if(workers_, [](const auto& entry) {
      return entry.first != entry.second.address() && !entry.second.connected();
    });
    for (auto& [address, probe] : probes_) progress_probe(address, probe, now);
  }

 private:
  using Failure = RemoteWorker::Failure;

  /// Dials an address again and again, to find the other workers that may be behind it.
  struct Probe {
    /// It holds one worker, which moves to the table if it is new.
    Workers candidate;
    BalancerSearch search;
  };

  template <class Predicate>
  [[nodiscard]] bool any(Predicate holds) const noexcept {
    return std::ranges::any_of(workers_, [&](const auto& entry) { return holds(entry.second); });
  }

  /// Gives the addresses of the names, and of those workers' siblings. A place is for one worker, and a
  /// sibling's own siblings are not followed, so that no worker can make the list grow without end.
  [[nodiscard]] std::set<std::string> list_addresses() const {
    std::set<std::string> listed;
    for (const auto& [name, resolution] : resolver_.names()) {
      for (const std::string& address : resolution.addresses) {
        listed.insert(address);
        const auto known = workers_.find(address);
        if (known == workers_.end() || places_.contains(name)) continue;
        for (const std::uint16_t offset : known->second.siblings())
          listed.insert(sibling_address(address, offset));
      }
    }
    return listed;
  }

  void follow_addresses() {
    const std::set<std::string> listed = list_addresses();
    for (auto at = workers_.begin(); at != workers_.end();) {
      if (listed.contains(at->second.address())) {
        ++at;
        continue;
      }
      if (at->second.connected()) disconnect(at->second, Failure::removed, "it was removed");
      at = workers_.erase(at);
    }
    std::erase_if(probes_, [&](const auto& entry) { return !listed.contains(entry.first); });
    for (const std::string& address : listed) workers_.try_emplace(address, address);
  }

  void dial(RemoteWorker& worker, Instant now) {
    worker.dial_if_due(node_, last_id_ + 1, now);
    if (worker.connected()) ++last_id_;
  }

  void receive(RemoteWorker& worker, Instant now) {
    FeedConnection& connection = worker.connection();
    connection.receive_all([&](const Message& message) {
      worker.on_heard(now);
      if (const auto* const siblings = std::get_if<Siblings>(&message)) {
        siblings_changed_ = true;
        node_.wake();
        return worker.on_siblings(*siblings);
      }
      const auto* const status = std::get_if<Status>(&message);
      if (status == nullptr) return worker.ready() && events_.on_message(worker, message, now);
      if (!worker.on_status(*status)) return false;
      if (worker.ready()) events_.on_worker_ready(worker);
      return true;
    });
    std::string reason = connection.fault();
    if (reason.empty() && worker.check_silence(events_.has_requests(worker.id()), worker_timeout_, now))
      reason = "it was silent for " + format_duration(worker_timeout_);
    // A worker that answers pings may still send nothing of a batch. Unread messages would count as payload.
    if (reason.empty() && worker.ready() &&
        worker.check_stall(events_.oldest_fetch(worker.id()), worker_timeout_, now)) {
      reason = "a batch's transfer moved nothing for " + format_duration(worker_timeout_) +
               "; check the MTU of the path";
    }
    if (reason.empty()) return;
    const bool wrong_key = error_of(connection.channel()) == Errc::wrong_key;
    disconnect(worker, wrong_key ? Failure::wrong_key : Failure::unreachable, reason);
  }

  void start_probe(RemoteWorker& worker) {
    const AddressKind kind = address_kind(worker.connection().channel());
    if (kind != AddressKind::direct) probes_[worker.address()].search.on_connected(kind);
  }

  void progress_probe(const std::string& address, Probe& probe, Instant now) {
    if (!probe.search.is_due(now)) return;
    RemoteWorker& worker = probe.candidate.try_emplace(address, address).first->second;
    if (!worker.connected()) dial(worker, now);
    if (!worker.connected()) return;
    FeedConnection& connection = worker.connection();
    connection.receive_all([&](const Message& message) {
      const auto* const status = std::get_if<Status>(&message);
      return status != nullptr && worker.on_status(*status);
    });
    if (connection.failed() || worker.check_silence(false, worker_timeout_, now))
      return worker.disconnect(Failure::unreachable, {});
    if (!worker.has_status()) return;
    probe.search.on_connected(address_kind(connection.channel()));
    if (find_twin(worker) != nullptr || !vote_.objection(worker.dataset()).empty()) {
      probe.search.on_repeat(now);
      return worker.disconnect(Failure::duplicate, {});
    }
    probe.search.on_new_worker();
    auto found = probe.candidate.extract(address);
    found.key() += " " + std::to_string(worker.id());
    admit_or_refuse(workers_.insert(std::move(found)).position->second);
  }

  /// A name may lead to one worker by both IPv4 and IPv6, and a load balancer does so by chance.
  [[nodiscard]] const RemoteWorker* find_twin(const RemoteWorker& worker) const noexcept {
    for (const auto& [address, other] : workers_) {
      if (other.ready() && other.identity() == worker.identity()) return &other;
    }
    return nullptr;
  }

  void hold_vote(Instant now) {
    bool all_tried =
        std::ranges::all_of(resolver_.names(), [](const auto& entry) { return entry.second.looked_up; });
    std::vector<const ServedDataset*> votes;
    for (const auto& [address, worker] : workers_) {
      all_tried &= worker.tried();
      if (worker.has_status()) votes.push_back(&worker.dataset());
    }
    vote_.count(votes, all_tried, now);
  }

  /// A worker that is ready is checked again, since a new status may name another dataset.
  void admit_or_refuse(RemoteWorker& worker) {
    std::string objection = vote_.objection(worker.dataset());
    if (objection.empty() && requires_arguments_ && !worker.takes_arguments()) {
      objection =
          "it speaks version 1.0 of the feed's protocol, and an open epoch needs 1.1; upgrade headrace "
          "there, and set WorkerOptions::takes_arguments";
    }
    if (!objection.empty()) return disconnect(worker, Failure::wrong_dataset, objection);
    if (worker.ready()) return;
    if (const RemoteWorker* const twin = find_twin(worker))
      return disconnect(worker, Failure::duplicate, "it is the worker at " + twin->address());
    if (!vote_.chosen().known()) return;
    vote_.on_admitted(worker.dataset());
    siblings_changed_ |= !worker.siblings().empty();
    worker.admit();
    start_probe(worker);
    events_.on_worker_ready(worker);
    if (tracer_ != nullptr)
      tracer_->instant("worker joined",
                       {{"worker", worker.address()}, {"transport", worker.stats().transport}});
  }

  /// The worker's connection has failed, and is still open.
  static Loss cause_of_loss(RemoteWorker& worker) {
    const std::error_code error = error_of(worker.connection().channel());
    const bool local = error == std::errc::not_enough_memory || error == std::errc::no_buffer_space ||
                       error == std::errc::too_many_files_open ||
                       error == std::errc::too_many_files_open_in_system || error == Errc::memlock_limit ||
                       error == Errc::gpu_failure;
    return local ? Loss::local_fault : Loss::death;
  }

  void disconnect(RemoteWorker& worker, Failure failure, const std::string& reason) {
    const WorkerId id = worker.id();
    const bool was_ready = worker.ready();
    const Loss loss = failure == Failure::unreachable ? cause_of_loss(worker) : Loss::dismissed;
    // A worker that keeps failing in the same way is traced once.
    if (tracer_ != nullptr && reason != worker.stats().reason) {
      const char* const event = failure == Failure::removed       ? "worker removed"
                                : failure != Failure::unreachable ? "worker refused"
                                : was_ready                       ? "worker lost"
                                                                  : "worker unreachable";
      tracer_->instant(event, {{"worker", worker.address()}, {"reason", reason}});
    }
    worker.disconnect(failure, reason);
    if (was_ready) events_.on_worker_lost(id, loss);
  }

  AnyNode& node_;
  WorkerEvents& events_;
  Tracer* const tracer_;
  NameResolver resolver_;
  DatasetVote vote_;
  const Duration worker_timeout_;
  Workers workers_;
  /// The key is the address.
  std::map<std::string, Probe> probes_;
  /// The key is the name that a worker was added by.
  std::map<std::string, WorkerPlace> places_;
  bool requires_arguments_ = false;
  /// The next round must list the addresses again.
  bool siblings_changed_ = false;
  WorkerId last_id_ = 0;
};

}  // namespace headrace::detail::feed
