#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <random>
#include <vector>

#include "headrace/core/fifo.hpp"
#include "headrace/core/id_map.hpp"
#include "headrace/core/timer.hpp"
#include "support/catch.hpp"

using namespace headrace::detail;

TEST_CASE("IdMap agrees with std::map through inserts and erases") {
  std::mt19937_64 random{1};
  std::vector<int> values(512);
  IdMap<int> map;
  std::map<std::uint64_t, int*> model;
  std::size_t wrong = 0;
  for (int step = 0; step < 100000; ++step) {
    const std::size_t index = random() % values.size();
    const std::uint64_t key = index << 40;
    const auto known = model.find(key);
    wrong += map.find(key) != (known != model.end() ? known->second : nullptr);
    if (known == model.end()) {
      map.insert(key, model[key] = &values[index]);
    } else {
      wrong += map.erase(key) != known->second;
      model.erase(known);
    }
  }
  CHECK(wrong == 0);
  CHECK(map.values().size() == model.size());
}

TEST_CASE("Fifo and ByteQueue keep their order while they wrap and grow") {
  std::mt19937_64 random{2};
  Fifo<std::byte> fifo;
  ByteQueue queue;
  std::deque<std::byte> model;
  std::size_t wrong = 0;
  for (int step = 0; step < 5000; ++step) {
    std::vector<std::byte> added(random() % 100);
    for (std::byte& value : added) fifo.push(model.emplace_back(value = static_cast<std::byte>(random())));
    queue.append(added);
    const std::size_t taken = std::min<std::size_t>(random() % 99, model.size());
    for (std::size_t at = 0; at < taken; ++at, model.pop_front()) {
      wrong += fifo.pop() != model.front() || queue.content()[at] != model.front();
    }
    queue.consume(taken);
  }
  CHECK(wrong == 0);
  CHECK(queue.size() == model.size());
}

TEST_CASE("timers fire once, in order, and not when stopped") {
  struct Alarm {
    Alarm(Timers& timers, std::vector<Instant>& log)
        : fired{log}, timer{timers, Callback<>::to<&Alarm::ring>(this)} {}
    void ring() { fired.push_back(due); }
    std::vector<Instant>& fired;
    Instant due;
    Timer timer;
  };
  std::mt19937_64 random{3};
  Instant now{};
  Timers timers;
  timers.use_virtual_time(&now);
  std::vector<Instant> fired;
  std::deque<Alarm> alarms;
  for (int count = 0; count < 300; ++count) alarms.emplace_back(timers, fired);
  for (int pass = 0; pass < 2; ++pass) {
    for (Alarm& alarm : alarms) alarm.timer.set(alarm.due = now + Duration{1 + random() % 1000});
  }
  for (std::size_t index = 0; index < alarms.size(); index += 3) alarms[index].timer.stop();

  CHECK_FALSE(timers.fire());
  now += Duration{1000};
  CHECK(timers.fire());
  CHECK(fired.size() == 200);
  CHECK(std::is_sorted(fired.begin(), fired.end()));
  CHECK(timers.earliest() == never);
}
