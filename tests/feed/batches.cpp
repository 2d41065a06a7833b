// What a worker can put in a batch, and what the trainer finds there.
#include <sys/mman.h>

#include <cstdio>

#include <headrace/feed/plan/dataset.hpp>

#include "feed/fixture.hpp"

namespace test {
namespace {

using Extents = std::vector<std::int64_t>;

Extents shape_of(const feed::Tensor& tensor) { return {tensor.shape().begin(), tensor.shape().end()}; }

static_assert(feed::dtype_of<bool> == feed::DType::boolean);
static_assert(feed::dtype_of<std::uint16_t> == feed::DType::uint16);
static_assert(feed::dtype_of<std::int8_t> == feed::DType::int8);
static_assert(feed::dtype_of<long long> == feed::DType::int64);
static_assert(feed::dtype_of<float> == feed::DType::float32);
static_assert(feed::dtype_of<double> == feed::DType::float64);
static_assert(std::ranges::input_range<feed::Epoch>);

TEST_CASE("the feed runs as its design writes it") {
  feed::Worker<TcpNode> worker{"127.0.0.1:0", {.dataset = "photos-v3", .batches = 6}};
  const std::jthread maker{[&](const std::stop_token& token) {
    const std::stop_callback stop{token, [&] { worker.stop(); }};
    worker.run([](feed::BatchId id, feed::BatchWriter& out) {
      fill(std::as_writable_bytes(out.add<std::uint8_t>("image", {2, 3, 224, 224})), id.index);
    });
  }};
  feed::Loader<TcpNode> loader{{worker.address()}, {.seed = 7, .rank = 1, .world_size = 2, .prefetch = 4}};
  Indices seen;
  for (feed::Batch batch : loader.epoch(0)) {
    CHECK(matches(std::as_bytes(batch["image"].as<std::uint8_t>()), batch.id().index));
    seen.push_back(batch.id().index);
  }
  CHECK(seen == Indices{1, 3, 5});
}

TEST_CASE("every type arrives with its name and shape, aligned, in one buffer", "[transport]") {
  FOR_EACH_SETTING;
  using enum feed::DType;
  const std::vector<std::tuple<feed::DType, std::string, std::size_t>> types{
      {boolean, "bool", 1},
      {uint8, "uint8", 1},
      {uint16, "uint16", 2},
      {uint32, "uint32", 4},
      {uint64, "uint64", 8},
      {int8, "int8", 1},
      {int16, "int16", 2},
      {int32, "int32", 4},
      {int64, "int64", 8},
      {float16, "float16", 2},
      {bfloat16, "bfloat16", 2},
      {float32, "float32", 4},
      {float64, "float64", 8},
      {float8_e4m3fn, "float8_e4m3fn", 1},
      {float8_e5m2, "float8_e5m2", 1},
      {complex64, "complex64", 8},
      {complex128, "complex128", 16}};
  REQUIRE(types.size() == wire::dtypes.size());
  const feed::Batch batch = carry(setting, [&](feed::BatchWriter& out) {
    for (const auto& [type, name, size] : types) fill(out.add(name, type, {3, 701}), wire::fingerprint(name));
  });

  CHECK(batch.slice().memory() == setting.memory);
  const auto address = [](hr::ConstSlice slice) {
    return reinterpret_cast<std::uintptr_t>(slice.device_data() != nullptr ? slice.device_data()
                                                                           : slice.bytes().data());
  };
  const std::vector<feed::Tensor> tensors = batch.tensors();
  REQUIRE(tensors.size() == types.size());
  std::uintptr_t end = address(batch.slice());
  for (std::size_t at = 0; at < types.size(); ++at) {
    const auto& [type, name, size] = types[at];
    EXPECT(tensors[at].name() == name && feed::name_of(type) == name && batch[name].dtype() == type);
    EXPECT(shape_of(tensors[at]) == Extents{3, 701} && tensors[at].count() == 2103);
    EXPECT(contents(tensors[at].slice()) == pattern(2103 * size, wire::fingerprint(name)));
    EXPECT(address(tensors[at].slice()) == end && end % 64 == 0);
    end += (2103 * size + 63) / 64 * 64;
  }
  CHECK(end == address(batch.slice()) + batch.slice().size());
}

TEST_CASE("scalars, empty tensors and empty batches keep their place", "[transport]") {
  FOR_EACH_SETTING;
  const Crew crew{setting, serving(5), [](feed::BatchId id, feed::BatchWriter& out) {
                    if (id.index == 1 || id.index == 3) out.add<float>("none", {4, 0, 2});
                    if (id.index == 3) fill(out.add("scalar", feed::DType::float64, {}), 3);
                    if (id.index % 4 == 0) write_numbered(id, out);
                  }};
  feed::AnyLoader loader = make_loader(setting, {crew.address()});
  feed::Epoch epoch = loader.epoch(0);
  CHECK(drain(epoch, 1) == Indices{0});
  const feed::Batch hollow = take(epoch);
  CHECK(shape_of(hollow["none"]) == Extents{4, 0, 2});
  CHECK(hollow["none"].count() == 0);
  const feed::Batch empty = take(epoch);
  CHECK(empty.id().index == 2);
  CHECK(empty.tensors().empty());
  CHECK(empty.slice().size() == 0);
  const feed::Batch scalar = take(epoch);
  CHECK(scalar["scalar"].shape().empty());
  CHECK(contents(scalar["scalar"].slice()) == pattern(8, 3));
  CHECK(drain(epoch) == Indices{4});
}

TEST_CASE("an epoch may start with an empty batch") {
  FOR_EACH_SETTING;
  CHECK(carry(setting, [](feed::BatchWriter&) {}).tensors().empty());
}

TEST_CASE("sizes vary from batch to batch", "[transport]") {
  FOR_EACH_SETTING;
  const Crew crew{setting, serving(60),
                  [](feed::BatchId id, feed::BatchWriter& out) {
                    write_numbered(id, out, 64 + (std::size_t{1} << id.index * 7 % 22) + id.index);
                  },
                  2};
  feed::AnyLoader loader = make_loader(setting, {crew.address()});
  CHECK(drain(loader.epoch(0)) == range(0, 60));
}

TEST_CASE("a batch may have the most tensors, with the longest names and shapes") {
  FOR_EACH_SETTING;
  const auto name = [](std::size_t number) {
    std::string text = std::to_string(number);
    text.resize(wire::max_name, '.');
    return text;
  };
  Thrown one_more;
  const feed::Batch batch = carry(setting, [&](feed::BatchWriter& out) {
    for (std::size_t number = 0; number < wire::max_tensors; ++number)
      out.add<std::size_t>(name(number), Extents(wire::max_rank, 1))[0] = number;
    one_more = error_of([&] { out.add<int>("more", {}); });
  });
  CHECK(one_more.code == hr::Errc::bad_tensor);
  for (std::size_t number = 0; number < wire::max_tensors; ++number)
    EXPECT(batch[name(number)].as<std::size_t>()[0] == number);
}

TEST_CASE("padding holds nothing of earlier batches") {
  const Crew crew{on_tcp(), serving(20), [](feed::BatchId id, feed::BatchWriter& out) {
                    fill(out.add("data", feed::DType::uint8, {id.index < 10 ? 64 : 1}), 1);
                  }};
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()});
  feed::Epoch epoch = loader.epoch(0);
  for (int index = 0; index < 10; ++index) take(epoch);
  for (int index = 0; index < 10; ++index) CHECK(all_zero(take(epoch).slice().bytes().subspan(1)));
}

