#include "traffic.hpp"

#include "messages.hpp"
#include "one_sided.hpp"

namespace bench {
namespace {

template <class Channel>
class Sender final : public Traffic {
 public:
  explicit Sender(const Setup& setup) : outbox_{setup, stream_window(setup.layout(Side::source))} {}

  void run(Seconds duration, Progress& progress) override { outbox_.stream(duration, progress); }

 private:
  Outbox<Channel> outbox_;
};

template <class Channel>
class Receiver final : public Traffic {
 public:
  explicit Receiver(const Setup& setup) : inbox_{setup, stream_window(setup.layout(Side::destination))} {}

  void open() override { inbox_.open(); }
  void close() override { inbox_.close(); }
  void run(Seconds /*duration*/, Progress& /*progress*/) override { longest_stall_ = inbox_.drain(); }
  std::uint64_t arrivals() const override { return inbox_.received(); }
  Seconds longest_stall() const override { return longest_stall_; }

 private:
  Inbox<Channel> inbox_;
  Seconds longest_stall_{};
};

}  // namespace

std::unique_ptr<Traffic> make_stream(const Setup& setup) {
  return setup.link.visit([&]<class Channel>(Channel& /*channel*/) -> std::unique_ptr<Traffic> {
    const bool sends = setup.shape.operation == Operation::send;
    if (setup.end == End::listener) {
      if (sends) return std::make_unique<Receiver<Channel>>(setup);
      return std::make_unique<WindowOwner<Channel>>(setup);
    }
    if (sends) return std::make_unique<Sender<Channel>>(setup);
    return std::make_unique<Initiator<Channel>>(setup);
  });
}

}  // namespace bench
