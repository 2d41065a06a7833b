#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "gil.hpp"
#include "headrace/feed/batch_writer.hpp"
#include "headrace/memory/pool.hpp"

namespace binding {

namespace feed = headrace::feed;

inline feed::DType dtype_named(const std::string& name) {
  for (int number = 0; number <= static_cast<int>(feed::DType::complex128); ++number) {
    if (const auto type = static_cast<feed::DType>(number); name_of(type) == name) return type;
  }
  throw py::type_error{"a batch cannot hold elements of type " + name};
}

template <class T>
std::span<const T> elements_of(const py::buffer_info& view) {
  if (view.ndim != 1 || view.itemsize != sizeof(T) || (view.size > 1 && view.strides[0] != sizeof(T)))
    throw py::value_error{"the buffer must be flat and contiguous"};
  return {static_cast<const T*>(view.ptr), static_cast<std::size_t>(view.size)};
}

/// Memory for Python to fill. Python cannot take a view back, so it never sees that of `BatchWriter::add`,
/// which is reused or freed whoever still looks at it. Each view keeps its room.
class Room {
 public:
  /// A full pool must not block, so the heap stands in.
  Room(headrace::Pool& pool, std::size_t size) : lease_{size != 0 ? pool.try_acquire(size) : std::nullopt} {
    if (!lease_) heap_.resize(size);
  }

  [[nodiscard]] const std::optional<headrace::Buffer>& lease() const noexcept { return lease_; }
  [[nodiscard]] std::span<std::byte> bytes() { return lease_ ? lease_->bytes() : heap_; }

 private:
  std::optional<headrace::Buffer> lease_;
  std::vector<std::byte> heap_;
};

/// A `BatchWriter` that refuses to be used outside its callback.
class Writer {
 public:
  using Shape = std::vector<std::int64_t>;

  /// The GIL keeps the pool to one thread at a time.
  Writer(feed::BatchWriter& writer, headrace::Pool& pool) noexcept : writer_{&writer}, pool_{pool} {}

  void add(const std::string& name, const std::string& dtype, const Shape& shape, const py::buffer& data) {
    const py::buffer_info view = data.request();
    copy(name, dtype_named(dtype), shape, elements_of<std::byte>(view));
  }

  void add_jagged(const std::string& name, const std::string& dtype, const py::buffer& values,
                  const py::buffer& offsets, bool deduplicate) {
    feed::BatchWriter& writer = open();
    const feed::DType type = dtype_named(dtype);
    const py::buffer_info value_view = values.request();
    const py::buffer_info offset_view = offsets.request();
    const auto add_with = [&]<class Offset>(std::span<const Offset> given) {
      // A copy, so that no other thread changes them once they are checked.
      const std::vector<Offset> ends(given.begin(), given.end());
      const std::span<const std::byte> bytes = elements_of<std::byte>(value_view);
      const WithoutGil released;
      writer.add_jagged(name, type, bytes, ends, deduplicate ? feed::Rows::deduplicated : feed::Rows::all);
    };
    if (offset_view.itemsize == 4) return add_with(elements_of<std::int32_t>(offset_view));
    add_with(elements_of<std::int64_t>(offset_view));
  }

  std::shared_ptr<Room> room(std::string name, const std::string& dtype, Shape shape, std::size_t size) {
    static_cast<void>(open());
    const feed::DType type = dtype_named(dtype);
    if (size > pool_.capacity())
      throw py::value_error{"the tensor '" + name + "' is larger than the worker's pool_bytes"};
    rooms_.push_back({std::move(name), type, std::move(shape), std::make_shared<Room>(pool_, size)});
    return rooms_.back().room;
  }

  /// Adds the rooms. One that Python can still write to is copied, and the rest are sent from where they are.
  void finish() {
    for (const auto& [name, type, shape, room] : std::exchange(rooms_, {})) {
      if (room.use_count() == 1 && room->lease()) {
        open().attach(name, type, shape, *room->lease());
      } else {
        copy(name, type, shape, room->bytes());
      }
    }
  }

  void close() noexcept {
    writer_ = nullptr;
    rooms_.clear();
  }

 private:
  struct Pending {
    std::string name;
    feed::DType type;
    Shape shape;
    std::shared_ptr<Room> room;
  };

  [[nodiscard]] feed::BatchWriter& open() const {
    if (writer_ != nullptr && thread_ == std::this_thread::get_id()) return *writer_;
    throw headrace::Error{headrace::Errc::invalid_handle,
                          "a writer can be used only inside its callback, and on that thread"};
  }

  void copy(const std::string& name, feed::DType type, const Shape& shape, std::span<const std::byte> from) {
    const std::span<std::byte> to = open().add(name, type, shape);
    if (to.size() != from.size()) throw py::value_error{"the data of '" + name + "' does not fit its shape"};
    // Winning the GIL back can take longer than a small copy.
    std::optional<WithoutGil> released;
    if (from.size() >= 256 * 1024) released.emplace();
    std::ranges::copy(from, to.begin());
  }

  feed::BatchWriter* writer_;
  headrace::Pool& pool_;
  std::thread::id thread_ = std::this_thread::get_id();
  std::vector<Pending> rooms_;
};

inline void bind_writer(py::module_& module) {
  py::class_<Room, std::shared_ptr<Room>>(module, "Room", py::buffer_protocol()).def_buffer([](Room& self) {
    return py::buffer_info{reinterpret_cast<std::uint8_t*>(self.bytes().data()), std::ssize(self.bytes())};
  });

  py::class_<Writer, std::shared_ptr<Writer>>(module, "Writer")
      .def("add", &Writer::add)
      .def("add_jagged", &Writer::add_jagged)
      .def("room", &Writer::room)
      .def("finish", &Writer::finish);
}

}  // namespace binding
