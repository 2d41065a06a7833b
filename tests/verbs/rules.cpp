// The software NICs enforce the rules that other tests rely on them for.
#include <infiniband/verbs.h>
#include <sys/mman.h>

#include <headrace/transport/rdma/handles.hpp>
#include <numeric>

#include "support/catch.hpp"
#include "support/child.hpp"
#include "support/descriptor.hpp"
#include "support/expect.hpp"
#include "verbs/control.hpp"

namespace test {
namespace {

namespace verbs = headrace::detail::rdma;

constexpr unsigned any_access =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_MW_BIND;

soft_verbs::Control& nics() {
  EXPECT(soft_verbs::control() != nullptr);
  return *soft_verbs::control();
}

bool broke_rule(std::string_view words) { return nics().take_broken_rule().find(words) != std::string::npos; }

struct EndSettings {
  int completions = 16;
  unsigned access = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
  ibv_mtu mtu = IBV_MTU_1024;
  std::uint8_t reads_served = 4;
};

struct EndAddress {
  std::uint32_t queue_pair = 0;
  std::uint16_t lid = 0;
  ibv_gid gid{};
  std::uint64_t memory = 0;
  std::uint32_t key = 0;
};

// A queue pair of four slots on the first NIC, and a region.
struct VerbsEnd {
  explicit VerbsEnd(const EndSettings& chosen = {}) : settings{chosen} {}

  static ibv_context* open() {
    ibv_device** const list = ::ibv_get_device_list(nullptr);
    ibv_context* const opened = ::ibv_open_device(list[0]);
    ::ibv_free_device_list(list);
    return opened;
  }

  [[nodiscard]] verbs::Qp create_qp() const {
    ibv_qp_init_attr wanted{nullptr, cq.get(), cq.get(), nullptr, {4, 4, 2, 1, 16}, IBV_QPT_RC, 0};
    return verbs::Qp{::ibv_create_qp(pd.get(), &wanted)};
  }

  verbs::Mr register_in(ibv_pd* domain, unsigned access) {
    return verbs::Mr{::ibv_reg_mr_iova2(domain, memory.data(), memory.size(), start(), access)};
  }

  [[nodiscard]] std::uint64_t start() const { return reinterpret_cast<std::uintptr_t>(memory.data()); }

  [[nodiscard]] EndAddress address() const {
    ibv_port_attr port{};
    EXPECT(::ibv_query_port(context.get(), 1, &port) == 0);
    EndAddress own{qp->qp_num, port.lid, {}, start(), mr->rkey};
    EXPECT(::ibv_query_gid(context.get(), 1, 0, &own.gid) == 0);
    return own;
  }