TEST_CASE("a mapped file and a buffer are attached among added tensors", "[transport]") {
  FOR_EACH_SETTING;
  constexpr std::size_t size = 300 * kib + 5;
  const Descriptor file{checked(::memfd_create("samples", MFD_CLOEXEC), "memfd_create")};
  REQUIRE(::write(file.get(), pattern(size, 1).data(), size) == static_cast<ssize_t>(size));
  const std::shared_ptr<void> mapping{::mmap(nullptr, size, PROT_READ, MAP_SHARED, file.get(), 0),
                                      [](void* start) { ::munmap(start, size); }};
  REQUIRE(mapping.get() != MAP_FAILED);
  const std::span mapped{static_cast<const std::uint8_t*>(mapping.get()), size};
  Bytes own = pattern(size, 2);
  hr::AnyNode node = setting.node();
  const hr::Buffer adopted = node.adopt(own);

  const feed::Batch batch = carry(setting,
                                  [&](feed::BatchWriter& out) {
                                    out.attach("file", {size}, mapped, mapping);
                                    fill(out.add("added", feed::DType::uint8, {7}), 3);
                                    out.attach("adopted", feed::DType::uint8, {size}, adopted);
                                    out.attach("tiny", {2, 4}, mapped.first(8));
                                    out.attach("none", {0}, mapped.first(0));
                                    hr::Buffer passing = filled(node, lendable, 4);
                                    out.attach("passing", feed::DType::int32, {lendable / 4}, passing);
                                  },
                                  {.borrow = GENERATE(true, false)});
  CHECK((contents(batch["file"].slice()) == pattern(size, 1)));
  CHECK(contents(batch["added"].slice()) == pattern(7, 3));
  CHECK((contents(batch["adopted"].slice()) == own));
  CHECK(contents(batch["tiny"].slice()) == pattern(8, 1));
  CHECK(batch["none"].count() == 0);
  CHECK((contents(batch["passing"].slice()) == pattern(lendable, 4)));
}

