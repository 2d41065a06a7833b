// Preloaded into a tool. For each byte on standard input, it moves the process's own queue pairs to the error
// state, as a NIC does when a link stays dead. No link, and no other process, is touched.
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <unistd.h>

#include <cstring>
#include <mutex>
#include <set>
#include <thread>

namespace bench::fault {
namespace {

template <class Function>
Function* next_definition(const char* name) {
  void* symbol = dlsym(RTLD_NEXT, name);
  // Before glibc 2.36 that is libibverbs's oldest version of the call, which takes other structures.
  if (Dl_info origin{};
      dladdr(symbol, &origin) != 0 && std::strstr(origin.dli_fname, "libibverbs") != nullptr)
    symbol = dlvsym(RTLD_NEXT, name, "IBVERBS_1.1");
  return reinterpret_cast<Function*>(symbol);
}

int modify(ibv_qp* pair, ibv_qp_attr* attributes, int mask) {
  static auto* const next = next_definition<decltype(ibv_modify_qp)>("ibv_modify_qp");
  return next(pair, attributes, mask);
}

/// The queue pairs that are ready to send. Its thread shares it with the tool's.
class QueuePairs {
 public:
  /// It is never destroyed, since its thread runs until the process ends.
  static QueuePairs& instance() {
    static auto* const pairs = new QueuePairs;
    return *pairs;
  }

  void add(ibv_qp* pair) {
    const std::scoped_lock lock{mutex_};
    pairs_.insert(pair);
  }

  void remove(ibv_qp* pair) {
    const std::scoped_lock lock{mutex_};
    pairs_.erase(pair);
  }

 private:
  QueuePairs() {
    std::thread{[this] {
      for (char byte = 0; read(STDIN_FILENO, &byte, 1) == 1;) fail_all();
    }}.detach();
  }

  void fail_all() {
    const std::scoped_lock lock{mutex_};
    ibv_qp_attr attributes{};
    attributes.qp_state = IBV_QPS_ERR;
    for (ibv_qp* const pair : pairs_) modify(pair, &attributes, IBV_QP_STATE);
  }

  std::mutex mutex_;
  std::set<ibv_qp*> pairs_;
};

}  // namespace
}  // namespace bench::fault

[[gnu::visibility("default")]] int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
  const int error = bench::fault::modify(qp, attr, attr_mask);
  if (error == 0 && (attr_mask & IBV_QP_STATE) != 0 && attr->qp_state == IBV_QPS_RTS)
    bench::fault::QueuePairs::instance().add(qp);
  return error;
}

[[gnu::visibility("default")]] int ibv_destroy_qp(ibv_qp* qp) {
  static auto* const next = bench::fault::next_definition<decltype(ibv_destroy_qp)>("ibv_destroy_qp");
  bench::fault::QueuePairs::instance().remove(qp);
  return next(qp);
}