  void connect(const EndAddress& to) {
    peer = to;
    ibv_qp_attr wanted{};
    wanted.port_num = wanted.ah_attr.port_num = 1;
    wanted.qp_access_flags = settings.access;
    wanted.path_mtu = settings.mtu;
    wanted.dest_qp_num = to.queue_pair;
    wanted.ah_attr.dlid = to.lid;
    wanted.ah_attr.is_global = to.lid == 0 ? 1 : 0;
    wanted.ah_attr.grh.dgid = to.gid;
    wanted.max_dest_rd_atomic = settings.reads_served;
    wanted.max_rd_atomic = 4;
    wanted.min_rnr_timer = 1;
    wanted.timeout = 8;
    const auto enter = [&](ibv_qp_state state, int mask) {
      wanted.qp_state = state;
      EXPECT(::ibv_modify_qp(qp.get(), &wanted, IBV_QP_STATE | mask) == 0);
    };
    enter(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    enter(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    enter(IBV_QPS_RTS,
          IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
  }

  ibv_send_wr request(ibv_wr_opcode opcode, std::uint32_t size = 8, unsigned flags = IBV_SEND_SIGNALED) {
    entry = {start(), size, mr->lkey};
    ibv_send_wr made{};
    made.opcode = opcode;
    made.send_flags = flags;
    made.sg_list = &entry;
    made.num_sge = 1;
    made.wr.rdma = {peer.memory, peer.key};
    return made;
  }

  [[nodiscard]] int post(ibv_send_wr chain) const {
    ibv_send_wr* refused = nullptr;
    return ::ibv_post_send(qp.get(), &chain, &refused);
  }

  void post_receive() const {
    ibv_sge room{start(), 64, mr->lkey};
    ibv_recv_wr receive{0, nullptr, &room, 1};
    ibv_recv_wr* refused = nullptr;
    EXPECT(::ibv_post_recv(qp.get(), &receive, &refused) == 0);
  }

  [[nodiscard]] ibv_wc next() const {
    ibv_wc completion{};
    repeat_until([&] { return ::ibv_poll_cq(cq.get(), 1, &completion) == 1; });
    return completion;
  }

  [[nodiscard]] ibv_wc_status run(const ibv_send_wr& chain) const {
    EXPECT(post(chain) == 0);
    return next().status;
  }

  [[nodiscard]] ibv_event_type next_event() const {
    EXPECT(readable(context->async_fd, patience()));
    ibv_async_event event{};
    EXPECT(::ibv_get_async_event(context.get(), &event) == 0);
    ::ibv_ack_async_event(&event);
    return event.event_type;
  }

  EndSettings settings;
  std::vector<char> memory = std::vector<char>(300'000);
  std::unique_ptr<ibv_context, verbs::Deleter<&::ibv_close_device>> context{open()};
  verbs::Pd pd{::ibv_alloc_pd(context.get())};
  verbs::Mr mr = register_in(pd.get(), any_access);
  verbs::Cq cq{::ibv_create_cq(context.get(), settings.completions, nullptr, nullptr, 0)};
  verbs::Qp qp = create_qp();
  EndAddress peer;
  ibv_sge entry{};
};

struct NewNics {
  explicit NewNics(const std::string& description) { nics().use_nics(description); }
};

struct VerbsPair : NewNics {
  explicit VerbsPair(const EndSettings& of_target = {}, const std::string& description = "mlx5")
      : NewNics{description}, target{of_target} {
    initiator.connect(target.address());
    target.connect(initiator.address());
  }

  VerbsEnd initiator;
  VerbsEnd target;
};

TEST_CASE("a WRITE and a READ need nothing of a stopped process, and time out once it has died") {
  const NewNics chosen{GENERATE("mlx5", "no_windows")};
  const auto to_words = [](const EndAddress& address) {
    return std::string{reinterpret_cast<const char*>(&address), sizeof address};
  };
  const auto from_words = [](const std::string& words) {
    EndAddress address;
    words.copy(reinterpret_cast<char*>(&address), sizeof address);
    return address;
  };
  Child owner{[&](const Line& parent) {
    VerbsEnd end;
    end.connect(from_words(parent.hear()));
    parent.say(to_words(end.address()));
    static_cast<void>(parent.hear());
  }};
  VerbsEnd end;
  owner.line().say(to_words(end.address()));
  end.connect(from_words(owner.line().hear()));
  owner.freeze();

  std::iota(end.memory.begin(), end.memory.end(), 1);
  end.memory[200'000] = 0;
  const std::vector<char> written = end.memory;
  CHECK(end.run(end.request(IBV_WR_RDMA_WRITE, 300'000)) == IBV_WC_SUCCESS);
  std::ranges::fill(end.memory, 0);
  CHECK(end.run(end.request(IBV_WR_RDMA_READ, 300'000)) == IBV_WC_SUCCESS);
  CHECK((end.memory == written));

  owner.kill();
  CHECK(end.run(end.request(IBV_WR_RDMA_READ)) == IBV_WC_RETRY_EXC_ERR);
}

TEST_CASE("a send slot is free only once a later completion has been polled") {
  VerbsPair pair;
  VerbsEnd& end = pair.initiator;
  for (int count = 0; count < 3; ++count) REQUIRE(end.post(end.request(IBV_WR_RDMA_WRITE, 8, 0)) == 0);
  pair.target.post_receive();
  REQUIRE(end.post(end.request(IBV_WR_SEND)) == 0);
  CHECK(pair.target.next().byte_len == 8);
  CHECK(end.post(end.request(IBV_WR_RDMA_WRITE)) == ENOMEM);
  CHECK(broke_rule("the send queue is full"));
  CHECK(end.next().opcode == IBV_WC_SEND);
  CHECK(end.run(end.request(IBV_WR_RDMA_WRITE)) == IBV_WC_SUCCESS);
  CHECK(nics().queue_pairs().at(0).requests == 5);
  CHECK(nics().queue_pairs().at(0).signalled == 2);
}

TEST_CASE("a completion queue that overruns is a broken rule") {
  VerbsPair pair{{.completions = 1}};
  for (int count = 0; count < 2; ++count)
    REQUIRE(pair.target.post(pair.target.request(IBV_WR_RDMA_WRITE)) == 0);
  CHECK(pair.target.next_event() == IBV_EVENT_CQ_ERR);
  CHECK(broke_rule("overrun"));
}

TEST_CASE("a remote access outside a key stops both queue pairs, and flushes what follows") {
  VerbsPair pair;
  const verbs::Pd other_domain{::ibv_alloc_pd(pair.target.context.get())};
  const verbs::Mr elsewhere = pair.target.register_in(other_domain.get(), any_access);
  const verbs::Mr read_only = pair.target.register_in(pair.target.pd.get(), IBV_ACCESS_REMOTE_READ);
  ibv_send_wr request = pair.initiator.request(IBV_WR_RDMA_WRITE, 8, 0);
  SECTION("another tag") { request.wr.rdma.rkey ^= 1U; }
  SECTION("past the end") { request.wr.rdma.remote_addr += pair.target.memory.size() - 7; }
  SECTION("another domain") { request.wr.rdma.rkey = elsewhere->rkey; }
  SECTION("another access") { request.wr.rdma.rkey = read_only->rkey; }
  pair.target.post_receive();
  CHECK(pair.initiator.run(request) == IBV_WC_REM_ACCESS_ERR);
  CHECK(pair.initiator.run(pair.initiator.request(IBV_WR_RDMA_READ, 8, 0)) == IBV_WC_WR_FLUSH_ERR);
  CHECK(pair.target.next().status == IBV_WC_WR_FLUSH_ERR);
  CHECK(pair.target.next_event() == IBV_EVENT_QP_ACCESS_ERR);
}

TEST_CASE("a responder holds requests to its access flags, its MTU, its read depth and its receives") {
  SECTION("access flags") {
    VerbsPair pair{{.access = IBV_ACCESS_REMOTE_READ}};
    CHECK(pair.initiator.run(pair.initiator.request(IBV_WR_RDMA_WRITE)) == IBV_WC_REM_INV_REQ_ERR);
  }
  SECTION("MTU") {
    VerbsPair pair{{.mtu = IBV_MTU_4096}};
    CHECK(pair.initiator.run(pair.initiator.request(IBV_WR_RDMA_WRITE, 1024)) == IBV_WC_SUCCESS);
    CHECK(pair.initiator.run(pair.initiator.request(IBV_WR_RDMA_WRITE, 1025)) == IBV_WC_REM_INV_REQ_ERR);
    CHECK(broke_rule("different MTUs"));
  }
  SECTION("read depth") {
    VerbsPair pair{{.reads_served = 1}};
    ibv_send_wr first = pair.initiator.request(IBV_WR_RDMA_READ);
    ibv_send_wr second = first;
    first.next = &second;
    CHECK(pair.initiator.run(first) == IBV_WC_REM_INV_REQ_ERR);
    CHECK(broke_rule("more READs"));
  }
  SECTION("receives") {
    VerbsPair pair;
    CHECK(pair.initiator.run(pair.initiator.request(IBV_WR_SEND)) == IBV_WC_RNR_RETRY_EXC_ERR);
  }
}

TEST_CASE("a request past the NIC's own limits is a broken rule") {
  VerbsPair pair{{}, "no_windows,message_size=1000"};
  VerbsEnd& end = pair.initiator;
  CHECK(::ibv_alloc_mw(end.pd.get(), IBV_MW_TYPE_2) == nullptr);
  CHECK(end.post(end.request(IBV_WR_SEND_WITH_INV)) == EINVAL);
  CHECK(broke_rule("lacks the opcode"));
  CHECK(end.post(end.request(IBV_WR_SEND, 17, IBV_SEND_INLINE)) == ENOMEM);
  CHECK(broke_rule("inline"));
  ibv_send_wr request = end.request(IBV_WR_RDMA_WRITE);
  request.num_sge = 3;
  CHECK(end.post(request) == ENOMEM);
  CHECK(broke_rule("scatter entries"));
  CHECK(end.run(end.request(IBV_WR_RDMA_WRITE, 1001)) == IBV_WC_LOC_LEN_ERR);
  CHECK(broke_rule("max_msg_sz"));

  VerbsPair other;
  request = other.initiator.request(IBV_WR_RDMA_READ);
  other.initiator.entry.lkey = other.target.mr->lkey;
  CHECK(other.initiator.run(request) == IBV_WC_LOC_PROT_ERR);
  CHECK(broke_rule("local key"));
}

TEST_CASE("a window has bounds and one queue pair, and keeps its region registered") {
  VerbsPair pair;
  VerbsEnd& end = pair.initiator;
  const verbs::Mw window{::ibv_alloc_mw(pair.target.pd.get(), IBV_MW_TYPE_2)};
  ibv_send_wr bind = pair.target.request(IBV_WR_BIND_MW);
  end.peer.key = ::ibv_inc_rkey(window->rkey);
  bind.bind_mw = {
      window.get(), end.peer.key, {pair.target.mr.get(), pair.target.start(), 8, IBV_ACCESS_REMOTE_READ}};
  REQUIRE(pair.target.run(bind) == IBV_WC_SUCCESS);
  CHECK(end.run(end.request(IBV_WR_RDMA_READ)) == IBV_WC_SUCCESS);
  CHECK(::ibv_dereg_mr(pair.target.mr.get()) == EBUSY);
  CHECK(broke_rule("a window is bound"));

  SECTION("bounds") { CHECK(end.run(end.request(IBV_WR_RDMA_READ, 9)) == IBV_WC_REM_ACCESS_ERR); }
  SECTION("another queue pair") {
    const verbs::Qp first = std::exchange(pair.target.qp, pair.target.create_qp());
    VerbsEnd stranger;
    pair.target.connect(stranger.address());
    stranger.connect(pair.target.address());
    stranger.peer.key = end.peer.key;
    CHECK(stranger.run(stranger.request(IBV_WR_RDMA_READ)) == IBV_WC_REM_ACCESS_ERR);
  }
  SECTION("an invalidation overtakes a READ, unless it is fenced") {
    const bool fenced = GENERATE(true, false);
    ibv_send_wr read = end.request(IBV_WR_RDMA_READ);
    ibv_send_wr invalidate = end.request(IBV_WR_SEND_WITH_INV, 8, fenced ? IBV_SEND_FENCE : 0);
    invalidate.invalidate_rkey = end.peer.key;
    read.next = &invalidate;
    pair.target.post_receive();
    CHECK(end.run(read) == (fenced ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR));
    CHECK(pair.target.next().invalidated_rkey == end.peer.key);
  }
}

TEST_CASE("a port that goes down raises an event, and a silent link only times out") {
  VerbsPair pair;
  const soft_verbs::Link link = GENERATE(soft_verbs::Link::down, soft_verbs::Link::silent);
  nics().set_link("mlx5_0", link);
  CHECK(pair.initiator.run(pair.initiator.request(IBV_WR_RDMA_READ)) == IBV_WC_RETRY_EXC_ERR);
  REQUIRE(readable(pair.target.context->async_fd, 0ms) == (link == soft_verbs::Link::down));
  if (link == soft_verbs::Link::down) CHECK(pair.target.next_event() == IBV_EVENT_PORT_ERR);
}

TEST_CASE("read-only pages can be registered only for reading") {
  const NewNics chosen{"mlx5"};
  const VerbsEnd end;
  void* const page = ::mmap(nullptr, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const auto address = reinterpret_cast<std::uintptr_t>(page);
  CHECK(!verbs::Mr{::ibv_reg_mr_iova2(end.pd.get(), page, 4096, address, IBV_ACCESS_MW_BIND)});
  CHECK(verbs::Mr{::ibv_reg_mr_iova2(end.pd.get(), page, 4096, address, IBV_ACCESS_REMOTE_READ)});
  ::munmap(page, 4096);
}

}  // namespace
}  // namespace test