TEST_CASE("a tensor that is too large for the cache is lent whole") {
  constexpr std::size_t size = (9 * mib) + 5;
  const Bytes data = pattern(size, 1);
  const feed::Batch batch =
      carry(on_shm(), [&](feed::BatchWriter& out) { out.attach("data", feed::DType::uint8, {size}, data); });
  CHECK((contents(batch["data"].slice()) == data));
}

TEST_CASE("attached memory is let go of once it has been read", "[transport]") {
  FOR_EACH_SETTING;
  std::atomic<int> owned{0};
  const Crew crew{setting, serving(20), [&](feed::BatchId id, feed::BatchWriter& out) {
                    ++owned;
                    const std::shared_ptr<Bytes> data{new Bytes{pattern(large, seed_of(id))},
                                                      [&](Bytes* old) {
                                                        std::ranges::fill(*old, std::byte{0});
                                                        delete old;
                                                        --owned;
                                                      }};
                    fill(out.add("label", feed::DType::uint64, {8}), seed_of(id) + large + 64);
                    out.attach("data", feed::DType::uint8, {large}, *data, data);
                  }};
  feed::AnyLoader loader = make_loader(setting, {crew.address()}, {.borrow = GENERATE(true, false)});
  CHECK(drain(loader.epoch(0)) == range(0, 20));
  sleep_until([&] { return owned == 0; });
}

// Row `r` is of kind `r % kinds`, and only kind 0 is empty.
feed::Jagged::Expanded<std::int64_t> repeating_rows(std::int64_t rows, std::int64_t kinds,
                                                    std::int64_t longest) {
  feed::Jagged::Expanded<std::int64_t> made{{}, {0}};
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::int64_t kind = row % kinds;
    for (std::int64_t at = 0; kind != 0 && at <= kind % longest; ++at) made.values.push_back(kind * 100 + at);
    made.offsets.push_back(std::ssize(made.values));
  }
  return made;
}

