#include <pthread.h>

#include <stdexcept>

#include "verbs/library/objects.hpp"

namespace soft_verbs {
namespace {

class ProcessControl final : public Control {
 public:
  void use_nics(const std::string& description) override {
    only_ = nullptr;
    chosen_ = {};
    if (description.empty()) return;
    if (description.size() >= sizeof command::AddNics::description)
      throw std::invalid_argument{"the description of the NICs is too long"};
    const Reply reply = call(command::AddNics{to_text<sizeof command::AddNics::description>(description)});
    chosen_ = std::span{shared_memory().nics}.subspan(reply.value, parse_nics(description, 0).size());
  }

  void list_only(const std::string& nic) override { only_ = nic.empty() ? nullptr : &named(nic); }
  void set_link(const std::string& nic, Link link) override {
    call(command::SetLink{named(nic).index, link});
  }

  Counters counters() override {
    Counters total = this_process().counters;
    for (const Qp* const qp : this_process().queue_pairs) {
      total.doorbells += qp->counters.doorbells;
      total.requests += qp->counters.requests;
    }
    return total;
  }

  std::vector<QueuePairCounters> queue_pairs() override {
    std::vector<QueuePairCounters> all;
    all.reserve(this_process().queue_pairs.size());
    for (const Qp* const qp : this_process().queue_pairs) all.push_back(qp->counters);
    return all;
  }

  std::string take_broken_rule() override { return call(command::TakeBrokenRule{}).text.data(); }

  [[nodiscard]] std::vector<const Nic*> listed() const {
    if (only_ != nullptr) return {only_};
    std::vector<const Nic*> nics;
    for (const Nic& nic : in_use()) nics.push_back(&nic);
    return nics;
  }

 private:
  static Reply call(const Command& command) {
    const Reply reply = Connection{}.call(command);
    if (reply.error != 0) throw std::system_error{reply.error, std::generic_category(), reply.text.data()};
    return reply;
  }

  [[nodiscard]] std::span<const Nic> in_use() const {
    return chosen_.empty() ? std::span{shared_memory().nics}.first(shared_memory().first_nic_count) : chosen_;
  }

  [[nodiscard]] const Nic& named(const std::string& name) const {
    for (const Nic& nic : in_use()) {
      if (name == nic.name.data()) return nic;
    }
    throw std::invalid_argument{"there is no NIC '" + name + "'"};
  }

  std::span<const Nic> chosen_;
  const Nic* only_ = nullptr;
};

constinit ProcessControl process_control;

}  // namespace

Process& this_process() {
  static Process* const process = [] {
    ::pthread_atfork([] { this_process().mutex.lock(); }, [] { this_process().mutex.unlock(); },
                     [] {
                       this_process().counters = process_control.counters();
                       this_process().counters.pinned_bytes = 0;
                       this_process().queue_pairs.clear();
                       this_process().mutex.unlock();
                     });
    return new Process;
  }();
  return *process;
}

// Fork handlers that are installed first take their locks last, and a program may hold its own in a verbs
// call.
__attribute__((constructor)) static void install_fork_handlers() { this_process(); }

std::vector<const Nic*> listed_nics() { return process_control.listed(); }

SOFT_VERBS_EXPORT Control* soft_verbs_control() { return &process_control; }

}  // namespace soft_verbs