TEST_CASE("rows repeated four times take about a quarter of the bytes, and expand to the same") {
  FOR_EACH_SETTING;
  const auto rows = repeating_rows(4096, 1024, 40);
  const Crew crew{setting, serving(2), one_epoch_of([&](feed::BatchId id, feed::BatchWriter& out) {
                    out.add_jagged("ids", rows.values, rows.offsets,
                                   id.index == 0 ? feed::Rows::all : feed::Rows::deduplicated);
                  })};
  feed::AnyLoader loader = make_loader(setting, {crew.address()});
  feed::Epoch epoch = loader.epoch(0);
  const feed::Batch all = take(epoch);
  const feed::Batch distinct = take(epoch);
  for (const feed::Batch* batch : {&all, &distinct}) {
    const auto whole = batch->jagged("ids").expand<std::int64_t>();
    CHECK((whole.values == rows.values && whole.offsets == rows.offsets));
  }
  CHECK(!all.jagged("ids").inverse);
  CHECK(distinct["ids.offsets"].count() == 1025);
  CHECK(distinct.slice().size() * 100 <= all.slice().size() * 35);
  CHECK(stats_of(loader, crew.address()).bytes == all.slice().size() + distinct.slice().size());
}

TEST_CASE("rows may be none, all empty, or more kinds than 16 bits count") {
  const auto [count, kinds] =
      GENERATE(std::pair{0, 1}, std::pair{5, 1}, std::pair{40'000, 32'767}, std::pair{40'000, 32'769});
  const auto rows = repeating_rows(count, kinds, 2);
  const std::vector<std::uint32_t> narrow{rows.offsets.begin(), rows.offsets.end()};
  const feed::Batch batch = carry(on_tcp(), [&](feed::BatchWriter& out) {
    out.add_jagged("all", rows.values, narrow);
    out.add_jagged("distinct", rows.values, narrow, feed::Rows::deduplicated);
  });
  for (const char* name : {"all", "distinct"}) {
    const feed::Jagged jagged = batch.jagged(name);
    const auto whole = jagged.expand<std::int64_t>();
    CHECK((whole.values == rows.values && whole.offsets == rows.offsets));
    CHECK(jagged.offsets.dtype() == feed::DType::int32);
    CHECK(error_of([&] { static_cast<void>(jagged.row<std::int64_t>(jagged.rows())); }).code ==
          hr::Errc::out_of_range);
  }
  CHECK(batch["distinct.inverse"].dtype() == (kinds > 32'767 ? feed::DType::int32 : feed::DType::int16));
}

TEST_CASE("rows with wild indices are refused when they are read") {
  const auto [end, inverse] = GENERATE(std::pair{5, 0}, std::pair{-1, 0}, std::pair{4, 1}, std::pair{4, -1});
  const feed::Batch batch = carry(on_tcp(), [last = end, stored = inverse](feed::BatchWriter& out) {
    std::ranges::fill(out.add<int>("ids.values", {4}), 0);
    std::ranges::copy(std::array{0, last}, out.add<int>("ids.offsets", {2}).begin());
    out.add<int>("ids.inverse", {1})[0] = stored;
  });
  CHECK(error_of([&] { static_cast<void>(batch.jagged("ids").expand<int>()); }).code == hr::Errc::bad_tensor);
}

TEST_CASE("a writer refuses bad input, and the batch stays whole") {
  const std::vector<int> four(4);
  std::vector<std::error_code> codes;
  const feed::Batch batch = carry(on_tcp(), [&](feed::BatchWriter& out) {
    const auto attempt = [&](const std::function<void()>& call) { codes.push_back(error_of(call).code); };
    write_numbered({}, out);
    attempt([&] { out.add<int>("data", {1}); });
    attempt([&] { out.add<int>("", {1}); });
    attempt([&] { out.add<int>(std::string(256, 'x'), {1}); });
    attempt([&] { out.add<int>("negative", {2, -1}); });
    attempt([&] { out.add<int>("wrapped", {SIZE_MAX}); });
    attempt([&] { out.add<int>("overflow", {1LL << 32, 1LL << 32}); });
    attempt([&] { out.add<int>("deep", Extents(17, 1)); });
    attempt([&] { out.add("type", static_cast<feed::DType>(200), {1}); });
    attempt([&] { out.attach("short", {5}, four); });
    attempt([&] { out.attach("long", {3}, four); });
    for (const std::vector<int>& offsets : {std::vector<int>{}, {1, 4}, {0, 3}, {0, 5}, {0, 3, 2, 4}})
      attempt([&] { out.add_jagged("rows", four, offsets); });
    attempt([&] { out.add_jagged("rows", static_cast<feed::DType>(200), {}, std::array{0}); });
    attempt([&] { out.add_jagged("rows", feed::DType::int32, Bytes(7), std::array{0, 1}); });
  });
  CHECK(codes == std::vector<std::error_code>(17, hr::Errc::bad_tensor));
  CHECK(intact(batch));
  CHECK(batch.tensors().size() == 2);
}

TEST_CASE("a wrong name or type says what there is, and an empty handle throws") {
  feed::Batch batch = carry(on_tcp(), [](feed::BatchWriter& out) { write_numbered({}, out); });
  CHECK(!batch.find("Data"));
  const Thrown name = error_of([&] { static_cast<void>(batch["Data"]); });
  CHECK(name.code == hr::Errc::bad_tensor);
  CHECK(contains(name.text, R"("label", "data")"));
  CHECK(contains(error_of([&] { static_cast<void>(batch["data"].as<float>()); }).text, "uint8, not float32"));
  destroy(batch);
  CHECK(!batch);
  CHECK(error_of([&] { static_cast<void>(batch.id()); }).code == hr::Errc::invalid_handle);
  CHECK(error_of([&] { static_cast<void>(batch.slice()); }).code == hr::Errc::invalid_handle);
}

Bytes two_entries(std::string_view second = "label") {
  Bytes header;
  wire::append_entry(header, "image", feed::DType::float16, Extents{3, 50});
  wire::append_entry(header, second, feed::DType::int64, Extents{});
  return header;
}

TEST_CASE("a header must describe exactly its payload") {
  const Bytes header = two_entries();
  CHECK(wire::Header::parse(header, 384).value().find("label")->offset == 320);
  for (const std::uint64_t payload : Indices{0, 300, 320, 383, 385, 448, UINT64_MAX})
    CHECK(!wire::Header::parse(header, payload));
  for (std::size_t size = 0; size < header.size(); ++size)
    CHECK(!wire::Header::parse(Bytes{header.data(), header.data() + size}, 384));
  CHECK(!wire::Header::parse(two_entries("image"), 384));

  Bytes wrapping;
  for (const char* name : {"a", "b", "c", "d"})
    wire::append_entry(wrapping, name, feed::DType::uint8, Extents{1LL << 62});
  CHECK(!wire::Header::parse(wrapping, 0));
  CHECK(!wire::Header::parse(wrapping, UINT64_MAX));
}

TEST_CASE("no damage to a header puts a tensor outside the payload") {
  std::size_t refused = 0;
  for (std::size_t at = 0; at < two_entries().size(); ++at) {
    for (int value = 0; value < 256; ++value) {
      Bytes header = two_entries();
      header[at] = static_cast<std::byte>(value);
      const std::optional<wire::Header> parsed = wire::Header::parse(header, 384);
      refused += parsed ? 0U : 1U;
      if (!parsed) continue;
      for (const wire::TensorEntry& entry : parsed->entries()) {
        EXPECT(entry.offset % 64 == 0 && entry.offset <= 384 && entry.size <= 384 - entry.offset);
        EXPECT(entry.size == hr::detail::tensor_size(entry.shape(), feed::size_of(entry.type)));
      }
    }
  }
  CHECK(refused > 5000);
}

}  // namespace
}  // namespace test
